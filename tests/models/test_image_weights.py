"""Image weights bring their preprocessing and architecture, and published recipes start as their papers' code does."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from moco import load_backbone
from moco.commands.main import main
from moco.config import recipes
from moco.data.spec import ImageSpec
from moco.errors import MocoError
from moco.evaluation.published_probe import protocol_for
from moco.models import vit
from moco.runs.opening import build_source
from moco.runs.start import start_backbone
from moco.runs.trained import load_trained
from moco.studies.evaluate import evaluate
from tests.helpers import CPU, config, image_folder, refused, run, take_steps, trainer, words

FOLDER = "data.name=folder data.root=images train.steps=1"
PUBLISHED = f"{FOLDER} model.backbone=local-dir:tiny model.pretrained=true"
SPEC = ImageSpec(channels=3, size=32)
OWN = {"mean": [0.1, 0.2, 0.6], "std": [0.5, 0.4, 0.3], "interpolation": "bicubic"}


def publish(**settings):
    """A tiny ViT for 32 pixels, as timm saves one for a hub."""
    shape = {"embed_dim": 8, "depth": 1, "num_heads": 1, "img_size": 32}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=5, **shape)
    Path("tiny").mkdir()
    save_file(model.state_dict(), "tiny/model.safetensors")
    own = OWN | {"crop_pct": 0.8, "input_size": [3, 32, 32], "classifier": "head", "first_conv": "patch_embed.proj"}
    about = {"architecture": "vit_tiny_patch16_224", "num_classes": 5, "model_args": shape}
    Path("tiny/config.json").write_text(json.dumps(about | {"pretrained_cfg": own | settings}))
    return timm.create_model("local-dir:tiny", pretrained=True, num_classes=0).eval()


@pytest.mark.parametrize(
    ("size", "mode"),
    [((32, 32), "center"), ((45, 70), "center"), ((70, 45), "squash")],
    ids=["resident", "long", "squash"],
)
def test_published_weights_see_what_timms_own_transform_gives(size, mode):
    stock = publish(crop_mode=mode)
    image_folder(Path("images"), each=1, size=size)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(stock))
    found = build_source(config(PUBLISHED, "data.size=32"), CPU)
    expected = transform(Image.open("images/train/blue/0.png"))
    torch.testing.assert_close(found.images.plain(np.arange(1))[0], expected, atol=0.04, rtol=0)


def test_a_timm_tag_brings_its_preprocessing_unless_the_user_sets_it():
    def spec(text):
        return build_source(config("model.backbone=vit_tiny_patch16_224", text), CPU).inputs[0].as_dict()

    own, chosen = spec("model.pretrained=true"), spec("model.pretrained=true data.mean=0.2 data.std=2")
    assert (own["mean"], own["std"], own["centre_crop"], own["interpolation"]) == ([0.5], [0.5], 0.9, "bicubic")
    assert (chosen["mean"], chosen["std"], chosen["centre_crop"]) == ([0.2], [2], 0.9)
    assert (spec("")["mean"], spec("")["centre_crop"], spec("")["interpolation"]) == ([0.305], 1, "bilinear")


def test_a_run_and_its_export_hand_their_preprocessing_on():
    stock = publish()
    image_folder(Path("images"), size=(32, 32))
    run(PUBLISHED, "out=run train.lr=0")
    assert main(["export", "run", "out.safetensors"]) == main(["embed", "run", "images/test/red/0.png", "out.npz"]) == 0
    for model in (stock, load_backbone("out.safetensors")):
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        expected = model(transform(Image.open("images/test/red/0.png"))[None]).detach()
        np.testing.assert_allclose(np.load("out.npz")["features"], expected, atol=1e-3)
    for weights in ("run", "out.safetensors"):
        spec = build_source(config(FOLDER, f"model.weights={weights}"), CPU).inputs[0]
        assert spec.as_dict().items() >= (OWN | {"centre_crop": 0.8}).items()


def test_a_vit_from_a_folder_takes_the_size_of_the_views_in_whole_patches():
    publish()
    built = trainer("model.backbone=local-dir:tiny model.pretrained=true data.size=48")
    assert math.isfinite(take_steps(built, 1)[0]["loss"])
    with pytest.raises(MocoError, match=r"last 12 rows .* Set data\.size=32"):
        trainer("model.backbone=local-dir:tiny data.size=28")


def test_published_weights_load_whole_with_or_without_their_classifier():
    stock, settings = publish(), config(PUBLISHED)
    tensors = {key: value.clone() for key, value in load_file("tiny/model.safetensors").items() if "head" not in key}
    save_file(tensors, "tiny/model.safetensors")
    assert start_backbone(settings, [SPEC], 0, True).pos_embed.equal(stock.pos_embed)
    save_file({key.replace("qkv", "all"): value for key, value in tensors.items()}, "tiny/model.safetensors")
    with pytest.raises(MocoError, match=r"blocks\.0\.attn\.qkv\.weight"):
        start_backbone(settings, [SPEC], 0, True)


def test_a_small_stem_is_refused_on_published_weights(capsys):
    layer = "model.backbone=resnet18 model.pretrained=true model.small_stem=true"
    assert "model.small_stem would replace" in refused(capsys, "train", *words(layer))


def test_a_warm_start_names_the_network_that_it_needs(capsys):
    run("model.backbone=resnet10t train.steps=1 out=run")
    assert "Set model.backbone=resnet10t" in refused(capsys, "train", *words("model.weights=run"))


def by_the_formula(tensors, images):
    """A ViT of one block with twelve heads, from its tensors."""

    def layer(function, name, inputs, *options):
        return function(inputs, *options, tensors[f"{name}.weight"], tensors[f"{name}.bias"])

    def norm(name, inputs):
        return layer(lambda *given: F.layer_norm(*given, eps=1e-6), name, inputs, inputs.shape[-1:])

    patches = F.conv2d(images, tensors["patch_embed.proj.weight"], tensors["patch_embed.proj.bias"], 16)
    tokens = torch.cat([tensors["cls_token"], patches.flatten(2).mT], 1) + tensors["pos_embed"]
    parts = layer(F.linear, "blocks.0.attn.qkv", norm("blocks.0.norm1", tokens)).unflatten(2, (3, 12, -1))
    mixed = F.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
    tokens = tokens + layer(F.linear, "blocks.0.attn.proj", mixed)
    hidden = F.gelu(layer(F.linear, "blocks.0.mlp.fc1", norm("blocks.0.norm2", tokens)))
    return norm("norm", tokens + layer(F.linear, "blocks.0.mlp.fc2", hidden))[:, 0]


@pytest.fixture
def shallow(monkeypatch):
    """MoCo v3's ViTs with their first block alone."""
    whole = timm.models.vision_transformer.VisionTransformer
    monkeypatch.setattr(
        timm.models.vision_transformer,
        "VisionTransformer",
        lambda *given, **named: whole(*given, **named | {"depth": 1}),
    )


