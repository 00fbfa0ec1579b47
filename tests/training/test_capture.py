"""The step under a graph's rules, which `tests/recording.py` enforces on a CPU."""

import logging
from copy import deepcopy
from pathlib import Path

import pytest
import torch

from moco.errors import MocoError
from moco.methods.moco import MoCo
from tests.helpers import assert_identical, image_folder, run, take_steps, trainer, untimed
from tests.methods.cases import CASES, FRESH
from tests.recording import CpuGraphs, take_gpu_path

# An epoch has 8 steps, and a queue wraps after 2 or 5.
LONG = "train.steps=60 train.batch_size=16 data.size=8 staleness.every=0 train.lr=0.01 train.warmup_epochs=1"
CAPTURED = {name: case for name, case in CASES.items() if name not in ("hardest", "full", *FRESH)} | {
    "continual": CASES["continual"].replace("epochs=2", "epochs=30"),
    "streamed": "data.name=folder data.root=images data.stream=true queue.size=40 refresh.policy=oldest",
    "muon_fp16": "train.precision=fp16 train.optimizer=muon",
    "pieces": "train.micro_batch=8 train.optimizer=lamb train.clip=1 train.backbone_lr=1e-3 train.head_steps=5",
    "fast": CASES["fast"].replace("0.75", "1"),  # three sizes would leave few replays
    "filling": "queue.size=2000 queue.delay=2 refresh.policy=moments train.optimizer=adamw",
    "filling_transport": "queue.size=2000 queue.init=random refresh.policy=transport train.precision=bf16",
    "fp16": "train.precision=fp16 method.symmetric=true refresh.policy=transport refresh.every=2",
}


@pytest.fixture(autouse=True)
def gpu_path(monkeypatch):
    take_gpu_path(monkeypatch.setattr)


def steps_of(built, steps):
    """Every other one is logged, so that two graphs take turns."""
    learner, rows = built.learner, []
    for plan in learner.plans(steps):
        plan.logged = plan.step % 2 == 0
        rows.append(untimed(learner.read(learner.step(plan))))
    return rows


@pytest.mark.parametrize("name", CAPTURED)
def test_thirty_replays_are_thirty_eager_steps_across_a_wrap_an_epoch_and_a_resume(name):
    image_folder(Path("images"))
    eager, first, resumed = (trainer(LONG, CAPTURED[name], f"train.graph={graph}") for graph in (False, True, True))
    rows = steps_of(first, range(31))
    resumed.learner.load_state_dict(deepcopy(first.learner.state_dict()))
    assert rows + steps_of(resumed, range(31, 60)) == steps_of(eager, range(60))
    assert_identical(*(untimed(built.learner.state_dict()) for built in (resumed, eager)))
    assert first.learner.capture.replays + resumed.learner.capture.replays >= 30


def test_a_run_measures_between_replays_and_says_that_it_was_captured():
    case = "train.steps=24 train.log_every=2 staleness.every=10 refresh.policy=transport eval.metrics=knn eval.during=1"
    replayed, eager = (run(case, f"train.graph={graph} out={graph}") for graph in ("auto", False))
    assert replayed.pop("captured") and not eager.pop("captured") and "refresh_seconds" not in replayed
    for name in ("loss", "knn", "drift", "age", "refresh_samples", "encodings_per_sample"):
        assert replayed[name] == eager[name]


def frozen_number(monkeypatch):
    def after_step(self, batch, outcome):
        self.key_encoder.momentum = 0.5 ** (batch.plan.step % 2)
        original(self, batch, outcome)

    original = MoCo.after_step
    monkeypatch.setattr(MoCo, "after_step", after_step)
    return "a replay and an eager step differ in method.key_encoder"


def read_back(monkeypatch):
    def after_step(self, batch, outcome):
        original(self, batch, outcome)
        outcome.loss.item()

    original = MoCo.after_step
    monkeypatch.setattr(MoCo, "after_step", after_step)
    return "recording it failed"


def waiting(monkeypatch):
    monkeypatch.setattr(CpuGraphs, "rehearse", lambda self, step: (step(), "it waits for the GPU"))
    return "it waits for the GPU"


@pytest.mark.parametrize("fault", [frozen_number, read_back, waiting])
def test_a_step_that_fails_its_check_goes_on_eagerly_with_nothing_changed(fault, monkeypatch, caplog):
    reason = fault(monkeypatch)
    tried, eager, required = (trainer(LONG, f"train.graph={graph}") for graph in ("auto", False, True))
    assert untimed(take_steps(tried, 12)) == untimed(take_steps(eager, 12))
    assert_identical(*(untimed(built.learner.state_dict()) for built in (tried, eager)))
    assert reason in caplog.text and not tried.captured
    with pytest.raises(MocoError, match=f"train.graph=true.*{reason}"):
        take_steps(required, 12)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("refresh.policy=hardest", "Hardest is not planned"),
        ("refresh.policy=oldest refresh.budget=1000", "refresh.budget"),
        ("data.name=sentences data.root={0}/pairs model.backbone={0}/bert", "text"),
    ],
)
def test_the_log_says_why_a_step_is_not_captured(case, reason, data, caplog):
    with caplog.at_level(logging.WARNING):
        assert trainer(case.format(data)).learner.capture.graphs is None
    assert reason in caplog.text
    with pytest.raises(MocoError, match=reason):
        trainer(case.format(data), "train.graph=true")


def test_a_cpu_refuses_a_required_graph_and_says_nothing_otherwise(monkeypatch, caplog):
    monkeypatch.undo()
    assert not trainer().captured and "eagerly" not in caplog.text
    with pytest.raises(MocoError, match="graphs need a GPU"):
        trainer("train.graph=true")


def test_divergence_is_seen_in_a_replay():
    built = trainer(LONG)
    take_steps(built, 12)
    assert built.captured
    with torch.no_grad():
        next(built.learner.method.parameters()).fill_(torch.nan)
    with pytest.raises(MocoError, match="diverged at step 13"):
        take_steps(built, 1, start=12)
    assert built.learner.method.store.bucket.features.isfinite().all()


@pytest.mark.parametrize("name", ["oldest", "transport"])
def test_riding_in_the_key_pass_changes_neither_features_nor_statistics(name, monkeypatch):
    riding = trainer(CASES[name], "method.momentum=0.5 train.lr=0.003 train.graph=false")
    take_steps(riding, 5)
    monkeypatch.undo()
    apart = trainer(CASES[name], "method.momentum=0.5 train.lr=0.003")
    take_steps(apart, 5)
    states = [built.learner.method.state_dict() for built in (riding, apart)]
    torch.testing.assert_close(
        *({k: v for k, v in s.items() if "extra" not in k} for s in states), atol=1e-4, rtol=1e-3
    )
    assert riding.learner.passes == apart.learner.passes == 2
