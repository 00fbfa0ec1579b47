"""A report names its split, chooses on validation alone, and compares only trials on the same data."""

import base64
import re
from pathlib import Path

import pytest

from moco.system.formats import write_json
from tests.helpers import refused
from tests.report.test_report import cells, changes_shown, make_sweep, reported
from tests.sweep.test_sweep import results

ARMS = {"queue.size=1": ([60, 61], {}), "queue.size=2": ([70, 72], {})}


def score_on_test(**knn):
    for trial, score in knn.items():
        write_json(Path("sweep", trial, "test.json"), {"scores": {"knn": score}})


def test_every_output_names_the_split(capsys):
    make_sweep(ARMS)
    assert "Highest kNN accuracy: queue.size=2, 71.00 ± 12.71 on the validation split" in reported(capsys)
    assert {row["split"] for row in (*cells("split"), *results())} == {"validation"}
    page = Path("sweep/report.html").read_text()
    plots = dict(re.findall(r'alt="(\w+)" src="data:image/svg\+xml;base64,(.*?)"', page))
    assert all(b"validation split" in base64.b64decode(plots[name]) for name in ("Quality", "Learning"))
    assert "<th>kNN accuracy, validation split</th>" in page


def test_only_the_chosen_settings_test_score_is_shown(capsys):
    make_sweep(ARMS)
    score_on_test(trial0=98.75, trial1=98.75, trial2=65)  # the first two were chosen before the grid grew
    assert "queue.size=2 has no test score yet" in reported(capsys) and "test_knn" not in results()[0]
    score_on_test(trial3=67)
    output = reported(capsys)
    assert "no part in the choice, “queue.size=2” scores 66.00 ± 12.71 over seeds.\n" in output
    assert "On the test split (size not recorded)" in output
    assert [row["test_knn"] for row in results()] == ["", "", "65", "67"]
    assert [row["trained (test)"] for row in cells("trained (test)")] == ["", "66.00 ± 12.71"]
    assert "98.75" not in output + Path("sweep/report.html").read_text()


def test_on_the_test_split_settings_are_compared_and_none_is_chosen(capsys):
    make_sweep(ARMS, "test")
    output = reported(capsys)
    assert "queue.size=2 against it: +10.50 ± 6.49, beyond noise" in output
    assert "Highest" not in output and "No setting is chosen on the test split" in output
    assert [(row["setting"], row["split"]) for row in cells("split")] == [(name, "test") for name in ARMS]


def test_scores_from_different_splits_are_not_compared(capsys):
    make_sweep({"data.held_out=test": ([90], {}), "data.held_out=validation": ([60], {})})
    output = reported(capsys)
    assert "different splits are not compared" in output and "Highest" not in output and not changes_shown()


def test_the_split_that_was_scored_wins_over_the_one_asked_for(capsys):
    make_sweep({"queue.size=1": ([60], {}), "queue.size=2": ([70], {"split": "validation"})}, "test")
    assert "Highest kNN accuracy: queue.size=2" in reported(capsys) and {row["split"] for row in results()} == {
        "validation"
    }


def test_trials_on_changed_data_are_refused_by_name(capsys):
    make_sweep({f"queue.size={k}": ([60], {"data_fingerprint": mark}) for k, mark in ((1, "a"), (2, "a"), (3, "b"))})
    assert "data a: trial0, trial1\n  data b: trial2" in refused(capsys, "report", "sweep")
    assert not Path("sweep/report.html").exists()


def test_other_data_settings_may_give_other_data(capsys):
    make_sweep({f"data.limit={k}": ([60], {"data_fingerprint": str(k)}) for k in (64, 128)})
    assert "Highest kNN accuracy" in reported(capsys)


def test_the_untrained_score_stands_beside_its_own_and_the_test_score_has_its_margin(capsys):
    make_sweep({"queue.size=1": ([60], {"knn_untrained": 41})})
    write_json(Path("sweep/trial0/test.json"), {"scores": {"knn": 50}, "scored_samples": 98})
    output = reported(capsys)
    shown = [("kNN accuracy (%)", "60.00"), ("untrained (validation)", "41.00"), ("trained (test)", "50.00")]
    assert list(cells("split")[0].items())[2:5] == shown
    assert r"{untrained\\(validation)} & \shortstack[r]{trained\\(test)}" in Path("sweep/results.tex").read_text()
    assert re.search(r"test split \(98 samples\).* scores 50.00\. .* about ± 9.8\.", output)  # 1.96 · 50 / √100


@pytest.mark.parametrize(
    ("recordings", "size", "verdict"),
    [(10, "10 recordings", "within noise"), (None, "an unknown number of recordings", "beyond seed noise, but")],
)
def test_margins_count_recordings_and_never_their_windows(capsys, recordings, size, verdict):
    series, counts = "data.name=series data.root=eeg model.backbone=convnet1d", {"scored_recordings": recordings}
    make_sweep({f"{series} queue.size=1": ([50, 50.1, 49.9], counts), f"{series} queue.size=2": ([40] * 3, counts)})
    output = reported(capsys)
    assert f"(10,000 windows from {size})" in output and re.search(f"against it: -10.00 ± .*, {verdict}", output)
    assert ("uncertain by about ± 28," in output) == bool(recordings)  # 1.96 · 50 / √12
    assert ("margins count recordings" in output) == bool(recordings) != ("counts seeds alone" in output)
