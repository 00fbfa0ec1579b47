"""`format_2.jsonl` has what the release of format 2 made of each case: its splits, first views, losses and inputs."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from moco.config import registry
from moco.data.draws import hashed
from moco.runs.opening import build_source
from moco.runs.record import data_fingerprint
from tests.data.cases import CASES
from tests.data.earlier import known_from
from tests.helpers import CPU, config, take_steps, trainer

PINS = {
    pin["case"]: pin for pin in map(json.loads, Path(__file__).with_name("format_2.jsonl").read_text().splitlines())
}
LEAKS = {
    "class_named_train": "4 of its 63 training samples",
    "hub_names": "12 of its 72 training samples",
    "labels_beside_folders": "12 of its 72 training samples",
    "nested_splits": "12 of its 72 training samples",
    "test_passages_as_negatives": "10 of 10 training hard negatives",
}
CHANGED = [*LEAKS, "flat_test_folder", "judged", "limited_pairs"]


@pytest.fixture
def layers(name, data, monkeypatch):
    monkeypatch.setattr(registry, "_PARTS", dict(registry._PARTS))
    return "data.limit=null train.steps=20 train.batch_size=8 queue.size=16", CASES[name]().format(bert=data / "bert")


def assert_as_pinned(source, pin):
    for split in ("train", "scored"):
        names = list(map(source.splits.table.name, getattr(source.splits, split)))
        assert [len(names), hashlib.sha256("\n".join(names).encode()).hexdigest()[:12]] == pin[split]
    ids = np.arange(8)
    views = source.views(ids, {view: hashed(view, ids) for view in range(source.view_count)})
    found = [float(view.double().abs().mean()) if view.is_floating_point() else int(view.sum()) for view in views]
    assert found == pytest.approx(pin["views"], abs=2e-4)


@pytest.mark.parametrize("name", sorted(CASES.keys() - set(CHANGED)))
def test_a_new_run_reads_and_trains_as_format_2_did(name, layers):
    built = trainer(*layers)
    assert_as_pinned(built.learner.planner.source, PINS[name])
    # Another processor rounds in another way, which later steps magnify.
    assert [row["loss"] for row in take_steps(built, 3)] == pytest.approx(PINS[name]["losses"][:3], abs=5e-3)


@pytest.mark.parametrize("name", CASES)
def test_a_run_of_format_2_keeps_its_split_and_knows_its_data_and_is_told_of_a_leak(name, layers, caplog):
    known = known_from(config(*layers), *PINS[name]["inputs"])
    source = build_source(config(*layers), CPU, known)
    assert_as_pinned(source, PINS[name])
    assert name == "deep_folder" or data_fingerprint(source) == known.fingerprint  # a TIFF's bytes are its writer's
    assert ("trained on held-out data" in caplog.text) == (name in LEAKS) and LEAKS.get(name, "") in caplog.text
