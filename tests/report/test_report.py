import json
import os
import re
import shutil
import subprocess
from html import unescape
from pathlib import Path

import pytest

from moco.commands.main import main
from moco.config.parse import as_saved
from moco.runs.folder import MANIFEST, RunFolder
from moco.system.formats import read_json, write_json
from tests.helpers import config, refused, run


def make_sweep(arms, split="validation"):
    """From {variant: (kNN of each seed, other summary entries)}."""
    trials = {}
    for variant, (scores, extra) in arms.items():
        for seed, knn in enumerate(scores):
            folder = RunFolder(f"sweep/trial{len(trials)}")
            folder.path.mkdir(parents=True)
            folder.write_config(as_saved(config(f"seed={seed} eval.metrics=knn data.held_out={split}", variant)))
            folder.append({"step": 0, "knn": 50})
            folder.append({"step": 6, "knn": knn, "loss": knn, "chance": 99, "age": 2, "drift_at_age/2": 0.1})
            work = {"steps": 6, "batch_size": 32, "encodings_per_sample": 2, "scored_samples": 10_000}
            write_json(folder.summary_file, {"knn": knn} | work | extra)
            trials[folder.path.name] = {"variant": variant, "seed": seed}
    write_json(Path("sweep", MANIFEST), {"trials": trials})


def reported(capsys, folder="sweep"):
    assert main(["report", folder]) == 0
    return capsys.readouterr().out


def test_ranking_is_by_quality_and_says_what_is_noise(capsys):
    arms = {
        "queue.size=1": [60, 61.1, 62],
        "queue.size=2": [80, 81, 82],
        "queue.size=3": [81, 79, 82],
        "queue.size=4": [70, 70.1],
        "queue.size=5": [1],
    }
    make_sweep({name: (scores, {}) for name, scores in arms.items()})
    output = reported(capsys)
    assert "Highest kNN accuracy: queue.size=2" in output and "equal work" not in output
    verdicts = dict(re.findall(r"size=(\d) against it: .*?, (\w+)", output))
    assert verdicts == {"3": "within", "4": "outside", "1": "beyond", "5": "one"}
    assert "It is better than 1 of the 4 other settings" in output


def test_unequal_work_and_labels_are_pointed_out(capsys):
    costly = {"steps": 9, "batch_size": 64, "encodings_per_sample": 3}
    make_sweep({"queue.size=1": ([60], {}), "queue.size=2": ([61], costly), "method.name=supcon": ([90], {})})
    output = reported(capsys)
    assert "differ in batch size, steps and encoding cost" in output and "method.name=supcon (uses labels)" in output
    assert "Highest kNN accuracy: queue.size=2" in output and "ranked apart" in output


def cells(title):
    """The rows of the page's table that has this column, each as {title: text}."""
    table = next(t for t in Path("sweep/report.html").read_text().split("<table>") if f"<th>{title}</th>" in t)
    header, *rows = (re.findall(r"<t[hd]>(.*?)</t[hd]>", row) for row in re.findall(r"<tr>(.*?)</tr>", table, re.S))
    return [dict(zip(header, row)) for row in rows]


def add_rows(trial, **columns):
    for index, values in enumerate(zip(*columns.values()), 1):
        RunFolder(f"sweep/trial{trial}").append({"step": 10 * index, **dict(zip(columns, values))})


def test_the_tables_spread_is_the_plots(capsys):
    make_sweep({"queue.size=1": ([61], {"stored_spread": 0.2}), "queue.size=2": ([60], {"stored_spread": 0.7})})
    add_rows(0, spread=[0.8, 1.0])
    add_rows(1, spread=[0.4, 0.2])
    reported(capsys)
    assert [row["mean spread"] for row in cells("mean spread")] == ["0.9", "0.3"]
    assert [row["stored spread"] for row in cells("stored spread")] == ["0.2", "0.7"]


