"""`moco eval SWEEP`."""

from pathlib import Path

import pytest

from moco.commands.main import main
from moco.studies.evaluate import evaluate
from moco.studies.report import command
from tests.helpers import refused, words
from tests.sweep.test_splits import started  # noqa: F401
from tests.sweep.test_sweep import results


@pytest.fixture
def rows(started, monkeypatch):  # noqa: F811
    monkeypatch.setattr(command, "report_page", lambda *_, **__: "")  # its plots take most of the time
    assert main(["sweep", *words("train.lr=0,0.1 eval.metrics=knn eval.during=0 out=sweep")]) == 0
    return results()


def alone(row, **settings):
    return evaluate(Path("sweep", row["folder"]), {key.replace("_", ".", 1): value for key, value in settings.items()})


def test_scores_are_added_and_none_from_training_is_replaced(rows, capsys):
    assert main(["eval", "sweep", "eval.metrics=knn,prototype"]) == 0
    assert main(["eval", "sweep", "eval.metrics=knn", "eval.knn_k=1"]) == main(["report", "sweep"]) == 0
    output = capsys.readouterr().out
    for before, after in zip(rows, results(), strict=True):
        assert before.items() <= after.items()
        assert float(after["prototype"]) == alone(after, eval_metrics="prototype")["prototype"]
        nearest = alone(after, eval_metrics="knn", eval_knn_k="1")["knn"]
        assert float(after["knn (eval.knn_k=1)"]) == nearest != float(after["knn"])
        assert f"train.lr={after['train.lr']}: {nearest:.2f}" in output


def test_only_the_chosen_setting_is_scored_on_test(rows):
    assert main(["eval", "sweep", "eval.metrics=prototype", "data.held_out=test"]) == 0
    (best,) = [row for row in results() if row["test_prototype"]]
    assert best["test_knn"] and "prototype" not in best and len({p.parent for p in Path().glob("sweep/*/eval-*")}) == 1
    assert float(best["test_prototype"]) == alone(best, eval_metrics="prototype", data_held_out="test")["prototype"]


def test_a_trial_that_cannot_be_scored_is_named_and_the_rest_are_kept(rows, capsys):
    Path("sweep", rows[0]["folder"], "checkpoint.pt").unlink()
    assert f"1 of 2 trials could not be scored. {rows[0]['folder']}" in refused(
        capsys, "eval", "sweep", "eval.metrics=prototype"
    )
    assert [bool(row["prototype"]) for row in results()] == [False, True]
