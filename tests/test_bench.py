import math

import pytest
import torch

from tests.helpers import CPU
from tests.losses.test_infonce import textbook
from tools.benchmarks import accuracy, baselines, ours
from tools.benchmarks.race import Lap


def test_a_ratio_is_taken_round_by_round():
    assert Lap([2, 9, 8], 0).over(Lap([1, 3, 2], 0)) == "3.00× (2.00 to 4.00)"


def test_the_stand_in_for_lightly_computes_infonce():
    criterion, (queries, keys, _) = baselines.TextbookLoss(512), ours.loss_problem(1, CPU)
    expected = textbook(queries, keys, criterion.queue.clone(), 0.2)
    torch.testing.assert_close(criterion(queries, keys), expected)
    assert expected.item() == pytest.approx(math.log(513), abs=0.3)


def test_both_sides_take_a_step_on_the_same_batch(monkeypatch):
    monkeypatch.setattr(baselines, "HAS_LIGHTLY", False)
    words = ["train.batch_size=256", "queue.size=512", "refresh.policy=transport"]
    for step, samples in (ours.training(words, CPU), baselines.training(words, 0, CPU)):
        step()
        assert samples == 256


def test_a_step_uploads_its_plan_once():
    assert ours.counts(["refresh.policy=transport"])[1] == 1


def test_both_sides_are_scored_along_the_race_to_an_accuracy(monkeypatch):
    monkeypatch.setattr(baselines, "HAS_LIGHTLY", False)
    words = ["train.epochs=6", "eval.during=1", "out=run", "train.precision=fp32"]
    curves = {"ours": accuracy.ours(words, CPU), "theirs": accuracy.theirs(words, 0, CPU)}
    for curve in curves.values():
        seconds, scores = zip(*curve)
        assert len(curve) == 3 and sorted(seconds) == list(seconds) and len(set(scores)) > 1 and min(scores) > 70
        assert accuracy.time_to(curve, scores[0]) == seconds[0] and accuracy.time_to(curve, 101) is None
    assert b"<svg" in accuracy.draw(curves, 90)
