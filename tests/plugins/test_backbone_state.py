"""A user's backbone keeps its own rules for what is learnt and what is tracked."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import moco
from moco.errors import MocoError
from moco.runs.folder import RunFolder
from tests.helpers import assert_identical, run, take_steps, trainer, untimed


def register(make_layer):
    def backbone(channels):
        return nn.Sequential(nn.Conv2d(channels, 4, 3), make_layer(), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())

    moco.register("backbone", "mine")(backbone)
    return "model.backbone=mine data.size=8"


def layer_of(built):
    return built.learner.method.encoder.tower(0).backbone[1]


@pytest.mark.parametrize("groups", ["model.bn_group=8", "model.bn_group=null"])
def test_frozen_batchnorm_weights_and_a_momentum_of_zero_are_kept(groups):
    take_steps(built := trainer(register(lambda: nn.BatchNorm2d(4, momentum=0).requires_grad_(False)), groups), 3)
    assert_identical(dict(layer_of(built).state_dict()), dict(nn.BatchNorm2d(4).state_dict()))


def test_a_run_that_has_trained_frozen_batchnorm_weights_resumes_as_it_began():
    case = register(lambda: nn.BatchNorm2d(4))
    run(case, "train.schedule=constant out=whole")
    run(case, "train.schedule=constant train.steps=3 out=first")
    register(lambda: nn.BatchNorm2d(4).requires_grad_(False))
    run(case, "train.schedule=constant train.extend=first out=resumed")
    assert untimed(RunFolder("resumed").rows()) == untimed(RunFolder("whole").rows())


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("variance", torch.ones(4))

    def forward(self, maps):
        return F.batch_norm(maps, self.mean, self.variance, training=self.training)


STATEFUL = {
    "functional": Functional,
    "spectral": lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 16, 1)),
    "instance": lambda: nn.InstanceNorm2d(4, track_running_stats=True),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_micro_batches_are_refused_where_they_would_change_a_layers_state(name):
    with pytest.raises(MocoError, match=r"train\.micro_batch would change the result: the backbone updates `1\."):
        take_steps(trainer(register(STATEFUL[name]), "train.micro_batch=8"), 1)


def test_a_constant_buffer_is_no_obstacle_to_micro_batches():
    class Fixed(Functional):
        def forward(self, maps):
            return F.batch_norm(maps, self.mean, self.variance)

    case = register(Fixed)
    whole, parts = (take_steps(trainer(case, f"train.micro_batch={size}"), 3)[2] for size in (None, 8))
    assert parts["loss"] == pytest.approx(whole["loss"], rel=1e-4)


@pytest.mark.parametrize("name", STATEFUL)
def test_measuring_drift_leaves_such_a_state_alone(name):
    states = []
    for every in (0, 1):
        take_steps(built := trainer(register(STATEFUL[name]), f"staleness.every={every}"), 4)
        states.append(untimed(built.learner.state_dict()))
    assert_identical(*states)
