import csv
import os
import re
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import wandb

from moco.commands.main import main
from moco.config import recipes
from moco.runs.folder import RunFolder
from moco.studies.sweep.grid import ranking_metric, read_grid
from moco.studies.sweep.launch import slot_environments
from moco.studies.sweep.plan import plan
from tests.helpers import ROOT, finish, refused, start, wait_until, words


def results(folder="sweep"):
    with Path(folder, "results.csv").open() as file:
        return list(csv.DictReader(file))


def planned(first, *rest):
    return plan(read_grid(first, rest), 1)


def test_a_killed_sweep_continues_and_a_new_value_runs_alone(capsys):
    arguments = words("train.steps=60 queue.size=16,64 out=sweep")
    process = start(ROOT / "tools/sweep.py", "digits", *arguments)
    wait_until(lambda: any(len(RunFolder(path).rows()) > 3 for path in Path("sweep").glob("queue.size=64*")), process)
    process.kill()
    finish(process, -9)
    first, second = (RunFolder(path) for path in sorted(Path("sweep").glob("queue*")))
    assert main(["report", "sweep"]) == 0 and "Finished so far: 1 of 2" in capsys.readouterr().out
    written = first.checkpoint.stat().st_mtime_ns
    assert main(["sweep", "digits", *words("train.steps=60 queue.size=16,32,64 out=sweep"), "--jobs=2"]) == 0
    assert first.checkpoint.stat().st_mtime_ns == written and "Resuming at step" in second.log_file.read_text()
    assert [(row["queue.size"], row["steps"]) for row in results()] == [("16", "60"), ("32", "60"), ("64", "60")]
    assert list(results()[0])[:2] == ["queue.size", "steps"]

    assert main(["sweep", *words("train.steps=60 queue.size=16,32 out=other"), "--reuse"]) == 0
    assert "0 of 2 trials to run" in capsys.readouterr().out and results("other")[0]["loss"] == results()[0]["loss"]


def test_a_failed_trial_is_recorded_and_the_rest_go_on_as_one_wandb_group(capsys, monkeypatch):
    monkeypatch.setattr(wandb, "init", init := MagicMock())  # here only; trials use the real client, offline
    init.return_value.dir = "wandb/offline-run/files"
    assert "1 of 2 trials failed" in refused(capsys, "sweep", *words("train.lr=1e30,0.1 out=sweep wandb.mode=offline"))
    assert [row["status"] for row in results()] == ["failed", "finished"]
    assert "diverged" in Path("sweep/report.html").read_text()
    assert [RunFolder(path.parent.parent).config().wandb.group for path in Path("sweep").glob("*/wandb/offline-*")] == [
        "sweep"
    ] * 2
    assert init.call_args.kwargs["settings"].run_group == "sweep"
    assert len(init.return_value.log.call_args.args[0]["results"].data) == 2


def test_an_array_task_runs_its_own_trial_on_several_processes():
    assert main(["sweep", *words("seed=0,1 out=sweep"), "--trial=1", "--nproc=2"]) == 0
    assert [(row["status"], row["processes"]) for row in results()] == [("waiting", ""), ("finished", "2")]


def test_a_dry_run_lists_the_trials_and_writes_nothing(capsys):
    assert main(["sweep", "fashion", "queue.size=256,4096", "eval.metrics=[knn,linear],[]", "--dry-run"]) == 0
    output = capsys.readouterr().out
    assert (
        "4 trials" in output
        and "queue.size=256 eval.metrics=['knn', 'linear']" in output
        and not Path("sweeps").exists()
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("queue.size=8,0", "Nothing was started. queue.size=0"),
        ("seed=0,1 --trial=2", "0 to 1"),
        ("seed=0,", "empty value"),
        ("out=a,b", "one value"),
        ("queue_sise", "Did you mean queue_size?"),
    ],
)
def test_every_trial_is_checked_before_the_first_starts(capsys, text, message):
    assert message in refused(capsys, "sweep", *text.split()) and not Path("sweeps").exists()


