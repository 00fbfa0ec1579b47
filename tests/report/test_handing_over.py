"""What a colleague who has not read the docs gets: the page, its plots and the table for a paper."""

import re
import shutil
import subprocess
from html import unescape
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest

from moco.commands.main import main
from moco.config import registry
from moco.runs.best_checkpoint import Evaluations
from moco.runs.folder import MANIFEST, RunFolder
from moco.studies.naming import short_names
from moco.studies.report.plots import plots
from moco.studies.report.study import Study
from moco.system.formats import read_json, write_json
from tests.helpers import config, run
from tests.report.test_comparison import compared, make_run, table
from tests.report.test_report import cells, make_sweep, reported


def by_size(scores, **summary):
    """A sweep of queue.size, from {size: the kNN of each seed}."""
    make_sweep({f"queue.size={size}": (knn, summary) for size, knn in scores.items()})
    values = [{"queue.size": size, "seed": seed} for size, knn in scores.items() for seed in range(len(knn))]
    write_json(Path("sweep", MANIFEST), {"trials": {f"trial{index}": each for index, each in enumerate(values)}})


def axes(title):
    return next(plot.chart.axes for plot in plots(Study.read(Path("sweep"))) if plot.title == title)


def test_the_page_opens_with_what_was_done_and_links_to_all_that_it_shows(capsys):
    by_size({1024: [70, 70.5], 64: [60, 60.4], 256: [97, 97.2]}, train_samples=1200, train_seconds=3, drift=0.1)
    reported(capsys)
    page = unescape(Path("sweep/report.html").read_text())
    opening = page[page.index("<body>") : page.index("<table>")]
    for fact in (
        "convnet16 was trained from scratch",
        "images from “digits”, with 1,200 training",
        "split (10,000 samples)",
    ):
        assert fact in opening
    assert (
        "queue.size=256, 97.10\xa0±\xa01.27 on the validation split. It is better than every other setting" in opening
    )
    assert [row["setting"] for row in cells("runs")] == [f"queue.size={size}" for size in (64, 256, 1024)]
    for title in ("kNN accuracy (%)", "encodings", "seconds", "drift (worst)"):
        assert re.search(rf"<b>{re.escape(title)}:</b>.*(Higher|Lower) is", page)
    links = [Path("sweep", unquote(link)) for link in re.findall(r'href="(.*?)"', page)]
    assert all(link.exists() for link in links) and {f"trial{n}" for n in range(6)} <= {link.name for link in links}
    assert sum(link.suffix == ".pdf" for link in links) == page.count("<figure>") > 3


def test_axes_end_at_what_is_possible_and_amounts_start_at_zero():
    by_size({64: [96, 99], 256: [97, 98]}, train_seconds=50)
    assert axes("Quality").get_ylim()[1] == 100 and axes("Time").get_ylim()[0] == 0
    assert [text.get_text() for text in axes("Loss").figure.legends[0].texts] == ["K=64", "K=256"]
    shutil.rmtree("sweep")
    make_sweep({f"refresh.policy={name}": ([96, 99], {"train_seconds": 50}) for name in ("none", "full")})
    assert axes("Quality").get_xlim()[1] == 100 and axes("Time").get_xlim()[0] == 0


def test_long_names_are_numbered_in_legends_and_tables_alike(capsys):
    settings = "method.temperature=0.{0} queue.size={0}00 train.lr=0.0{0} train.weight_decay=0.00{0}"
    make_sweep({settings.format(n): ([60 + n], {}) for n in range(1, 10)})
    reported(capsys)
    figure = axes("Loss").figure
    assert [text.get_text()[:2] for text in figure.legends[0].texts] == [f"#{n}" for n in range(2, 10)]  # the best 8
    assert figure.get_figheight() < 2.2 + 1.6 and cells("runs")[8]["setting"] == "#9 " + settings.format(9)
    assert figure.legends[0].texts[0].get_text().split() == ["#2", "temp=0.2", "K=200", "lr=0.02", "weight_decay=0.002"]
    assert "t interval" not in Path("sweep/report.html").read_text()  # one seed has none


