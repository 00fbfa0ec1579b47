"""The trainer against examples/plain_moco.py, which shares no code with it."""

import re
import runpy

import pytest
import torch

from tests.helpers import ROOT, trainer

plain = runpy.run_path(ROOT / "examples/plain_moco.py")
AS_PUBLISHED = "queue.init=random queue.mask_same_id=false queue.size=96 train.schedule=constant train.steps=30"


def test_the_trainer_gives_plain_mocos_losses_over_thirty_steps():
    """In float64, since in float32 thirty steps of training would magnify rounding beyond any fault in a formula."""
    learner = trainer(AS_PUBLISHED, "method.momentum=0.9 train.lr=0.06 data.size=8 staleness.every=0").learner
    method, planner, make = learner.method.double(), learner.planner, learner.make
    learner.make = lambda *arguments: make(*arguments).double()
    for state in learner.optimizer.inner.state.values():
        state["momentum_buffer"] = state["momentum_buffer"].double()

    encoder = plain["make_encoder"]().double()
    for theirs, ours in zip(encoder.parameters(), method.encoder.parameters(), strict=True):
        theirs.data.copy_(ours)
    model = plain["MoCo"](encoder, queue_size=96, momentum=0.9, bn_group=8)
    model.queue = method.store.bucket.negatives.clone()
    rate = torch.tensor(0.06).item()  # as float32 holds it
    optimizer = torch.optim.SGD(encoder.parameters(), rate, momentum=0.9, weight_decay=5e-4)

    found, expected = [], []
    for plan in learner.plans(range(30)):
        views = [view.double() for view in planner.source.views(plan.ids, plan.seeds)]
        loss = model(*views, torch.from_numpy(plan.shuffles[1]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
        found.append(learner.step(plan).loss.item())
    assert found == pytest.approx(expected, rel=1e-8) and max(expected) - min(expected) > 1


def test_plain_moco_learns_the_digits_by_itself(capsys):
    plain["main"](epochs=10)
    untrained, *_, trained = map(float, re.findall(r"kNN ([\d.]+)", capsys.readouterr().out))
    assert trained > untrained
