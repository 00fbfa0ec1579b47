"""`moco ablate`: what its controls are, what it concludes from given scores, and a tiny one from end to end."""

import csv
import math
import re
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from scipy import stats

from moco.commands.main import main
from moco.runs.folder import RunFolder
from moco.runs.train import train
from moco.studies.ablation.conclusion import UNTRAINED, Conclusion, equal_time
from moco.studies.ablation.controls import RIVALS, Name, controls
from moco.studies.sweep import launch
from moco.studies.sweep.survey import Found
from moco.studies.verdicts import Scores
from tests.helpers import config, refused, take_steps, trainer, words
from tests.methods.cases import CASES

TINY = "data.size=8 train.batch_size=16 queue.size=128 data.limit=256 staleness.every=0 refresh.budget=null"
WITHOUT_STORE = Name.PLAIN, Name.MOMENTUM, Name.TWO_VIEWS
BASE = {0: 50.0, 1: 60.0, 2: 70.0}  # seeds differ far more than arms do, so only pairing can tell those apart


def test_the_controls_vary_count_and_age_as_they_say():
    layers = TINY, "train.steps=12 queue.mask_same_id=false"
    rows = {
        name: take_steps(trainer(*layers, control.variant), 12)[-1]
        for name, control in controls(config(*layers)).items()
    }
    counts = {name: row["negatives"] for name, row in rows.items()}
    assert counts == dict(zip(rows, (128, 15, 15, 128, 32, 32), strict=True))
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
    assert not found[Name.PLAIN].config.stores_features and found[Name.PLAIN].config.method.momentum < 1e-8
    assert all(control.config.stores_features for name, control in found.items() if not name.startswith("no store"))
    assert all(config(CASES[name], control.variant).queue == control.config.queue for control in found.values())


def test_supcons_arms_that_differ_in_momentum_differ_in_nothing_else():
    layers = TINY, "method.name=supcon method.symmetric=false"
    found = controls(config(*layers))
    first = {name: take_steps(trainer(*layers, found[name].variant), 1)[0] for name in WITHOUT_STORE}
    plain, momentum, two_views = first.values()
    assert (plain["negatives"], plain["loss"]) == (momentum["negatives"], momentum["loss"])  # before any update
    assert two_views["negatives"] == pytest.approx(2 * plain["negatives"], rel=0.01)


def test_a_labelled_recipe_meets_its_rivals_on_as_many_samples():
    layers = TINY, "method.name=xbm method.loss=supcon train.steps=16"
    found = controls(config(*layers), Found("validation", "", samples=256, classes=10))
    assert Name.MOMENTUM not in found and Name.EXACT_PLAIN in found
    balanced, large, vectors = (found[name].config for name in RIVALS)
    assert (balanced.train.per_class, vectors.method.name) == (4, "proxy")
    assert (large.train.batch_size, large.train.per_class, large.train.micro_batch) == (128, 16, 16)
    for name in (*RIVALS, Name.POSITIVES, Name.NEGATIVES):
        train = found[name].config.train
        assert train.steps * train.batch_size == 256
        assert math.isfinite(take_steps(trainer(*layers, found[name].variant), 2)[-1]["loss"])
    assert not {*RIVALS, Name.POSITIVES} & controls(config(TINY)).keys()


def test_the_paragraph_tells_stored_positives_from_stored_negatives_and_names_the_rivals():
    arms = {Name.NEGATIVES: (2, 0, 1.6), Name.POSITIVES: (4, 2, 3.6), Name.CLASS_VECTORS: (9, 1, 4)}
    text = paragraph(GAINS | arms, recipe="method.name=supcon")
    assert "the stored positives: +3.00" in text
    assert "the stored negatives: +1.00" in text and 'against "no store, class vectors"' in text


