"""The comparisons at equal time on images: beside pytorch-metric-learning, and along a ladder of budgets."""

import itertools

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import moco
from moco.commands.main import main
from tests.helpers import CPU, run
from tools.benchmarks import budget, clocked, lightly_runs, metric

SHARED = "recipe=omniglot data.root=digits.npz data.size=8 train.precision=fp32"


@pytest.fixture(autouse=True)
def digits(monkeypatch):
    """Six classes to train on, and four unseen."""
    images, labels = load_digits(return_X_y=True)
    images, arrays = (15 * images).astype(np.uint8).reshape(-1, 8, 8, 1)[:600], {}
    for split, rows in (("train", labels[:600] < 6), ("test", labels[:600] >= 6)):
        arrays |= {f"{split}_images": images[rows], f"{split}_labels": labels[:600][rows]}
    np.savez("digits.npz", **arrays)
    for module in (metric, budget):
        monkeypatch.setattr(module, "tune_process", lambda *arguments: None)


@pytest.mark.parametrize(
    "contender",
    [
        "moco",
        "moco recipe=omniglot_xbm train.per_class=4 queue.size=64",
        "pml batch=16",
        "pml loss=multi_similarity batch=16 per_class=4 miner=1 memory=64 memory_from=0.5 with_batch=1",
    ],
)
def test_each_side_trains_until_its_clock_runs_out_and_is_scored_on_unseen_classes(contender, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(clocked.Clock, "elapsed", lambda self: next(ticks))
    side, *words = contender.split()
    recall, _, epochs, seconds = metric.contend(SHARED.split(), side, words, 0, 12)
    assert 60 < recall <= 100 and 0.1 < epochs < 2 and 12 <= seconds <= 15


def test_a_ladder_has_a_point_for_each_budget_and_is_drawn(monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    monkeypatch.setattr("moco.training.timing.Costs.steps_in", lambda self, seconds: round(20 * seconds))
    monkeypatch.setattr("moco.runs.budget._LEAST_TIMED", 0.01)
    words = ["data.name=digits", "data.size=8", "model.backbone=convnet16", "train.precision=fp32"]
    points = budget.climb(budget.OURS, words, [0.1, 0.8], CPU)
    assert len(points) == 2 and min(score for _, score in points) > 60
    assert b"<svg" in budget.draw({budget.OURS: [points, points]})


def test_a_rivals_rate_warms_up_and_then_falls_to_nothing():
    assert [lightly_runs.warm_cosine(2, done) for done in (0, 0.05, 0.525, 1)] == pytest.approx([0, 2, 1, 0])


def test_the_omniglot_recipe_scores_unseen_classes_and_exports_what_it_scored():
    summary = run(SHARED, "model.bn_group=16 eval.metrics=retrieval eval.during=0 out=run")
    assert summary["uses_labels"] and summary["map_at_r"] != summary["map_at_r_untrained"]
    assert main(["export", "run", "encoder.safetensors"]) == 0
    assert moco.load_backbone("encoder.safetensors").eval()(torch.zeros(2, 1, 8, 8)).shape == (2, 128)
