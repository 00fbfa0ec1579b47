"""`train.minutes`, under a clock that the steps and evaluations themselves advance."""

import csv
import json
import time
from pathlib import Path

import pytest
import yaml

from moco.commands.main import main
from moco.config import recipes
from moco.errors import MocoError, Stopped
from moco.evaluation.evaluator import Evaluator
from moco.runs.folder import RunFolder
from moco.training.step import Learner
from tests.distributed.launch import torchrun
from tests.helpers import config, finish, refused, run, words
from tests.methods.test_resume import assert_same_run

TIMED = "train.steps=null train.minutes=1 data.size=8 train.log_every=10 staleness.every=50"


class Clock:
    """A step takes 0.3 s at full size, a measurement of drift 0.5 s more, and an evaluation 3 s."""

    def __init__(self, monkeypatch):
        self.now, self.evaluations, self.step_seconds, self.evaluation_seconds = 0.0, 0, 0.3, 3.0
        step, scoring = Learner.step, Evaluator._scoring

        def timed_step(learner, plan):
            self.now += self.step_seconds * ((plan.side or 8) / 8) ** 2 + 0.5 * learner.method.measures(plan.step)
            return step(learner, plan)

        def timed_scoring(*arguments):
            self.now, self.evaluations = self.now + self.evaluation_seconds, self.evaluations + 1
            return scoring(*arguments)

        monkeypatch.setattr(Learner, "step", timed_step)
        monkeypatch.setattr(Evaluator, "_scoring", timed_scoring)
        for name in ("monotonic", "perf_counter"):
            monkeypatch.setattr(time, name, lambda: self.now)


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.mark.parametrize(
    "case",
    ["", "eval.metrics=knn eval.during=2", "augment.grow_from=0.5", "staleness.every=3", "method.name=simclr"],
)
def test_the_whole_run_ends_with_its_budget(case, clock):
    run(TIMED, case)
    assert clock.now == pytest.approx(60, rel=0.04)


def test_steps_before_a_late_start_count_at_their_own_pace(clock, monkeypatch):
    step = Learner.step

    def slower_once_started(learner, plan):
        clock.now += 0.3 * (plan.step >= learner.method.store.from_step)
        return step(learner, plan)

    monkeypatch.setattr(Learner, "step", slower_once_started)
    assert run(TIMED, "queue.from_step=60")["steps"] > 90 and clock.now == pytest.approx(60, rel=0.04)


def test_the_evaluation_that_was_timed_is_the_runs_first(clock):
    timed = run(TIMED, "eval.metrics=knn eval.during=1 out=timed")
    assert clock.evaluations == 3
    run(TIMED, f"eval.metrics=knn eval.during=1 train.minutes=null train.steps={timed['steps']} out=counted")
    assert_same_run("timed", "counted")


def test_evaluations_give_way_to_training_and_a_budget_that_cannot_hold_is_named(clock, caplog):
    run(TIMED, "eval.metrics=knn eval.during=auto out=few")
    assert clock.evaluations == 3 and "late" not in caplog.text
    clock.evaluation_seconds = 40
    summary = run(TIMED, "eval.metrics=knn eval.during=auto out=slow")
    assert clock.evaluations == 5 and "One evaluation takes 40 s" in caplog.text
    assert summary["train_seconds"] == pytest.approx(30, rel=0.1)


def test_a_resumed_run_keeps_its_steps_on_a_slower_machine(clock, monkeypatch):
    steps = run(TIMED, "out=whole")["steps"]
    saved = yaml.safe_load(Path("whole/config.yaml").read_text())
    assert saved["train"]["steps"] == steps and saved["chosen"] == ["train.steps"]
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "append", stopping(RunFolder.append))
        with pytest.raises(Stopped):
            run(TIMED, "out=cut train.checkpoint_every=20")
    clock.step_seconds = 5
    assert run(TIMED, "out=cut")["steps"] == steps
    assert_same_run("whole", "cut")
    assert main(["train", "whole/config.yaml", "out=again"]) == 0 and RunFolder("again").summary()["steps"] == steps
    with pytest.raises(MocoError, match=r"train.minutes \(1.0 there, 2.0 here\)"):
        run(TIMED, "out=cut train.minutes=2")


def stopping(append):
    def appending(folder, row):
        if row["step"] >= 50:
            raise Stopped("cut", 15)
        append(folder, row)

    return appending


def test_the_last_length_that_is_given_counts():
    Path("timed.yaml").write_text("train: {minutes: 2, steps: 70}")
    for given, length in [
        ({}, (2, 70)),
        ({"train.minutes": "3"}, (3, None)),
        ({"train.epochs": "3"}, (None, None)),
        ({"train.steps": "9"}, (None, 9)),
    ]:
        train = recipes.load("timed.yaml", given).train
        assert (train.minutes, train.steps) == length
    with pytest.raises(MocoError, match=r"Unset train.steps and train.minutes"):
        config(TIMED, "continual.tasks=2")


def test_an_extension_gets_its_minutes_on_top(clock):
    run(TIMED, "train.minutes=null train.steps=500 out=first")
    began = clock.now
    assert main(["train", "train.extend=first", "train.minutes=0.5", "out=more"]) == 0
    assert RunFolder("more").summary()["steps"] > 550 and clock.now - began == pytest.approx(30, rel=0.2)


def test_two_ranks_agree_on_the_steps():
    finish(torchrun(2, "-m", "moco", "train", *words(TIMED, "train.minutes=0.02 eval.metrics=knn out=run")))
    folder = RunFolder("run")
    assert folder.summary()["steps"] == folder.config().train.steps and folder.summary()["processes"] == 2


def test_seeds_with_one_budget_are_one_setting_in_a_report(clock):
    for seed in (0, 1):
        run(TIMED, f"train.minutes=0.3 eval.metrics=knn eval.during=0 seed={seed} out=run{seed}")
        clock.step_seconds = 0.2
    assert main(["report", "run0", "run1", "out=both", "--no-neighbours"]) == 0
    rows = list(csv.DictReader(Path("both/results.csv").read_text().splitlines()))
    assert len({row["steps"] for row in rows}) == 2 and len({row["setting"] for row in rows}) == 1


def test_an_ablation_times_the_recipe_once_for_all_arms(clock, monkeypatch):
    from moco.studies.sweep import command

    launched = []

    def launch(trials, *_):
        launched.append({trial.config.train.steps for trial in trials})
        raise MocoError("launched")

    monkeypatch.setattr(command, "run_trials", launch)
    for clock.step_seconds in (0.3, 3):
        assert main(["ablate", "digits", *words(TIMED, "eval.metrics=knn"), "seed=0", "out=ablation"]) == 1
    (chosen,) = json.loads(Path("ablation/sweep.json").read_text())["chosen"].values()
    assert launched == [{chosen["train.steps"]}] * 2


def test_a_preview_needs_its_timing_for_a_budget(capsys):
    assert "--no-timing" in refused(capsys, "preview", "digits", "p.png", "--no-timing", "train.minutes=1")
