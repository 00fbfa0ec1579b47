from copy import deepcopy

import numpy as np
import pytest
import torch
from timm.optim import Lamb, Lars

from moco.config.schema import Train
from moco.data.order import Stage
from moco.training.optimizer import Optimizer
from moco.training.schedule import learning_rate, rates

PLAIN = {
    "sgd": lambda model, decay: torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=decay),
    "adamw": lambda model, decay: torch.optim.AdamW(model.parameters(), weight_decay=decay),
    "lamb": lambda model, decay: Lamb(
        model.parameters(), eps=1e-8, weight_decay=decay, max_grad_norm=None, always_adapt=True
    ),
    "lars": lambda model, decay: Lars(
        [{"params": [model.weight], "weight_decay": decay, "always_adapt": True}, {"params": [model.bias]}],
        momentum=0.9,
    ),
}


@pytest.mark.parametrize("kind", PLAIN)
@pytest.mark.parametrize(("decay", "scaled"), [(0, False), (0.01, False), (0.01, True)])
def test_an_optimiser_with_a_tensor_rate_on_channels_last_weights_is_the_plain_one(kind, decay, scaled):
    model, inputs = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), torch.randn(2, 3, 5, 5)
    twin = deepcopy(model)
    ours, plain = Optimizer(model.parameters(), kind, decay, scaled), PLAIN[kind](twin, decay)
    for rate in (0.1, 0.05, 0.2):
        ours.step(model(inputs).square().mean(), torch.tensor(rate))
        for group in plain.param_groups:
            group["lr"] = rate
        plain.zero_grad()
        twin(inputs).square().mean().backward()
        plain.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("kind", ["sgd", "adamw", "lamb"])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_backbone_rate_and_clipping_are_the_plain_ones_and_the_state_loads_without_them(kind, scaled):
    model, inputs = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)), 3 * torch.randn(8, 3)
    twin = deepcopy(model)
    ours = Optimizer(model.parameters(), kind, 0.01, scaled, model[0].parameters(), clip=0.1)
    plain = [PLAIN[kind](layer, 0.01) for layer in (twin[1], twin[0])]
    for pair in ((0.1, 0.0), (0.05, 0.01), (0.2, 0.03)):
        ours.step(model(inputs).square().mean(), torch.tensor(pair))
        twin.zero_grad()
        twin(inputs).square().mean().backward()
        norm = torch.cat([p.grad.flatten() for p in twin.parameters()]).norm()
        assert norm > 0.1
        for parameter in twin.parameters():
            parameter.grad *= 0.1 / norm
        for optimizer, rate in zip(plain, pair):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    undivided = Optimizer(model.parameters(), kind, 0.01, scaled)
    undivided.load_state_dict(ours.state_dict())
    for parameter in model.parameters():
        torch.testing.assert_close(undivided.inner.state[parameter], ours.inner.state[parameter])


def test_the_backbone_waits_for_the_head_and_then_runs_the_whole_schedule():
    stage, train = Stage(np.arange(1), range(100), 10, range(0)), Train(backbone_lr=2, head_steps=30, warmup_epochs=1)
    assert [rates(train, stage, step)[1] for step in (0, 29, 35, 40, 70)] == pytest.approx([0, 0, 1, 2, 1])
    assert rates(train, stage, 10)[0] == train.lr
    assert all(len(set(rates(Train(warmup_epochs=1), stage, step))) == 1 for step in range(100))


def test_lars_without_decay_still_moves_a_weight_by_its_trust():
    weight = torch.nn.Parameter(torch.ones(4, 4))
    Optimizer([weight], "lars", 0).step(1000 * weight.sum(), torch.tensor(2.0))
    torch.testing.assert_close(weight.detach(), torch.full((4, 4), 1 - 2 * 0.001))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"schedule": "cosine"}, {0: 1, 50: 0.5}),
        ({"schedule": "cosine_epoch"}, {9: 1, 59: 0.5}),
        ({"schedule": "step"}, {59: 1, 60: 0.1, 80: 0.01}),
        ({"warmup_epochs": 2, "warmup_from": 0.2, "cosine_to": 0.5}, {0: 0.2, 10: 0.6, 20: 1, 60: 0.75}),
    ],
)
def test_schedules(options, expected):
    stage = Stage(np.arange(1), range(100), 10, range(0))
    assert {step: learning_rate(Train(lr=1, **options), stage, step) for step in expected} == pytest.approx(expected)
