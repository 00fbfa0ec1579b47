"""Eviction rules against a search by hand and against lists."""

from collections import Counter

import numpy as np
import pytest
import torch

import moco
from moco.config import plugins
from moco.errors import MocoError
from moco.memory.eviction import oldest
from moco.models.encoder import Encoder
from moco.runs.folder import RunFolder
from tests.helpers import ROOT, assert_identical, config, take_steps, trainer, untimed
from tests.methods.test_resume import assert_resumes_exactly
from tests.test_docs import examples


@pytest.mark.parametrize(
    "case",
    ["", "method.symmetric=true queue.init=random refresh.policy=oldest", "method.name=clip queue.sides=both"],
)
def test_the_ring_is_the_rule_of_the_oldest(case):
    moco.register("eviction", "by_age")(lambda *given: oldest(*given))
    ring, rule = trainer(case), trainer(case, "queue.evict=by_age")
    assert untimed(take_steps(ring, 6)) == untimed(take_steps(rule, 6))
    assert_identical(*(untimed(built.learner.state_dict()) for built in (ring, rule)))


@pytest.mark.parametrize("size", [20, 80])
def test_the_queue_keeps_the_lowest_scores_with_their_own_features(size):
    moco.register("eviction", "high_ids")(lambda entries, features, present: entries.ids.numpy() // 4)
    built, kept = trainer(f"queue.evict=high_ids queue.size={size} method.momentum=1"), []
    for plan in built.learner.plans(range(6)):
        row = built.learner.read(built.learner.step(plan))
        kept += [(int(sample), plan.step) for sample in plan.ids[plan.shuffles[1]]]
        while len(kept) > size:
            kept.remove(max(kept, key=lambda entry: entry[0] // 4))  # the first of equals, which is the oldest
    bucket = built.learner.method.store.bucket
    assert sorted(zip(bucket.ids.tolist(), bucket.entries.steps.tolist())) == sorted(kept)
    assert row["drift"] < 1e-9 and row["refresh_samples"] == 0


def test_the_most_drifted_leave():
    plugins.load([ROOT / "examples/evict_drifted.py"])
    built = trainer("queue.evict=drifted queue.size=64 method.momentum=1")
    take_steps(built, 2)
    bucket = built.learner.method.store.bucket
    spoilt = np.arange(1, 64, 2)  # half of the newest too, which MoCo would keep
    bucket.features[spoilt] = bucket.features[spoilt].roll(1, 1)
    sound = bucket.features[::2].clone()
    take_steps(built, 1, start=2)
    assert torch.equal(bucket.features[::2], sound) and bucket.entries.steps[spoilt].tolist() == [2] * 32


def test_a_rule_resumes_exactly_and_its_encodings_are_counted(monkeypatch):
    plugins.load([ROOT / "examples/evict_drifted.py"])
    encoded, reencode = [], Encoder.reencode
    assert_resumes_exactly(monkeypatch, "queue.evict=drifted queue.size=48 staleness.every=0")
    summary = RunFolder("whole").summary()
    assert summary["encodings_per_sample"] == 2 + summary["refresh_samples"] / (6 * 32)

    built = trainer("queue.evict=drifted queue.size=48 staleness.every=0")
    before = take_steps(built, 4)[-1]["refresh_samples"]  # past the checks at the start
    monkeypatch.setattr(Encoder, "reencode", lambda *given: encoded.append(len(given[1])) or reencode(*given))
    assert take_steps(built, 2, start=4)[-1]["refresh_samples"] - before == sum(encoded) >= 2 * (48 + 32)


def test_the_documented_quota_gives_every_class_as_many_rows():
    exec(next(example for example in examples("python.md") if "quota" in example), {})
    built = trainer("queue.evict=quota queue.size=50")
    take_steps(built, 6)
    assert Counter(built.learner.method.store.bucket.labels.tolist()) == dict.fromkeys(range(10), 5)
    assert config("queue.evict=quota").uses_labels


def test_what_a_rule_cannot_do_is_refused():
    moco.register("eviction", "short")(lambda entries, features, present: entries.ids[:3])
    moco.register("eviction", "unseeded")(lambda entries, *_: np.random.default_rng().random(len(entries)))
    for case, message in {
        "queue.evict=short queue.kind=bank": "needs queue.kind=fifo",
        "queue.evict=short queue.delay=1": "queue.delay=0",
        "queue.evict=short method.name=simclr": "stores none",
        "queue.evict=shrot": "Did you mean short",
        "queue.evict=short": r"one score for each entry, \(96,\); it gave \(3,\)",
        "queue.evict=unseeded queue.size=120": "the eviction unseeded gave another result",
    }.items():
        with pytest.raises(MocoError, match=message):
            take_steps(trainer(case), 5)
