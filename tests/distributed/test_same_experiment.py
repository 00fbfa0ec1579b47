import itertools
import json
from pathlib import Path

import pytest
import torch

from moco.runs.folder import RunFolder
from tests.distributed.launch import torchrun
from tests.fixtures import RECIPES, SPARING_MINER, recipe_words
from tests.helpers import assert_identical, finish, run, untimed
from tests.methods.cases import CASES, POLICIES

ON = {
    2: [*CASES, "evaluated", "streamed", "corpus", *RECIPES],
    4: ["moco", "moco_v3", "evaluated", "hardest", "transport"],
}
REPLAYED = ["moco", "moco_v3", "supcon", "cpl", "streamed"]
LONGER = "train.steps=38 train.batch_size=16 staleness.every=0"
SHARED = "train.lr=0.003"  # rounding errors grow with the rate, and six steps must not hide a real difference


def layers(name, data):
    if name in RECIPES:
        return [recipe_words(name, data)]
    if name == "corpus":
        return [SPARING_MINER.format(root=data)]
    if name == "streamed":
        return [SHARED, f"data.name=folder data.root={data}/captions data.stream=true", POLICIES["transport"]]
    return [SHARED, "eval.metrics=knn,prototype data.limit=131 eval.during=0" if name == "evaluated" else CASES[name]]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, data):
    root = tmp_path_factory.mktemp("jobs")
    for processes, names in ON.items():
        plan = {str(root / f"{processes}-{n}"): layers(n, data) for n in names}
        for name, graph in itertools.product(REPLAYED if processes == 2 else (), (True, False)):
            plan[str(root / f"replayed-{name}-{graph}")] = [*layers(name, data), LONGER, f"train.graph={graph}"]
        (root / "plan.json").write_text(json.dumps(plan))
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


@pytest.mark.parametrize("name", REPLAYED)
def test_two_ranks_replay_their_steps_bit_for_bit(jobs, name):
    replayed, eager = (RunFolder(jobs / f"replayed-{name}-{graph}") for graph in (True, False))
    assert replayed.summary()["captured"] and untimed(replayed.rows()) == untimed(eager.rows())
    assert_identical(*(untimed(torch.load(f"{folder.path}.rank1.pt")) for folder in (replayed, eager)))


def test_the_bytes_of_a_step_match_the_formula_in_the_docs():
    output = finish(torchrun(2, Path(__file__).with_name("count_bytes.py")))
    assert output.count("bytes match") == 2
