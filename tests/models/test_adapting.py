"""Published image weights: their names, their statistics and their positions, and the recipe that adapts them."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from moco import load_backbone
from moco.commands.main import main
from moco.config import recipes
from moco.config.identity import experiment
from moco.config.parse import from_words
from moco.data.spec import ImageSpec
from moco.errors import MocoError
from moco.models.backbones import create_backbone, published_preprocessing
from moco.models.encoder import Encoder, Tower
from moco.models.timm_models import plain_name
from moco.runs.start import start_backbone
from tests.helpers import assert_identical, config, image_folder, refused, run, take_steps, trainer, untimed, words
from tests.models.test_image_weights import SPEC, publish
from tests.recording import take_gpu_path
from tests.training.test_capture import LONG, steps_of

PROCESSOR = {"image_mean": [0.1, 0.2, 0.6], "image_std": [0.5, 0.4, 0.3], "resample": 3}
SHAPE = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 48, "patch_size": 8}
CROPPED = {"do_center_crop": True, "crop_size": {"height": 32, "width": 32}, "size": {"shortest_edge": 40}}


@pytest.fixture
def resnet():
    model = timm.create_model("resnet10t", num_classes=0)
    model(torch.randn(4, 3, 16, 16) + 1)  # for statistics of its own
    save_file(model.state_dict(), "start.safetensors")
    return model.eval(), "model.backbone=resnet10t model.weights=start.safetensors model.freeze_statistics=true"


def test_frozen_statistics_give_in_training_the_features_and_gradients_of_evaluation(resnet):
    (stock, start), images = resnet, torch.randn(8, 3, 16, 16)
    backbone = start_backbone(config(start), [SPEC], 0, True)
    encoder = Encoder([Tower(backbone, torch.nn.Identity())], 512, 4, normalise=False).train()
    ours, theirs = encoder(images, range(8)), stock(images)
    torch.testing.assert_close(ours, theirs)
    (ours.sum() + theirs.sum()).backward()
    torch.testing.assert_close(backbone.bn1.weight.grad, stock.bn1.weight.grad, atol=1e-4, rtol=1e-4)


def test_the_head_trains_alone_at_first_and_frozen_statistics_never_move(resnet):
    stock, start = resnet
    image_folder(Path("images"))
    built = trainer(start, "data.name=folder data.root=images train.head_steps=2")
    method = built.learner.method
    tower = method.encoder.tower(0)
    head = tower.head[0].weight.clone()
    take_steps(built, 2)
    assert_identical(tower.backbone.state_dict(), stock.state_dict())
    assert not tower.head[0].weight.equal(head)
    take_steps(built, 1, start=2)
    assert not tower.backbone.bn1.weight.equal(stock.bn1.weight)
    for encoder in (method.encoder, method.key_encoder.encoder):
        assert_identical(dict(encoder.tower(0).backbone.named_buffers()), dict(stock.named_buffers()))


def test_an_adapting_step_is_replayed_as_a_graph_while_the_rates_change(monkeypatch):
    take_gpu_path(monkeypatch.setattr)
    run("train.steps=1 out=start")
    adapting = "model.weights=start model.freeze_statistics=true train.optimizer=lamb train.clip=1 train.head_steps=20"
    eager, replayed = (trainer(LONG, adapting, "train.precision=fp16", f"train.graph={on}") for on in (False, True))
    assert steps_of(eager, range(26)) == steps_of(replayed, range(26)) and replayed.learner.capture.replays > 8
    assert_identical(*(untimed(built.learner.state_dict()) for built in (eager, replayed)))


def test_folder_with_published_weights_is_adapt_under_the_users_own_settings():
    def load(recipe, *more):
        return experiment(recipes.load(recipe, from_words(["data.root=.", "train.epochs=3", *more])))

    adapt = load("adapt")
    assert load("folder", "model.pretrained=true") == adapt and adapt["train.epochs"] == 3
    assert not load("folder")["model.freeze_statistics"]
    Path("mine.yaml").write_text("recipe: folder\nmodel: {pretrained: true}\nqueue: {size: 77}")
    assert load("mine.yaml") == adapt | {"queue.size": 77}
    with pytest.raises(MocoError, match="needs statistics"):
        load("adapt", "model.pretrained=false")


@pytest.mark.parametrize(
    ("copied", "plain"),
    [
        ("timm/resnet18.a1_in1k", "resnet18.a1_in1k"),
        ("https://huggingface.co/timm/resnet18.a1_in1k/tree/main", "resnet18.a1_in1k"),
        ("https://hf.co/facebook/dinov2-small?library=transformers", "facebook/dinov2-small"),
        ("hf_hub:timm/resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k"),
        ("timm/ViT-B-16-SigLIP", "timm/ViT-B-16-SigLIP"),
    ],
)
def test_names_as_they_are_copied(copied, plain):
    assert plain_name(copied) == plain


def test_a_timm_name_or_folder_needs_no_prefix(caplog):
    assert published_preprocessing("timm/resnet18.a1_in1k") == published_preprocessing("resnet18.a1_in1k")
    start_backbone(config("model.backbone=timm/resnet10t.c3_in1k"), [SPEC], 0, True)
    assert "starts from random weights" in caplog.text
    assert publish().pos_embed.equal(create_backbone("tiny", SPEC, pretrained=True).pos_embed)


def save(model, **processor):
    model.save_pretrained("hub")
    Path("hub/preprocessor_config.json").write_text(json.dumps(PROCESSOR | processor))
    return model.eval()


def test_a_model_of_transformers_is_trained_embedded_and_exported_as_its_own_processor_and_class_would():
    stock = save(transformers.Dinov2Model(transformers.Dinov2Config(**SHAPE)), **CROPPED)
    image_folder(Path("images"), size=(40, 40))
    run("data.name=folder data.root=images data.size=32 model.backbone=hub model.pretrained=true train.lr=0 out=run")
    assert main(["export", "run", "out.safetensors"]) == main(["embed", "run", "images/test/red/0.png", "out.npz"]) == 0
    processor = transformers.BitImageProcessor.from_pretrained("hub")
    pixels = processor(Image.open("images/test/red/0.png"), return_tensors="pt").pixel_values
    expected = stock(pixels).pooler_output.detach()
    np.testing.assert_allclose(np.load("out.npz")["features"], expected, atol=1e-3)
    torch.testing.assert_close(load_backbone("out.safetensors")(pixels), expected)
    assert_identical(load_file("out.safetensors"), dict(stock.state_dict()))


def test_a_classifiers_vit_gives_its_class_token_at_any_size_and_a_resnet_its_pooled_maps():
    images = torch.randn(2, 3, 32, 32)
    stock = save(transformers.ViTForImageClassification(transformers.ViTConfig(**SHAPE)), size=48).vit
    expected = stock(images, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    torch.testing.assert_close(create_backbone("hub", SPEC, pretrained=True)(images), expected)
    assert published_preprocessing("hub").items() >= {"squash": True, "centre_crop": 1}.items()
    shape = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    stock = save(transformers.ResNetForImageClassification(shape), size=48, crop_pct=0.875).resnet
    expected = stock(images).last_hidden_state.mean((2, 3))
    torch.testing.assert_close(create_backbone("hub", SPEC, pretrained=True)(images), expected)
    assert published_preprocessing("hub").items() >= {"squash": False, "centre_crop": 0.875}.items()


PROCESSORS = {
    "old DeiT": {"feature_extractor_type": "DeiTFeatureExtractor", "do_center_crop": True, "size": 40, "crop_size": 32},
    "MobileViT": {"image_processor_type": "MobileViTImageProcessor", "size": 37, "crop_size": 32},
    "LeViT": {"image_processor_type": "LevitImageProcessor", "size": 32, "crop_size": 32},
    "PoolFormer": {"image_processor_type": "PoolFormerImageProcessor", "size": 32, "crop_size": 32},
    "EfficientNet": {"image_processor_type": "EfficientNetImageProcessor", "size": 32, "rescale_offset": True},
    "unscaled": {"image_processor_type": "ViTImageProcessor", "size": 32, "rescale_factor": 1 / 127.5},
}


@pytest.mark.parametrize("kind", PROCESSORS)
def test_a_model_reads_what_its_own_processor_would_give_it(kind):
    stock = save(transformers.Dinov2Model(transformers.Dinov2Config(**SHAPE)), **PROCESSORS[kind])
    image_folder(Path("images"), each=11, size=(45, 70))
    image = Image.open("images/train/blue/0.png")
    expected = transformers.AutoImageProcessor.from_pretrained("hub")(image, return_tensors="pt").pixel_values
    built = trainer("data.name=folder data.root=images data.size=32 model.backbone=hub model.pretrained=true")
    backbone, seen = built.learner.method.encoder.tower(0).backbone.eval(), []
    backbone.embeddings.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    features = backbone(built.learner.planner.source.images.plain(np.arange(1)))
    torch.testing.assert_close(seen[0], expected, atol=0.02 * expected.abs().max().item(), rtol=0)
    assert F.cosine_similarity(features, stock(expected).pooler_output).item() > 0.9999


def test_reversed_bands_outlast_an_export_and_a_warm_start():
    stock = save(transformers.Dinov2Model(transformers.Dinov2Config(**SHAPE)), **PROCESSORS["MobileViT"])
    run("data.rgb=true data.size=32 model.backbone=hub model.pretrained=true train.lr=0 train.steps=1 out=run")
    assert main(["export", "run", "out.safetensors"]) == 0
    warm = trainer("data.rgb=true data.size=32 model.backbone=hub model.weights=run").learner.method.encoder
    images = torch.rand(2, 3, 32, 32)
    for backbone in (load_backbone("out.safetensors"), warm.tower(0).backbone.eval()):
        torch.testing.assert_close(backbone(images), stock(images.flip(1)).pooler_output)


@pytest.mark.parametrize("bands", [1, 5])
def test_a_model_of_other_bands_brings_their_mean_and_deviation(bands):
    mean, std = np.linspace(0.1, 0.5, bands).tolist(), [0.25] * bands
    save(transformers.ViTModel(transformers.ViTConfig(num_channels=bands, **SHAPE)), image_mean=mean, image_std=std)
    found = published_preprocessing("hub")
    assert found["mean"] + found["std"] == pytest.approx(mean + std) and "differs" not in found


def test_convnext_squashes_from_384_pixels_on():
    save(transformers.ResNetModel(transformers.ResNetConfig(depths=[1], hidden_sizes=[8])), size=384, crop_pct=0.875)
    assert published_preprocessing("hub").items() >= {"size": 384, "squash": True, "centre_crop": 1}.items()


@pytest.mark.parametrize("kind", ["oblong", "padded", "unknown", "timm"])
def test_preprocessing_that_we_cannot_follow_is_refused_until_the_user_chooses(kind, capsys):
    processors = {
        "oblong": {"size": {"height": 32, "width": 48}, "do_center_crop": False},
        "padded": {"size": {"shortest_edge": 24}, "crop_size": 32},
        "unknown": {"image_processor_type": "NoSuchImageProcessor"},
    }
    if kind == "timm":
        publish(crop_mode="border")
    else:
        save(transformers.Dinov2Model(transformers.Dinov2Config(**SHAPE)), **processors[kind])
    layer = f"model.backbone={'tiny' if kind == 'timm' else 'hub'} model.pretrained=true data.size=32"
    assert "data.centre_crop." in refused(capsys, "train", *words(layer))
    built = trainer(layer, "data.centre_crop=1 data.mean=0.5 data.std=0.5")
    assert built.learner.planner.source.inputs[0].centre_crop == 1


def test_a_model_with_neither_pooler_nor_class_token_gives_its_mean():
    stock, images = save(transformers.IJepaModel(transformers.IJepaConfig(**SHAPE))), torch.randn(2, 3, 48, 48)
    expected = stock(images).last_hidden_state.mean(1)
    torch.testing.assert_close(create_backbone("hub", SPEC, pretrained=True)(images), expected)


def test_what_is_no_fitting_image_model_is_refused_in_a_line(capsys):
    def message(text=""):
        return refused(capsys, "train", *words("model.backbone=./hub model.pretrained=true", text))

    assert "neither a folder" in message("model.backbone=nobody/nothing")
    assert "Did you mean timm/resnet18.a1_in1k?" in message("model.backbone=timm/resnet18.a1_in1")
    save(transformers.Dinov2Model(transformers.Dinov2Config(**SHAPE)), **CROPPED)
    assert "Set data.size=24" in message("data.size=20")
    with pytest.raises(MocoError, match="reads 3 bands, not 5"):
        create_backbone("hub", ImageSpec(channels=5, size=32))
    save_file({"other": torch.ones(1)}, "hub/model.safetensors")
    assert "would start at random" in message()
    transformers.BertConfig().save_pretrained("hub")
    assert "no image backbone" in message()
    Path("hub/config.json").write_text("[1")
    assert "could not be loaded" in message()


def test_a_warm_start_at_another_size_resamples_a_vits_positions():
    table = publish().pos_embed.detach()
    run("model.backbone=local-dir:tiny model.pretrained=true data.size=32 train.lr=0 train.steps=1 out=run")
    built = trainer("model.backbone=local-dir:tiny model.weights=run data.size=48")
    square = F.interpolate(table[:, 1:].mT.unflatten(2, (2, 2)), 3, mode="bicubic", antialias=True)
    expected = torch.cat([table[:, :1], square.flatten(2).mT], 1)
    torch.testing.assert_close(built.learner.method.encoder.tower(0).backbone.pos_embed, expected)