def save_official(tensors, arch):
    state = {f"module.base_encoder.{key}": value for key, value in tensors.items()}
    torch.save({"arch": arch, "state_dict": state | {"module.base_encoder.head.0.weight": torch.ones(1)}}, "v3.pth.tar")


def test_an_official_vit_small_runs_with_twelve_heads(shallow, capsys):
    stock = timm.create_model("vit_small_patch16_224", num_classes=0, depth=1, img_size=32)
    tensors = {key: value + 0.1 * torch.randn_like(value) for key, value in stock.state_dict().items()}
    save_official(tensors, "vit_small")
    trained, images = (
        load_trained(Path("v3.pth.tar"), {"data.size": 32, "train.precision": "fp32"}),
        torch.randn(1, 3, 32, 32),
    )
    torch.testing.assert_close(trained.encoder.embed(images), by_the_formula(tensors, images), atol=1e-4, rtol=0)
    assert trained.config.method.name == "moco_v3"
    assert load_trained(Path("v3.pth.tar"), {}).encoder.tower(0).backbone.pos_embed.shape[1] == 1 + 14 * 14
    six_heads = words("model.weights=v3.pth.tar model.backbone=vit_small_patch16_224 data.size=32")
    assert "Set model.backbone=moco_v3_vit_small" in refused(capsys, "train", *six_heads)


