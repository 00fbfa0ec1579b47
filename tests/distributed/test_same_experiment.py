import json
from pathlib import Path

import pytest
import torch

from moco.tracking.folder import RunFolder
from tests.distributed.launch import torchrun
from tests.fixtures import RECIPES, recipe_words
from tests.helpers import assert_identical, finish, run, untimed
from tests.methods.cases import CASES, POLICIES

ON = {2: [*CASES, "evaluated", *RECIPES], 4: ["moco", "moco_v3", "evaluated", *POLICIES]}
SHARED = "train.lr=0.003"  # rounding errors grow with the rate, and six steps must not hide a real difference


def layers(name, data):
    if name in RECIPES:
        return [recipe_words(name, data)]
    return [SHARED, "eval.metrics=knn,prototype data.limit=131 eval.during=0" if name == "evaluated" else CASES[name]]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, data):
    root = tmp_path_factory.mktemp("jobs")
    for processes, names in ON.items():
        (root / "plan.json").write_text(json.dumps({str(root / f"{processes}-{n}"): layers(n, data) for n in names}))
        finish(torchrun(processes, "-m", "tests.distributed.worker", root / "plan.json"))
    return root


@pytest.mark.parametrize(
    ("processes", "name"), [(processes, name) for processes, names in ON.items() for name in names]
)
def test_the_process_count_changes_nothing_but_rounding(jobs, data, processes, name):
    run(*layers(name, data), "out=alone")
    alone, shared = RunFolder("alone"), RunFolder(jobs / f"{processes}-{name}")
    assert shared.summary()["processes"] == processes
    for expected, row in zip(untimed(alone.rows()), untimed(shared.rows()), strict=True):
        assert row.keys() == expected.keys()
        for key in expected.keys() - {"pair_accuracy", "hard_negative_recall"}:  # a near tie may flip these
            assert row[key] == pytest.approx(expected[key], rel=2e-4, abs=2e-5), (row["step"], key)

    states = [untimed(torch.load(f"{shared.path}.rank{rank}.pt")) for rank in range(processes)]
    for state in states[1:]:
        assert_identical(states[0], state)
    if alone.config().train.optimizer != "adamw":  # Adam turns rounding in a zero gradient into a full step
        torch.testing.assert_close(
            states[0]["method"], untimed(torch.load(alone.checkpoint))["method"], atol=1e-3, rtol=1e-3
        )


def test_the_bytes_of_a_step_match_the_formula_in_the_docs():
    output = finish(torchrun(2, Path(__file__).with_name("count_bytes.py")))
    assert output.count("bytes match") == 2
