from copy import deepcopy

import pytest
import torch
from torch import nn

from moco.errors import MocoError
from moco.training.muon import Muon, matrices
from moco.training.optimizer import Optimizer
from tests.fixtures import recipe_words
from tests.helpers import run, take_steps, trainer


def network():
    layers = nn.Conv2d(13, 8, 3), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(8, 20), nn.Tanh(), nn.Linear(20, 12)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def optimizer_of(model, scaled=False):
    muon = Muon(matrices(model, [model]), 0.1, torch.float32)
    return Optimizer(model.parameters(), "muon", 0.01, scaled, muon=muon)


def test_muon_is_torchs_on_flattened_kernels_with_sgd_for_the_rest():
    ours = network()
    theirs, before = deepcopy(ours), deepcopy(ours)
    hidden = [theirs[index].weight for index in (1, 3, 5)]
    flat = [nn.Parameter(weight.detach().flatten(1).clone()) for weight in hidden]
    muon = torch.optim.Muon(flat, 0.02, weight_decay=0.1, momentum=0.9)
    rest = [p for p in theirs.parameters() if all(p is not weight for weight in hidden)]
    sgd, optimizer = torch.optim.SGD(rest, 0.04, 0.9, weight_decay=0.01), optimizer_of(ours)
    for _ in range(4):
        slopes = [torch.randn_like(parameter) for parameter in ours.parameters()]
        losses = [sum((p * slope).sum() for p, slope in zip(model.parameters(), slopes)) for model in (ours, theirs)]
        optimizer.step(losses[0], torch.tensor([0.04, 0.04, 0.02, 0.02]))
        theirs.zero_grad()
        losses[1].backward()
        for matrix, weight in zip(flat, hidden):
            matrix.grad = weight.grad.flatten(1)
        muon.step(), sgd.step()
        for matrix, weight in zip(flat, hidden):
            weight.data.copy_(matrix.view(weight.shape))
    for found, expected, start in zip(ours.parameters(), theirs.parameters(), before.parameters()):
        assert (found - expected).norm() < 0.04 * (expected - start).norm()  # torch iterates in bfloat16


def test_an_overflow_leaves_weights_and_momentum_as_they_were():
    model, inputs = network(), torch.randn(8, 13, 5, 5)
    optimizer = optimizer_of(model, scaled=True)
    optimizer.step(model(inputs).square().mean(), torch.tensor(0.04))
    before = deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    optimizer.step(model(inputs).square().mean() * torch.inf, torch.tensor(0.04))
    torch.testing.assert_close([model.state_dict(), optimizer.state_dict()["state"]], before, rtol=0, atol=0)
    assert optimizer.scaler.get_scale() == pytest.approx(2**15)


def test_gpt2s_layers_are_updated_as_the_linear_layers_that_they_are():
    from transformers.pytorch_utils import Conv1D

    linear = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 8))
    gpt = nn.Sequential(deepcopy(linear[0]), Conv1D(24, 8), nn.Tanh(), Conv1D(8, 24))
    for index in (1, 3):
        gpt[index].load_state_dict({"weight": linear[index].weight.T, "bias": linear[index].bias})
    for model in (linear, gpt):
        assert len(matrices(model, [model])) == 2
        optimizer_of(model).step(model(torch.arange(9)).square().mean(), torch.tensor(0.04))
    torch.testing.assert_close([gpt[index].weight.T for index in (1, 3)], [linear[index].weight for index in (1, 3)])


@pytest.mark.parametrize("backbone_lr", ["null", "0"])
def test_muon_keeps_its_own_rate_when_sgds_is_zero(backbone_lr):
    weights = []
    for rate in (0, 1e-12):
        built = trainer(f"train.optimizer=muon train.lr={rate} train.backbone_lr={backbone_lr}")
        before = deepcopy(built.learner.method.encoder.tower(0))
        take_steps(built, 3)
        weights.append(list((tower := built.learner.method.encoder.tower(0)).parameters()))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-3)
    assert not tower.head[0].weight.equal(before.head[0].weight)
    assert tower.backbone[3].weight.equal(before.backbone[3].weight) == (backbone_lr == "0")


def test_a_model_with_no_matrix_is_refused(data):
    with pytest.raises(MocoError, match="finds no hidden linear layer"):
        trainer(recipe_words("movielens", data), "train.optimizer=muon model.head=none")


def test_an_extended_run_may_take_another_rate():
    run("train.optimizer=muon train.steps=2 out=first")
    for name, rate in (("moved", 0.02), ("still", 1e-30)):
        run(f"train.optimizer=muon train.steps=4 train.extend=first train.muon_lr={rate} out={name}")
    first, moved, still = (
        torch.load(f"{name}/checkpoint.pt")["method"]["encoder.towers.0.head.0.weight"]
        for name in ("first", "moved", "still")
    )
    assert still.equal(first) and not moved.equal(first)