def turned(step, age):
    """The drift of an encoder that turns in each step by an angle that falls to 0 at step 200."""
    return float(1 - np.cos(0.02 * (1 - np.arange(step - age, step) / 200).sum()))


def add_drift(trial, steps):
    """As in training, the young ages alone exist early, when the encoder is fastest."""
    folder = RunFolder(f"sweep/trial{trial}")
    folder.metrics_file.write_text("")
    for step in steps:
        drifts = {f"drift_at_age/{age}": turned(step, age) for age in (0, 1, 4, 16, 64) if age <= step}
        folder.append({"step": step, **drifts})


@pytest.mark.parametrize(("sizes", "steps"), [([64], {50, 100, 150, 200}), ([64, 256], {100})])
def test_ages_are_compared_at_the_same_step(capsys, sizes, steps):
    by_size({size: [60, 61] for size in sizes})
    for trial in range(2 * len(sizes)):
        add_drift(trial, [2, 4, 8, 16, 32, 50, 100, 150, 200])
    reported(capsys)
    points = table("sweep/figures/drift_by_age.csv")
    assert {int(point["step"]) for point in points} == steps and "0" in {point["age"] for point in points}
    assert all(float(p["mean"]) == pytest.approx(turned(int(p["step"]), int(p["age"]))) for p in points)
    drawn = axes("Drift by age")
    assert all((np.diff(line.get_ydata()) > 0).all() for line in drawn.lines)
    assert "step 100" in drawn.get_xlabel() + " ".join(line.get_label() for line in drawn.lines)


def test_a_failed_seed_is_named_and_drawn_in_no_curve(capsys):
    by_size({64: [60, 61], 256: [70, 71]})
    failed = RunFolder("sweep/trial3")
    failed.summary_file.unlink()
    failed.append({"step": 7, "loss": 1e30})
    failed.failure_file.write_text("The loss diverged.")
    output = reported(capsys)
    assert "queue.size=256 seed=1: failed. The loss diverged." in output and "queue.size=256 (1 failed)" in output
    assert axes("Loss").get_ylim()[1] < 200 and 'href="trial3/train.log"' in Path("sweep/report.html").read_text()


def test_the_tex_table_has_users_text_as_text(capsys):
    nasty = r"[a] 50% & \input{x} $_^#~ <b>--"
    make_sweep({"queue.size=1": ([60, 61], {}), "queue.size=2": ([70, 72], {})})
    names = [nasty, nasty, "*b", "*b"]
    write_json(Path("sweep", MANIFEST), {"trials": {f"trial{n}": {"variant": name} for n, name in enumerate(names)}})
    reported(capsys)
    tex = Path("sweep/results.tex").read_text()
    assert r"{[}a] 50\% \& \textbackslash{}input\{x\} \$\_\textasciicircum{}\#" in tex
    assert r"{*}b & \textbf{71.00 $\pm$ 12.71} & 2/2" in tex and "validation split (10,000 samples)" in tex
    if shutil.which("pdflatex"):
        paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{sweep/results.tex}\end{document}"
        Path("paper.tex").write_text(paper)
        made = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, text=True, input="")
        assert made.returncode == 0 and "Overfull" not in made.stdout, made.stdout


@pytest.mark.parametrize("metric", ["retrieval", "knn"])
def test_one_score_ranks_the_sweep_and_chooses_the_best_checkpoint(capsys, metric):
    """Where held-out classes are unseen, kNN is asked for and retrieval is measured."""
    scores = [{"map_at_r": 40, "recall_at_10": 90, "nmi": 1}, {"map_at_r": 50, "recall_at_10": 80, "nmi": 0}]
    make_sweep({f"eval.metrics={metric} queue.size={n}": ([None], scores[n - 1]) for n in (1, 2)})
    for number in (0, 1):
        folder = RunFolder(f"sweep/trial{number}")
        folder.metrics_file.write_text("")
        write_json(folder.summary_file, {name: value for name, value in folder.summary().items() if name != "knn"})
    assert f"Highest MAP@R: eval.metrics={metric} queue.size=2" in reported(capsys)
    rows = [{"step": step, **row} for step, row in enumerate(scores)]
    best = Evaluations.of(config(f"eval.metrics={metric} train.keep=best"), rows).best_checkpoint()
    assert best == {"best_step": 1, "best_map_at_r": 50}


