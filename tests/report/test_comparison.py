"""Any runs and sweeps side by side, and the figures that a report leaves."""

import csv
import re
import shutil
from pathlib import Path

import pytest

from moco.commands.main import main
from moco.config.parse import as_saved
from moco.runs.folder import RunFolder
from moco.system.formats import write_json
from tests.helpers import config, refused
from tests.report.test_report import make_sweep


def make_run(path, knn, settings="", data="aaaaaaaa", steps=6):
    folder = RunFolder(path)
    folder.path.mkdir(parents=True)
    folder.write_config(as_saved(config("eval.metrics=knn data.held_out=validation", settings)))
    for step in {0, steps}:
        folder.append({"step": step, "knn": knn if step == steps else 50})
    size = {"scored_samples": 10_000}
    write_json(folder.summary_file, {"knn": knn, "steps": steps, "batch_size": 32, "data_fingerprint": data} | size)


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def compared(capsys, *words):
    assert main(["report", *words, "out=both"]) == 0
    return capsys.readouterr().out


def test_seeds_are_grouped_across_folders_and_a_baseline_is_a_fixed_level(capsys):
    for seed, knn in enumerate([61, 62, 63]):
        make_run(f"small{seed}", knn, f"seed={seed} queue.size=64")
    make_run("large", 70, "queue.size=128")
    make_run("published", 58, "model.backbone=resnet18", steps=0)
    output = compared(capsys, "published", "small0", "large", "small1", "small2", "./small2")
    assert re.search(r"queue.size=64 +validation +62.00 ± 2.48 +3/3", output) and "equal work" not in output
    assert re.search(r"queue.size +– +64 +128", output) and "resnet18, as published against it: -12.00" in output
    assert [row["folder"] for row in table("both/results.csv")] == ["published", "small0", "small1", "small2", "large"]
    level, _, last, *_ = table("both/figures/learning.csv")
    assert (level["step"], level["mean"]) == ("", "58.0")
    assert [last[name] for name in ("step", "mean", "low", "high", "seed 1")] == ["6", "62.0", "61.0", "63.0", "62.0"]
    assert not list(Path("large").glob("*.html"))


def test_the_gap_to_a_baseline_has_the_interval_of_the_runs(capsys):
    make_run("published", 58, "model.backbone=resnet18", steps=0)
    for seed, knn in enumerate([61, 62, 63]):
        make_run(f"run{seed}", knn, f"seed={seed}")
    output = compared(capsys, "published", "run0", "run1", "run2")
    assert (
        "Highest kNN accuracy: run0, run1 and 1 more" in output and "against it: -4.00 ± 2.83, beyond noise" in output
    )


def test_other_data_is_named_and_never_ranked_or_plotted_together(capsys):
    make_run("before", 60)
    make_run("after", 90, "seed=1", data="bbbbbbbb")
    output = compared(capsys, "before", "after")
    assert "Warning: These runs read different data (digits (aaaaaa), digits (bbbbbb))" in output
    assert "Highest" not in output and "against it" not in output
    series = [{row["series"] for row in table(path)} for path in sorted(Path("both/figures").glob("learning*.csv"))]
    assert series == [{"before"}, {"after"}]


def test_the_same_data_in_two_places_is_one_and_other_ways_to_score_are_named(capsys):
    make_run("here", 60, "data.name=folder data.root=one")
    make_run("there", 62, "data.name=folder data.root=two eval.knn_k=5")
    output = compared(capsys, "here", "there")
    assert (
        "Highest kNN accuracy: eval.knn_k=5" in output
        and "differ in eval.knn_k, which changes how they are scored" in output
    )
    assert "data.root" not in output and "equal work" not in output


def test_a_copy_counts_once_and_a_repeat_with_another_result_stands_apart(capsys):
    make_run("old/run", 60)
    make_run("new/run", 65)
    shutil.copytree("old/run", "copy")
    output = compared(capsys, "old/run", "new/run", "copy")
    assert "Highest kNN accuracy: new/run" in output and "old/run against it: -5.00" in output
    assert len(table("both/results.csv")) == 2


def test_a_sweep_stands_beside_a_run_and_its_figures_are_a_column_wide(capsys):
    make_sweep({"queue.size=1": ([60, 61], {}), "queue.size=2": ([70, 72], {})})
    make_run("key=value", 65, "queue.size=4")
    assert "queue.size=4 against it: -6.00" in compared(capsys, "sweep", "key=value")
    quality = table("both/figures/quality.csv")
    assert [(row["queue.size"], row["mean"]) for row in quality] == [("1", "60.5"), ("2", "71.0"), ("4", "65.0")]
    assert float(quality[1]["high"]) == pytest.approx(71 + 12.706, abs=1e-3)
    drawn = Path("both/report.html").read_text().count("<figure>")
    assert [len(list(Path("both/figures").glob(f"*.{kind}"))) for kind in ("svg", "pdf", "csv")] == [drawn] * 3
    pdf, svg = (Path(f"both/figures/learning.{kind}").read_bytes() for kind in ("pdf", "svg"))
    assert b"/MediaBox [ 0 0 234 " in pdf and b"/Type3" not in pdf and b'width="234pt"' in svg
    assert svg.count(b"fill-opacity: 0.18") == 2  # a band for each setting with several seeds


def test_a_report_replaces_only_its_own_files(capsys):
    for name, knn in (("a", 60), ("b", 61), ("c", 62)):
        make_run(name, knn, f"queue.size={knn}")
    compared(capsys, "a", "b")
    assert "Highest kNN accuracy: queue.size=62" in compared(capsys, "a", "b", "c")
    assert "no earlier report of these runs" in refused(capsys, "report", "a", "c", "out=both")
    assert "with a report of its own" in refused(capsys, "report", "a", "b", "out=c")
    Path("a/figures").mkdir()
    Path("a/figures/learning.pdf").write_text("mine")
    assert main(["report", "a"]) == 0 and '"Learning" was not saved' in capsys.readouterr().err
    assert Path("a/figures/learning.pdf").read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "message"),
    [("a nowhere", "nowhere does not exist"), ("a seed=1", "neither a folder nor out=DIR"), ("out=x", "at least one")],
)
def test_wrong_words_get_one_line_and_leave_nothing(capsys, words, message):
    make_run("a", 60)
    assert message in refused(capsys, "report", *words.split()) and not Path("reports").exists()
