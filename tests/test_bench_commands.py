"""The scripts that the commands are timed beside do the same work."""

import json

import numpy as np
import pytest

from tools.benchmarks.commands import table
from tools.benchmarks.race import Pace


@pytest.mark.parametrize("kind", table.KINDS)
def test_both_sides_give_the_same_features_and_scores(kind, tmp_path):
    pytest.importorskip("sentence_transformers" if kind == "text" else "pandas")
    task = table.Task(kind, 1, tmp_path)
    task.train("train.steps=2", *["train.lr=0"] * (kind == "text"))
    jobs = task.jobs()
    ours, theirs = jobs["eval"]
    ours()
    scores, expected = json.loads(next(task.run.glob("eval-*.json")).read_text())["scores"], theirs()
    # Images are resized in one step here and cropped after it there, and topk breaks ties as it likes.
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=5 if kind != "text" else 0.01)
    for job in jobs["embed"]:
        job()
    first, second = (np.load(path)["features"] for path in task.folder.glob("*.npz"))
    assert first.shape == second.shape and np.linalg.norm(first - second) < 0.02 * np.linalg.norm(first - first.mean(0))


def test_a_ratio_above_one_means_that_ours_is_faster(monkeypatch):
    monkeypatch.setattr(table, "_seconds", lambda job: job())
    monkeypatch.setattr(table.gc, "freeze", lambda: None)
    assert (
        table._compared(lambda: 0.1, lambda: 0.3, "it", Pace(None, 3, 1)) == "0.100 s; it 0.300 s; 3.00× (3.00 to 3.00)"
    )