def test_a_plugins_score_may_be_better_when_lower(capsys, monkeypatch):
    monkeypatch.setattr(registry, "_PARTS", dict(registry._PARTS))
    registry.register("metric", "error", lower_is_better=True)(lambda features: 0.0)
    make_sweep({f"eval.metrics=[error,knn] queue.size={n}": ([60 + n], {"error": n}) for n in (1, 2)})
    assert re.search("Lowest error: .* queue.size=1,", reported(capsys))
    rows = [{"step": n, "error": n, "knn": 60 + n} for n in (1, 2)]
    assert Evaluations.of(config("eval.metrics=[error,knn] train.keep=best"), rows).best_checkpoint()["best_step"] == 1


def test_a_run_that_ended_below_its_start_says_so_wherever_it_is_used(capsys, monkeypatch):
    scores = iter([80, 70])
    monkeypatch.setattr("moco.evaluation.evaluator.Evaluator.__call__", lambda *_: {"knn": next(scores)})
    run("eval.metrics=knn eval.during=0 train.steps=1 data.held_out=validation train.keep=best out=run")
    warning = "ended worse than it began: knn was 80.00 at step 0, and is 70.00 now"
    assert main(["export", "run", "last.safetensors"]) == 0 and warning in capsys.readouterr().err
    assert main(["export", "run/best.pt", "best.safetensors"]) == 0 and warning not in capsys.readouterr().err
    assert main(["report", "run/best.pt", "--no-neighbours"]) == 0
    assert warning in capsys.readouterr().out and warning in Path("run/report.html").read_text()


def test_a_new_scheme_of_fingerprints_is_no_change_of_data(capsys):
    make_run("old", 60, "queue.size=1", data="aaaaaaaa")
    make_run("new", 70, "queue.size=2", data="v3-bbbbbbbb")
    output = compared(capsys, "old", "new")
    assert "queue.size=1 against it: -10.00" in output and "records of the data cannot be compared" in output
    make_run("changed", 70, "queue.size=3", data="v3-cccccccc")
    assert "different data (digits (aaaaaa), digits (bbbbbb), digits (cccccc))" in compared(
        capsys, "old", "new", "changed"
    )
    make_sweep({f"queue.size={k}": ([60 + k], {"data_fingerprint": mark}) for k, mark in ((1, "a"), (2, "v3-b"))})
    assert "Highest kNN accuracy: queue.size=2" in reported(capsys)


def test_a_sweep_over_data_sets_ranks_none_against_another(capsys):
    make_sweep({f"data.name=folder data.root={name}": ([60, 61], {"data_fingerprint": name}) for name in "ab"})
    output = reported(capsys)
    assert "read different data (a, b)" in output and "Highest" not in output


def test_older_runs_without_a_count_of_samples_are_not_called_different(capsys):
    by_size({64: [60, 61, 62], 256: [80, 81.5, 82]}, scored_samples=None)
    output = reported(capsys)
    assert "size not recorded" in output and "the noise of the scored samples is unknown" in output
    assert "beyond noise" not in output
    for seed, knn in enumerate([90, 91, 92]):  # with a count, which holds for the older ones too
        make_run(f"new{seed}", knn, f"seed={seed} queue.size=512")
    assert re.search("size=64 against it: .*, beyond noise", compared(capsys, "sweep", "new0", "new1", "new2"))
    make_run("worse", 50, "queue.size=8")
    assert main(["report", "sweep", "worse"]) == 0 and "seeds alone" not in capsys.readouterr().out