def paragraph(gains, time_shares=None, seeds=3, recipe=""):
    scores = {name: Scores({n: BASE[n] + gain[n] for n in range(seeds)}, 10**6) for name, gain in gains.items()}
    return "\n".join(Conclusion(scores, config(recipe), None, "knn").sentences("validation", time_shares or {}))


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
    text = paragraph(GAINS, {equal_time(Name.PLAIN): 1.02})
    interval = stats.ttest_rel(GAINS[Name.FEWER], GAINS[Name.EXACT]).confidence_interval()
    margin = math.hypot((interval.high - interval.low) / 2, 196 * math.sqrt((0.632 * 0.368 + 0.662 * 0.338) / 10**6))
    assert f"From staleness: -3.00 ± {margin:.2f}, beyond noise" in text
    assert "From the loss alone: +5.00" in text and "From the count of negatives: +2.00" in text
    assert re.search(r"From momentum: \+0.20 ± .*within noise", text) and "split by +4.20" in text
    assert "show an effect of the loss alone, the count of negatives and staleness." in text
    assert re.search(r'against "no store, no momentum": -0.80 ± .*within noise', text)
    assert 'against "no store, no momentum, equal time" (102% of its time): -2.00' in text


def test_a_control_that_clearly_differs_from_the_recipe_is_named_though_no_part_is_clear():
    noisy = {UNTRAINED: (0, 0, 0), Name.PLAIN: (9, 0, 5), Name.EXACT: (1, 9, 2), Name.FEWER: (7, 2, 0)}
    text = paragraph(noisy | {Name.RECIPE: (2, 5, 8), Name.MOMENTUM: (4, 7.1, 10)})
    assert re.findall(r"(.*): .*beyond noise", text) == ['The recipe against "no store, momentum"']


def test_with_labels_the_count_is_of_positives_too():
    assert "From the count of negatives and stored positives" in paragraph(GAINS, recipe="method.name=supcon")


def test_one_seed_or_a_missing_control_supports_no_claim():
    assert "beyond" not in paragraph(GAINS, seeds=1)
    text = paragraph({name: gain for name, gain in GAINS.items() if name != Name.EXACT})
    assert text.count("there is no finished control") == 2


def test_the_cost_comes_first_and_bad_requests_start_nothing(capsys):
    assert main(["ablate", "fashion", "--dry-run"]) == 0
    assert re.search(r"Cost: 18 runs.*18 trials in .*scored on validation", capsys.readouterr().out, re.S)
    for wrong, message in {
        "fashion_simclr": "its own control",
        "digits queue.size=8,16": "a list only for seed",
        "digits --metric=spearman": "No trial measures spearman",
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
            monkeypatch.setattr("moco.training.loop.Pace.overall", lambda _: pace)
            train(trial.config)
        return MagicMock(poll=lambda: 1)

    monkeypatch.setattr(launch, "_start", in_this_process)
    layers = TINY, "train.steps=4 data.limit=64 queue.size=32 eval.metrics=prototype eval.during=0 seed=0,1 out=sweep"
    command = ["ablate", "digits", *words(*layers), "--jobs=12"]
    assert "2 of 14 trials failed" in refused(capsys, *command) and len(started) == 14
    assert "count of negatives: there is no finished control" in " ".join(
        Path("sweep/ablation.txt").read_text().split()
    )
    assert [trial.config.train.steps for trial in started[12:]] == [8, 8]

    broken.clear()
    Path("sweep/ablation.txt").rename("ours.txt")
    Path("sweep/ablation.txt").write_text("mine")
    assert "ablation.txt is in the way" in refused(capsys, *command) and len(started) == 14
    Path("ours.txt").replace("sweep/ablation.txt")
    assert main(command) == 0 and [trial.config.refresh.policy for trial in started[14:]] == ["full"] * 2
    text, page = Path("sweep/ablation.txt").read_text(), Path("sweep/report.html").read_text()
    assert all("(100% of its time)" in shown for shown in (text, page, capsys.readouterr().out))
    assert f"<td>{Name.PLAIN}</td>" in page and "against it" not in page
    with Path("sweep/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["split"] for row in rows} == {"validation"} and len(rows) == 14
    own = [RunFolder(Path("sweep", row["folder"])).summary() for row in rows if row["variant"] == "queue.size=32"]
    gain = sum(summary["prototype"] - summary["prototype_untrained"] for summary in own) / 2
    assert f"changes Prototype accuracy on the validation split by {gain:+.2f}" in " ".join(text.split())
