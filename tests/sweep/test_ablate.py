"""`moco ablate`: what its controls are, what it concludes from given scores, and a tiny one from end to end."""

import csv
import re
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from scipy import stats

from moco.commands.main import main
from moco.runs.folder import RunFolder
from moco.runs.train import train
from moco.studies.ablation.account import UNTRAINED, Account, equal_time
from moco.studies.ablation.controls import Name, controls
from moco.studies.sweep import launch
from tests.helpers import config, refused, take_steps, trainer, words
from tests.methods.cases import CASES

TINY = "data.size=8 train.batch_size=16 queue.size=128 data.limit=256 staleness.every=0 refresh.budget=null"
BASE = {0: 50.0, 1: 60.0, 2: 70.0}  # seeds differ far more than arms do, so only pairing can tell those apart


def test_the_controls_vary_count_and_age_as_they_say():
    layers = TINY, "train.steps=12 queue.mask_same_id=false"
    rows = {
        name: take_steps(trainer(*layers, control.variant), 12)[-1]
        for name, control in controls(config(*layers)).items()
    }
    counts = {name: row["negatives"] for name, row in rows.items()}
    assert counts == dict(zip(Name, (128, 15, 15, 128, 32, 32)))
    age = rows[Name.RECIPE]["age"]
    assert rows[Name.FEWER]["age"] == age > 2 * rows[Name.YOUNGER]["age"] and rows[Name.EXACT]["age"] == 0
    assert "age" not in rows[Name.PLAIN] and "age" not in rows[Name.MOMENTUM]


@pytest.mark.parametrize("name", [name for name in CASES if config(CASES[name]).stores_features])
def test_every_kind_of_store_has_the_controls_of_the_sum(name, caplog):
    found = controls(config(CASES[name]))
    if name == "conpl":  # which is nothing without its bank
        assert "is left out" in caplog.text and Name.PLAIN not in found
        return
    assert {Name.PLAIN, Name.FEWER, Name.EXACT} <= found.keys() and not caplog.text
    assert not found[Name.PLAIN].config.stores_features and found[Name.PLAIN].config.method.momentum == 0
    assert all(control.config.stores_features for name, control in found.items() if not name.startswith("no store"))
    assert all(config(CASES[name], control.variant).queue == control.config.queue for control in found.values())


def paragraph(gains, timed=None, seeds=3):
    scores = {name: {seed: BASE[seed] + gain[seed] for seed in range(seeds)} for name, gain in gains.items()}
    return Account(scores, True, Name.RECIPE, timed or {}).paragraph("knn", "validation")


GAINS = {
    UNTRAINED: (0, 0, 0),
    Name.PLAIN: (5.0, 5.1, 4.9),
    Name.MOMENTUM: (6.0, 4.0, 5.6),
    Name.EXACT: (7.0, 5.0, 6.6),
    Name.FEWER: (4.0, 2.1, 3.5),
    Name.RECIPE: (5.0, 3.0, 4.6),
    equal_time(Name.PLAIN): (7.0, 5.1, 6.5),
}


def test_the_paragraph_follows_from_paired_seeds_and_its_parts_add_up():
    text = paragraph(GAINS, {Name.PLAIN: 1.02})
    interval = stats.ttest_rel(GAINS[Name.FEWER], GAINS[Name.EXACT]).confidence_interval()
    assert f"lost freshness gives -3.00 ± {(interval.high - interval.low) / 2:.2f}" in text
    assert "The loss alone gives +5.00" in text and "the count of negatives gives +2.00" in text
    assert "cannot tell the effect of momentum (+0.20" in text and "changes knn by +4.20" in text
    assert 'At equal steps, the seeds cannot tell the recipe from "no store, no momentum"' in text
    assert 'At equal time, the recipe is below "no store, no momentum" (-2.00' in text and "102%" in text


def test_one_seed_a_tie_or_a_missing_control_supports_no_claim():
    assert not re.search("gives|above|below", paragraph(GAINS, {Name.PLAIN: 1}, seeds=1))
    assert "cannot tell the effect of the loss alone (+1.00 in every seed" in paragraph(GAINS | {Name.PLAIN: (1, 1, 1)})
    text = paragraph({name: gain for name, gain in GAINS.items() if name != Name.EXACT})
    assert "no finished control for the count of negatives or lost freshness" in text


def test_the_cost_comes_first_and_bad_requests_start_nothing(capsys):
    assert main(["ablate", "fashion", "--dry-run"]) == 0
    assert re.search(r"Cost: 18 runs.*18 trials in .*scored on validation", capsys.readouterr().out, re.S)
    for wrong, message in {
        "fashion_simclr": "its own control",
        "digits queue.size=8,16": "a list only for seed",
        "digits --metric=spearman": "gives knn",
        "digits eval.metrics=geometry": "no score",
    }.items():
        assert message in refused(capsys, "ablate", *wrong.split())
    assert not Path("sweeps").exists()


def test_a_tiny_ablation_goes_on_past_a_failure_and_then_resumes(monkeypatch, capsys):
    started, broken = [], ["full"]

    def in_this_process(trial, *_):
        """At a set pace: twice as fast without a store."""
        started.append(trial)
        trial.folder.path.mkdir(exist_ok=True)
        trial.folder.log_file.touch()
        if trial.config.refresh.policy not in broken:
            pace = {"samples_per_second": 100 if trial.config.stores_features else 200, "train_seconds": 1}
            monkeypatch.setattr("moco.training.pace.Pace.overall", lambda _: pace)
            train(trial.config)
        return MagicMock(poll=lambda: 1)

    monkeypatch.setattr(launch, "_start", in_this_process)
    layers = TINY, "train.steps=4 data.limit=64 queue.size=32 eval.metrics=prototype eval.during=0 seed=0,1 out=sweep"
    command = ["ablate", "digits", *words(*layers), "--jobs=12"]
    assert "2 of 14 trials failed" in refused(capsys, *command) and len(started) == 14
    assert "no finished control for the count" in " ".join(Path("sweep/ablation.txt").read_text().split())
    assert [trial.config.train.steps for trial in started[12:]] == [8, 8]

    broken.clear()
    assert main(command) == 0 and [trial.config.refresh.policy for trial in started[14:]] == ["full"] * 2
    text = Path("sweep/ablation.txt").read_text()
    assert capsys.readouterr().out.endswith(text) and "which took 100% of the recipe's" in " ".join(text.split())
    with Path("sweep/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["split"] for row in rows} == {"validation"} and len(rows) == 14
    own = [RunFolder(Path("sweep", row["folder"])).summary() for row in rows if row["variant"] == "queue.size=32"]
    gain = sum(summary["prototype"] - summary["prototype_untrained"] for summary in own) / 2
    assert f"changes prototype by {gain:+.2f}" in " ".join(text.split())