def test_the_opening_gives_the_settings_that_the_method_reads(capsys):
    make_run("moved", 60, "queue.size=512 refresh.policy=transport refresh.every=4 method.momentum=0.9 train.lr=0.5")
    output = reported(capsys, "moved")
    assert "a queue of 512 keys" in output and "refreshed every 4 steps by the policy transport." in output
    assert "key encoder momentum 0.9; temperature 0.2; peak learning rate 0.5." in output
    make_run("plain", 60)
    assert "Stored negatives were never refreshed." in reported(capsys, "plain")
    make_run("simclr", 60, "method.name=simclr")
    assert not re.search("momentum|refreshed|queue", reported(capsys, "simclr"))


def test_the_axis_of_quality_spans_the_margin_and_a_setting_keeps_its_look():
    by_size({64: [49.9], 256: [50]}, scored_samples=98)
    assert axes("Quality").get_ylim() == pytest.approx((49.95 - 9.8, 49.95 + 9.8), abs=1e-3)  # 1.96 · 50 / √100
    quality, learning = (
        [(line.get_color(), line.get_marker()) for line in axes(title).lines if line.get_marker() in ("o", "s")]
        for title in ("Quality", "Learning")
    )
    assert quality == learning and len(set(quality)) == 2


def test_failed_trials_are_counted_in_words_and_tables_and_take_no_room_in_plots(capsys):
    by_size({size: [60 + size] for size in range(1, 11)})
    for trial in range(4):
        RunFolder(f"sweep/trial{trial}").summary_file.unlink()
        RunFolder(f"sweep/trial{trial}").failure_file.write_text("The loss diverged.")
    assert "Warning: 4 of 10 trials failed." in reported(capsys)
    tex = Path("sweep/results.tex").read_text()
    assert "4 of 10 trials failed, which leaves 6 settings with a score." in tex and tex.count("(failed) &") == 4
    assert "of the 10 settings" not in Path("sweep/report.html").read_text()
    assert [tick.get_text() for tick in axes("Quality").get_xticklabels()] == ["5", "6", "7", "8", "9", "10"]


def test_the_run_that_lacks_a_score_is_named(capsys):
    by_size({64: [60], 256: [70]}, nmi=30)
    write_json(Path("sweep", MANIFEST), read_json(Path("sweep", MANIFEST)) | {"metric": "nmi"})
    make_run("plain", 65, "queue.size=512")
    assert "nmi was not measured for plain, so knn ranks." in compared(capsys, "sweep", "plain")


def test_legends_say_that_a_policy_is_of_refresh():
    names = ["refresh.policy=none refresh.every=1", "refresh.policy=full refresh.every=4"]
    assert short_names(names) == ["refresh=none refresh.every=1", "refresh=full refresh.every=4"]


def test_a_narrow_terminal_breaks_no_value(capsys, monkeypatch):
    monkeypatch.setattr("rich.console.Console.is_terminal", True)
    monkeypatch.setenv("COLUMNS", "60")
    more = {"knn_untrained": 41.25, "negatives": 4096, "age": 12.5, "spread": 0.75, "train_seconds": 1234.5}
    make_sweep({f"method.temperature={value}": ([60, 61], more) for value in (0.088925, 0.17174)})
    output = re.sub(r"\x1b\[[\d;]*m", "", reported(capsys))
    assert max(map(len, output.splitlines())) <= 60 and "…" not in output
    assert output.count("1,234.5") == 2 and not re.search(r"method.temperature=0(?!.088925|.17174)", output)


def test_drawn_values_are_not_joined_into_lines():
    by_size({size: [60] for size in range(1, 5)})
    values = [{"queue.size": size, "train.lr": 0.1 if size % 2 else 0.2} for size in range(1, 5)]
    write_json(Path("sweep", MANIFEST), {"trials": {f"trial{index}": each for index, each in enumerate(values)}})
    names = [tick.get_text() for tick in axes("Quality").get_yticklabels()]
    assert names == ["K=1 lr=0.1", "K=2 lr=0.2", "K=3 lr=0.1", "K=4 lr=0.2"]