def test_a_wandb_file_gives_the_trials_of_the_command_line(capsys):
    grid = "method: grid\nparameters:\n  recipe: {value: fashion}\n  queue: {parameters: {size: {values: [8, 16]}}}\n"
    Path("s.yaml").write_text(grid + "  seed: {min: 0, max: 1}\n  train_lr: {value: 1e-2}")
    ours, typed = planned("s.yaml"), planned("fashion", "queue.size=8,16", "seed=0,1", "train.lr=0.01")
    assert [t.folder.path.name for t in ours[1]] == [t.folder.path.name for t in typed[1]] and len(ours[1]) == 4
    Path("s.yaml").write_text(grid.replace("grid", "bayes"))
    assert "wandb sweep s.yaml" in refused(capsys, "sweep", "s.yaml")


def test_a_sweep_files_metric_ranks_also_in_a_later_report(capsys, trials_here):
    Path("s.yaml").write_text("metric: {name: linear}\nparameters: {method.temperature: {values: [0.1, 0.5]}}")
    assert main(["sweep", "s.yaml", *words("eval.metrics=[knn,linear] eval.during=0 out=sweep")]) == 0
    best = f"Highest Linear probe accuracy: .*, {max(float(row['linear']) for row in results()):.2f}"
    assert re.search(best, capsys.readouterr().out)
    loser, winner = sorted(results(), key=lambda row: float(row["linear"]))
    assert loser["linear"] == winner["linear"] or (winner["test_linear"] and not loser["test_linear"])
    assert main(["report", "sweep"]) == 0 and re.search(best, capsys.readouterr().out)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("{name: linear}", "No trial measures linear, so it cannot rank them. Add linear to eval.metrics"),
        ("{name: ari}", "Add clustering to eval.metrics"),
        ("{name: loss, goal: minimize}", "metric loss cannot rank trials. Choose from knn, linear"),
        ("{name: knn, goal: minimize}", "goal cannot be minimize"),
        ("knn", "`metric` needs a name"),
    ],
)
def test_a_metric_that_cannot_rank_is_refused_before_any_trial(capsys, metric, message):
    Path("s.yaml").write_text(f"metric: {metric}\nparameters: {{seed: {{values: [0, 1]}}}}")
    assert message in refused(capsys, "sweep", "s.yaml") and not Path("sweeps").exists()


@pytest.mark.parametrize(("given", "metric"), [("eval.metrics=[linear,knn]", "knn"), ("eval.metrics=linear", None)])
def test_the_command_line_can_replace_a_studys_metric(given, metric):
    configs = [trial.config for trial in planned("queue_size", given)[1]]
    assert ranking_metric(read_grid("queue_size", [given]), None, configs) == metric


def test_a_trials_collapse_and_other_warnings_reach_the_terminal_and_the_page(capsys):
    fragile = "method.momentum=0 queue.size=256 train.lr=2 train.steps=12 out=sweep"
    assert main(["sweep", *words(fragile)]) == 0
    output, (log,) = capsys.readouterr(), Path("sweep").glob("*/train.log")
    step = re.search(r"collapsed at step (\d+)", log.read_text())[1]
    assert f"collapsed at step {step};" in output.err and results()[0]["collapsed_at_step"] == step
    for text in (output.out, Path("sweep/report.html").read_text()):
        assert text.count(f"collapsed at step {step}") == text.count("exceeds the 128 training samples") == 1


def test_the_folder_stays_when_values_are_added_and_any_setting_can_be_swept():
    root, (trial, _) = planned("digits", "queue.size=8,16")
    wider, trials = planned("digits", "queue.size=8,16,32", "seed=0,1")
    assert root == wider and trial.folder.path.name[-8:] == trials[0].folder.path.name[-8:]
    assert len(planned("digits", "train.log_every=1,2", "seed=1,1")[1]) == 2


@pytest.mark.parametrize("name", recipes.names(recipes.STUDIES))
def test_every_shipped_study_is_valid(name):
    _, trials = planned(name, "data.root=.")
    assert {trial.config.seed for trial in trials} == {0, 1, 2}
    measured_on = "validation" if name == "default_recipe" else "test"
    assert {trial.config.data.held_out for trial in trials} == {measured_on}


def test_side_by_side_trials_get_their_own_gpus():
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slot_environments(2, 2, list("4567"))] == ["4,5", "6,7"]


def test_side_by_side_trials_share_only_the_cores_that_the_job_was_given(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {4, 5})
    assert slot_environments(2, 1, []) == [{"OMP_NUM_THREADS": "1"}] * 2
