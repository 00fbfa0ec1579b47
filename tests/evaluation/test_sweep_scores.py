"""`moco eval SWEEP`."""

from pathlib import Path

import pytest

from moco.commands.main import main
from moco.studies.evaluate import evaluate
from moco.system.formats import read_json, write_json
from tests.helpers import refused, words
from tests.sweep.test_splits import started  # noqa: F401
from tests.sweep.test_sweep import results

PROTOTYPE = {"eval.metrics": "prototype"}


@pytest.fixture
def rows(started):  # noqa: F811
    assert main(["sweep", *words("train.lr=0,0.1 eval.metrics=knn eval.during=0 out=sweep")]) == 0
    return results()


def test_scores_are_added_and_none_from_training_is_replaced(rows, capsys):
    for path in Path("sweep").glob("*/summary.json"):  # as before format 3. The count comes back.
        write_json(path, {name: value for name, value in read_json(path).items() if name != "scored_samples"})
    assert main(["eval", "sweep", "eval.metrics=knn,prototype"]) == 0
    assert main(["eval", "sweep", "eval.metrics=knn", "eval.knn_k=1"]) == 0
    output = capsys.readouterr().out
    for before, after in zip(rows, results(), strict=True):
        folder = Path("sweep", after["folder"])
        assert before.items() <= after.items()
        assert float(after["prototype"]) == evaluate(folder, PROTOTYPE)["prototype"]
        nearest = evaluate(folder, {"eval.metrics": "knn", "eval.knn_k": "1"})["knn"]
        assert float(after["knn (eval.knn_k=1)"]) == nearest != float(after["knn"])
        assert f"train.lr={after['train.lr']}: {nearest:.2f}" in output


def test_only_the_chosen_is_scored_on_test_and_a_trial_that_fails_is_named(rows, capsys):
    assert main(["eval", "sweep", "eval.metrics=prototype", "data.held_out=test"]) == 0
    (best,) = [row for row in results() if row["test_prototype"]]
    assert best["test_knn"] and "prototype" not in best and len({p.parent for p in Path().glob("sweep/*/eval-*")}) == 1
    alone = evaluate(Path("sweep", best["folder"]), PROTOTYPE | {"data.held_out": "test"})
    assert float(best["test_prototype"]) == alone["prototype"]

    Path("sweep", rows[0]["folder"], "checkpoint.pt").unlink()
    message = refused(capsys, "eval", "sweep", "eval.metrics=prototype")
    assert f"1 of 2 trials could not be scored. {rows[0]['folder']}" in message
    assert [bool(row["prototype"]) for row in results()] == [False, True]