def test_the_worst_of_any_seed_comes_from_the_rows_and_a_stored_mean_stands(capsys):
    make_sweep({"queue.size=1": ([60, 61], {"drift": 0.25})})
    add_rows(0, gradient_cosine=[0.2, 1.0], drift=[0.1, 0.1], hard_negative_recall=[0.9, 0.7])
    add_rows(1, gradient_cosine=[1.0, 1.0], drift=[0.1, 0.6], hard_negative_recall=[0.3, 0.9])
    output, expected = reported(capsys), ["0.25 (0.6)", "0.8000 (0.2000)", "0.70 (0.30)"]
    assert [*cells("gradient cosine (worst)")[0].values()][1:4] == expected and all(c in output for c in expected)
    assert "gradient_cosine_worst" in Path("sweep/results.csv").read_text()


def test_a_collapse_is_read_from_the_rows_of_finished_and_unfinished_trials(capsys):
    make_sweep({"queue.size=1": ([60, 61], {}), "queue.size=2": ([50], {})})
    add_rows(0, spread=[0.5, 0.5, 0.5, 0.5])
    add_rows(1, spread=[0.5, 0.001, 0.001, 0.001])
    add_rows(2, spread=[0.001, 0.001, 0.001, 0.3])
    RunFolder("sweep/trial2").summary_file.unlink()
    for text in (reported(capsys), Path("sweep/report.html").read_text()):
        assert "queue.size=1 (1 collapsed)" in text and "queue.size=1 seed=0:" not in text
        assert "queue.size=1 seed=1: features collapsed at step 20." in text
        assert "queue.size=2 seed=0: features collapsed at step 10." in text


def test_logged_warnings_are_shown_once_as_text_and_a_flood_is_counted(capsys):
    make_sweep({"queue.size=1": ([60, 61], {})})
    flood = "".join(f"Warning: Skipped: {index}.png\n" for index in range(100))
    RunFolder("sweep/trial0").log_file.write_text(f"{flood}Warning: <b>100 files\n" * 2)
    RunFolder("sweep/trial1").log_file.write_bytes(b"Training in \xe9\nWarning: <b>100 files\n")
    output = reported(capsys)
    assert output.count("Warning: ") == 6 and "Every trial: <b>100 files" in output
    assert "seed=0: train.log has 96 more warnings" in output
    assert "Every trial: &lt;b&gt;100 files" in Path("sweep/report.html").read_text()


def test_a_named_metric_ranks_against_the_first_one(capsys):
    make_sweep({"queue.size=1": ([60], {"linear": 80}), "queue.size=2": ([70], {"linear": 75})})
    RunFolder("sweep/trial0").metrics_file.write_text('{"step": 0, "knn": 50, "linear": 50}\n')
    assert "Highest kNN accuracy: queue.size=2" in reported(capsys)
    write_json(Path("sweep", MANIFEST), read_json(Path("sweep", MANIFEST)) | {"metric": "linear"})
    assert "Highest Linear probe accuracy: queue.size=1" in reported(capsys)


def changes_shown():
    section = Path("sweep/report.html").read_text().partition("One change at a time")[2]
    rows = re.findall(r"<tr>(<td>.*?)</tr>", section, re.S)
    return [[unescape(cell) for cell in re.findall(r"<td>(.*?)</td>", row)] for row in rows]


def test_a_change_is_paired_by_seed_and_shown_with_what_moved_with_it(capsys):
    make_sweep(
        {
            "queue.size=256": ([60, 70, 80], {"negatives": 256, "age": 1}),
            "queue.size=4096": ([66, 76.5, 87], {"negatives": 4096, "age": 8.5}),
            "negatives.mask_same_label=true": ([59, 68, 77], {"negatives": 250, "age": 1}),
        }
    )
    reported(capsys)
    larger, filtered, _ = changes_shown()
    assert larger[0] == "queue.size=256 → queue.size=4096"
    assert larger[1:] == ["+6.50 ± 1.74", "beyond noise", "negatives 256 → 4,096, age 1 → 8.5"]
    assert filtered[1:] == ["-2.00 ± 2.80", "within noise", "use of labels"]


