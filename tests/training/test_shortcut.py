import logging
from pathlib import Path

import numpy as np
import pytest

from moco.commands.main import main
from moco.data.draws import hashed
from moco.evaluation.colour import colour_accuracy
from moco.runs import shortcut
from moco.runs.best_checkpoint import Evaluations
from moco.runs.opening import build_source
from tests.helpers import CPU, config, run, words

TINTED = "data.name=folder data.root=tinted.npz data.limit=null"
NO_COLOUR = "augment.jitter=0 augment.grey=0"


@pytest.fixture(autouse=True)
def tinted():
    """Noise, with a tint of its own in each image."""
    random = np.random.default_rng(0)
    images = random.integers(0, 40, (256, 16, 16, 3)) + random.integers(0, 215, (256, 1, 1, 3))
    np.savez("tinted.npz", images=images.astype(np.uint8))


def test_colour_accuracy_is_that_of_numpys_histograms():
    source = build_source(config(TINTED), CPU)
    ids, spec = np.arange(256), source.inputs[0]
    views = source.views(ids, {view: hashed(view, ids) for view in (0, 1)})
    pixels = [
        view.numpy() * np.float32(spec.std)[:, None, None] + np.float32(spec.mean)[:, None, None] for view in views
    ]
    queries, keys = (
        np.sqrt([np.concatenate([np.histogram(band.clip(0, 1), 16, (0, 1))[0] for band in image]) for image in view])
        for view in pixels
    )
    expected = 100 * ((queries @ keys.T).argmax(1) == ids).mean()
    assert 1 < expected < 50 and colour_accuracy(source, 1024) == pytest.approx(expected, abs=1)


def test_a_run_and_a_preview_name_the_shortcut_and_settings_that_close_it(caplog, capsys):
    with caplog.at_level(logging.WARNING):
        assert run(TINTED, NO_COLOUR)["colour_accuracy"] > 80
    (warning,) = [message for message in caplog.messages if "shortcut" in message]
    advice = warning.rpartition("Set ")[2].rstrip(".")
    assert "augment.jitter=1" in advice and "augment.grey=0.2" in advice
    caplog.clear()
    assert run(TINTED, advice)["colour_accuracy"] < 10 and "shortcut" not in caplog.text
    assert main(["preview", "digits", "p.png", "--no-timing", *words(TINTED, NO_COLOUR)]) == 0
    printed = capsys.readouterr()
    assert "alone finds the positive among 256 images" in printed.out and warning in printed.err


def rows(scores, pairs, fill=1):
    steps = np.linspace(0, 100, len(scores)).astype(int).tolist()
    course = [
        {"step": step, "pair_accuracy": np.interp(step, (0, 100), pairs), "queue_fill": fill} for step in range(101)
    ]
    for step, score in zip(steps, scores):
        course[step]["knn"] = score
    return course


@pytest.mark.parametrize(
    ("course", "case", "taken"),
    [
        (rows([54.8, 46.6], (30, 92)), "", True),
        (rows([30, 60, 55], (10, 90)), "", True),
        (rows([30, 60, 59.5], (10, 90)), "", False),  # noise
        (rows([30, 40, 50], (10, 90)), "", False),
        (rows([30, 22], (2, 9)), "", False),  # it has learnt nothing yet
        (rows([30, 60, 20], (95, 50)), "", False),  # diverging
        (rows([54.8, 46.6], (30, 92), fill=0.5), "", False),
        (rows([54.8, 46.6], (30, 92)), "method.name=supcon", False),
    ],
)
def test_pair_accuracy_that_climbs_while_the_score_falls_is_a_shortcut(course, case, taken):
    evaluations = Evaluations.of(config("eval.metrics=knn", case), course)
    assert bool(evaluations.shortcut) == taken
    if taken:
        assert "shortcut" in evaluations.shortcut and "augment." in evaluations.shortcut
        assert "lower" not in (evaluations.decline() or "")


def test_a_fall_of_one_sample_in_a_small_split_is_none():
    scored = (Evaluations.of(config("eval.metrics=knn"), rows([60, 92.5, 90], (10, 90)), scored=n) for n in (40, 5000))
    assert [bool(evaluations.shortcut) for evaluations in scored] == [False, True]


def test_the_terminal_and_the_report_say_so_once(monkeypatch, caplog):
    from moco.evaluation.evaluator import Evaluator

    monkeypatch.setattr(Evaluator, "__call__", lambda self, encoder, step, poll: {"knn": 90 - step / 4})
    run("eval.metrics=knn train.steps=60 augment.jitter=0 augment.crop=1 queue.size=32 out=run")
    assert caplog.text.count(shortcut.SHORTCUT) == 1
    assert main(["report", "run", "--no-neighbours"]) == 0 and shortcut.SHORTCUT in Path("run/report.html").read_text()