@pytest.mark.parametrize("arch", ["vit_base", "vit_conv_small", "vit_conv_base"])
def test_the_other_official_vits_are_known(arch, shallow):
    tensors = vit.moco_v3_vit(f"moco_v3_{arch}", 3, 32).state_dict()
    assert ("patch_embed.proj.12.bias" in tensors) == ("conv" in arch)
    save_official(tensors, arch)
    assert load_trained(Path("v3.pth.tar"), {"data.size": 32}).config.model.backbone == f"moco_v3_{arch}"


def test_the_cifar_demos_checkpoint_loads_with_its_stem_and_moments():
    net = torchvision.models.resnet18(num_classes=128)
    parts = [
        nn.Conv2d(3, 64, 3, 1, 1, bias=False),
        net.bn1,
        net.relu,
        *list(net.children())[4:-1],
        nn.Flatten(),
        net.fc,
    ]
    demo, images = nn.Sequential(*parts).eval(), torch.randn(1, 3, 32, 32)
    torch.save({"state_dict": {f"encoder_q.net.{key}": value for key, value in demo.state_dict().items()}}, "demo.pth")
    trained = load_trained(Path("demo.pth"), {"train.precision": "fp32"})
    torch.testing.assert_close(trained.encoder.embed(images), demo[:-1](images), atol=1e-4, rtol=1e-4)
    assert (trained.inputs[0].size, trained.inputs[0].mean) == (32, [0.4914, 0.4822, 0.4465])


def recipe(name, **changes):
    return recipes.load(name, {"data.root": "."} | {f"model.{key}": value for key, value in changes.items()})


@pytest.mark.parametrize(
    ("name", "gain"),
    [
        *((name, 1) for name in ("imagenet_v1", "imagenet_v2", "cifar10", "cifar10_supcon")),
        *((name, 0) for name in ("imagenet_v3", "imagenet_simclr", "cifar10_simclr")),
    ],
)
def test_the_last_gain_of_a_block_starts_as_published(name, gain):
    backbone = start_backbone(recipe(name, backbone="resnet18"), [SPEC], 0, True)
    assert (backbone.layer3[1].bn2.weight == gain).all() and (backbone.bn1.weight == 1).all()


def test_moco_v3s_vit_starts_with_frozen_positions_and_xavier_weights(shallow):
    model = start_backbone(recipe("imagenet_v3_vit"), [ImageSpec(channels=3, size=48)], 0, True)
    rate = 10_000 ** (-5 / 192)  # the sixth of a quarter of the width
    expected = [math.sin(rate), math.cos(rate), math.sin(2 * rate), math.cos(2 * rate)]  # row 1, column 2
    assert model.pos_embed[0, 1 + 3 + 2, 5::192].tolist() == pytest.approx(expected, abs=1e-6)
    assert not model.pos_embed.requires_grad and not model.pos_embed[0, 0].any()
    block = model.blocks[0]
    for layer, fans in ((block.attn.qkv, 2 * 768), (block.mlp.fc1, 5 * 768), (model.patch_embed.proj, 2 * 768)):
        assert layer.weight.abs().max().item() == pytest.approx(math.sqrt(6 / fans), rel=1e-3) and not layer.bias.any()


@pytest.mark.parametrize("name", ["cifar10_simclr", "imagenet_simclr"])
def test_simclrs_recipes_sum_both_directions(name):
    assert recipe(name).method.loss_scale == 2


def test_the_published_probe_is_that_of_the_runs_method(shallow, caplog):
    first, resnet = (protocol_for(method, nn.Identity()) for method in ("moco", "moco_v3"))
    transformer = protocol_for("moco_v3", vit.moco_v3_vit("moco_v3_vit_small", 3, 32))
    assert (first.epochs, first.batch_size, resnet.epochs, resnet.batch_size) == (100, 256, 90, 1024)
    assert [first.rate(epoch) for epoch in (59, 60, 80)] == pytest.approx([30, 3, 0.3])
    assert [resnet.rate(0), resnet.rate(45), transformer.rate(0)] == pytest.approx([0.4, 0.2, 12])
    run("method.name=moco_v3 train.steps=1 out=run")
    with caplog.at_level("INFO", "moco"):
        evaluate(Path("run"), {"eval.probe": "imagenet", "data.limit": "16"})
    assert "MoCo v3: 90 epochs" in caplog.text
