from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

from moco.data.spec import ImageSpec
from moco.errors import MocoError
from moco.models.backbones import create_backbone
from moco.models.batchnorm import GroupedBatchNorm, Grouping, group_batchnorm
from moco.models.encoder import Encoder, Tower, mlp
from moco.models.fused import fused
from moco.runs.build import build_encoder
from tests.helpers import CPU, config

SPEC = ImageSpec(channels=3, size=32)
SEEDS = np.arange(16)


def encoder(text="", spec=SPEC):
    return build_encoder(config(text), [spec], CPU)


def test_grouped_batchnorm_is_a_plain_one_for_each_group_with_the_mean_running_statistics():
    plain = nn.BatchNorm2d(3).double()
    nn.init.normal_(plain.weight)
    grouped = GroupedBatchNorm(plain, Grouping(groups=4, total=4)).double()
    grouped.load_state_dict(plain.state_dict())
    inputs = (torch.randn(16, 3, 5, 4, dtype=torch.float64) + 2).requires_grad_()
    copies = [deepcopy(plain) for _ in range(4)]
    ours, expected = grouped(inputs), torch.cat([c(part) for c, part in zip(copies, inputs.chunk(4))])
    torch.testing.assert_close(ours, expected)
    upstream = torch.randn_like(ours)
    found = torch.autograd.grad(ours, [inputs, *grouped.parameters()], upstream)
    wanted, *affine = torch.autograd.grad(expected, [inputs, *(p for c in copies for p in c.parameters())], upstream)
    torch.testing.assert_close(found, (wanted, sum(affine[::2]), sum(affine[1::2])))
    for name in ("running_mean", "running_var"):
        torch.testing.assert_close(getattr(grouped, name), torch.stack([getattr(c, name) for c in copies]).mean(0))


def test_grouped_batchnorm_reads_a_transposed_input():
    plain, inputs = nn.BatchNorm1d(3), (torch.randn(8, 5, 3) + 2).mT
    found = GroupedBatchNorm(plain, Grouping(groups=2, total=2))(inputs)
    torch.testing.assert_close(found, torch.cat([plain(part) for part in inputs.chunk(2)]))


def test_dropout_is_replayed_by_group_and_leaves_the_global_generator_alone():
    layers = [mlp([4, 8, 4], norm=True), nn.Dropout(0.5)]
    model, plain = (Encoder([Tower(deepcopy(layers[0]), head)], 4, 4) for head in (layers[1], nn.Identity()))
    inputs, state = torch.randn(16, 4), torch.get_rng_state()
    whole = model(inputs, SEEDS)
    plain(inputs, SEEDS)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(model(inputs[8:12], SEEDS[8:12], track=False), whole[8:12])
    assert not torch.equal(model(inputs, SEEDS + 1, track=False), whole)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))


@pytest.mark.parametrize("pull", [0.1, torch.tensor(0.1)])
def test_the_momentum_update_averages_parameters_and_not_running_statistics(pull):
    query = encoder()
    key = query.momentum_copy()
    before = deepcopy(key.state_dict())
    query(torch.randn(16, 3, 32, 32), SEEDS)
    for parameter in query.parameters():
        parameter.data += 1
    key.follow(query, pull)
    for name, parameter in key.named_parameters():
        torch.testing.assert_close(parameter, before[name] + 0.1)
    assert all(torch.equal(buffer, before[name]) for name, buffer in key.named_buffers())
    assert key.training and not any(parameter.requires_grad for parameter in key.parameters())


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "test_vit", "test_resnet"])
def test_timm_backbones_keep_their_keys_and_features(name):
    import timm

    built, inputs = encoder(f"model.backbone={name}"), torch.randn(16, 3, 32, 32)
    assert built(inputs, SEEDS).shape == (16, 128)
    stock = timm.create_model(name, num_classes=0, **({"img_size": 32} if "vit" in name else {}))
    stock.load_state_dict(built.tower(0).backbone.state_dict(), strict=True)
    torch.testing.assert_close(built.eval().embed(inputs), stock.eval()(inputs), atol=1e-4, rtol=1e-4)


def test_the_small_stem():
    backbone = encoder("model.backbone=resnet18 model.small_stem=true").tower(0).backbone
    assert backbone.forward_features(torch.randn(8, 3, 32, 32)).shape[2:] == (4, 4)


def test_moco_v3_on_a_vit_freezes_the_patches_and_keys_skip_the_predictor():
    built = encoder("method.name=moco_v3 model.backbone=test_vit model.freeze_patches=true model.head_norm=true")
    assert not built.tower(0).backbone.patch_embed.proj.weight.requires_grad
    assert list(built.tower(0).predictor.parameters()) and not list(
        built.momentum_copy().tower(0).predictor.parameters()
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model.backbone=resnet81", "Did you mean resnet18"),
        ("model.small_stem=true", "model.small_stem needs a ResNet"),
        ("model.pretrained=true", "no published weights"),
        ("model.freeze_patches=true", "needs a ViT"),
    ],
)
def test_impossible_models_are_refused(text, message):
    with pytest.raises(MocoError, match=message):
        encoder(text)


@pytest.mark.parametrize("name", ["convnet16", "resnet10t", "resnet26", "seresnet18"])
def test_the_fused_pass_is_the_models_own_in_value_gradient_and_statistics(name):
    model = create_backbone(name, ImageSpec(channels=3, size=32))
    group_batchnorm(model, Grouping(groups=2, total=2))
    for parameter in model.double().parameters():
        parameter.data.normal_(0.1, 0.3)
    inputs, results = torch.randn(8, 3, 32, 32, dtype=torch.float64), []
    for copy, forward in ((deepcopy(model), fused), (model, torch.nn.Module.__call__)):
        output = forward(copy, inputs)
        results.append([output, *torch.autograd.grad(output.square().sum(), list(copy.parameters())), *copy.buffers()])
    torch.testing.assert_close(*results)


def test_the_fused_pass_calls_hooks():
    model, seen = create_backbone("convnet16", ImageSpec(channels=3, size=8)), []
    group_batchnorm(model, Grouping(groups=2, total=2))
    model[1].register_forward_hook(lambda layer, inputs, output: seen.append(float(output.detach().min())))
    fused(model, torch.randn(8, 3, 8, 8))
    assert len(seen) == 1 and seen[0] < 0