def test_only_settings_that_differ_in_one_key_are_paired_and_an_idle_key_is_named(capsys):
    make_sweep({f"queue.size={k} method.margin={m}": ([60 + k, 62], {}) for k in (1, 2) for m in (0.1, 0.5)})
    values = [{"queue.size": k, "method.margin": m, "seed": s} for k in (1, 2) for m in (0.1, 0.5) for s in (0, 1)]
    write_json(Path("sweep", MANIFEST), {"trials": {f"trial{index}": each for index, each in enumerate(values)}})
    output = reported(capsys)
    assert "method.margin had no effect" in output and "queue.size had no effect" not in output
    assert [(change, context, verdict) for change, _, verdict, context in changes_shown()] == [
        ("queue.size=1 → 2", "method.margin=0.1", "within noise"),
        ("queue.size=1 → 2", "method.margin=0.5", "within noise"),
        ("method.margin=0.1 → 0.5", "queue.size=1", "identical runs"),
        ("method.margin=0.1 → 0.5", "queue.size=2", "identical runs"),
    ]


def test_equal_scores_from_different_training_are_not_called_identical(capsys):
    make_sweep({"queue.size=1": ([60], {}), "queue.size=2": ([60], {})})
    RunFolder("sweep/trial1").append({"step": 7, "loss": 1})
    assert "no effect" not in reported(capsys) and changes_shown()[0][2].startswith("one seed")


def test_many_values_are_compared_with_their_neighbours_and_unfinished_ones_left_out(capsys):
    make_sweep({f"queue.size={size}": ([60 + size], {}) for size in range(1, 11)})
    RunFolder("sweep/trial9").summary_file.unlink()
    reported(capsys)
    assert [row[1] for row in changes_shown()] == ["+1.00"] * 8


def test_users_text_stays_text(capsys):
    make_sweep({"queue.size=1": ([60], {}), "queue.size=2": ([61], {})})
    nasty = "=1+1<script>alert(1)</script>[/bold]$\\x$"
    write_json(Path("sweep", MANIFEST), {"trials": {"trial0": {"wandb.group": nasty}, "trial1": {"wandb.group": "b"}}})
    assert nasty in reported(capsys)
    assert (
        "<script" not in Path("sweep/report.html").read_text() and f"'{nasty}" in Path("sweep/results.csv").read_text()
    )


def test_a_folder_that_is_no_run_is_refused(capsys):
    assert "neither a run nor a sweep" in refused(capsys, "report", ".")


PROBE = """<iframe src="run/report.html" width=360></iframe><iframe src="run/report.html" width=1400></iframe><script>
onload = () => document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
  const page = frame.contentDocument, images = [...page.images];
  const table = page.querySelector(".scroll"), name = table.querySelector("td");
  table.scrollLeft = 200;
  return {name: name.getBoundingClientRect().left - table.getBoundingClientRect().left, scrolled: table.scrollLeft,
          overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
          drawn: images.filter(image => image.naturalWidth > 0).length, images: images.length,
          columns: new Set([...page.querySelectorAll("figure img")].map(image => image.x)).size};
}));</script>"""


def test_a_runs_page_fits_a_phone_and_a_desktop_in_a_real_browser(capsys, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs Chromium on PATH")
    run("out=run eval.metrics=knn eval.during=1")
    reported(capsys, "run")
    assert not re.search(r'src="(?!data:)|href="\w+:', Path("run/report.html").read_text())
    Path("probe.html").write_text(PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update "
    flags += "disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    page = subprocess.run(
        [*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, timeout=200
    ).stdout
    narrow, wide = json.loads(unescape(re.search(r"<body>(.*)</body>", page, re.S)[1]))
    assert narrow["overflow"] == wide["overflow"] == 0 and narrow["drawn"] == narrow["images"] >= 7
    assert narrow["scrolled"] > 0 and narrow["name"] == 0  # a row keeps its name in sight
    assert re.search(r"<td>“\d” and “\d”</td>", Path("run/report.html").read_text())  # the most confused
    assert (narrow["columns"], wide["columns"]) == (1, 3)
