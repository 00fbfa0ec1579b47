"""W&B's `method: random`, run locally, and `--metric`."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from moco.studies.sweep.grid import read_grid
from tests.helpers import refused, words
from tests.sweep.test_splits import started, swept  # noqa: F401
from tests.sweep.test_sweep import planned, results

RATE = "train.lr: {distribution: log_uniform_values, min: 1e-3, max: 0.1}"


def search(parameters, run_cap=400):
    Path("s.yaml").write_text(f"method: random\nrun_cap: {run_cap}\nparameters: {{{parameters}}}")
    return "s.yaml"


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("min: 0.0, max: 2", stats.uniform(0, 2)),
        ("distribution: log_uniform_values, min: 1e-4, max: 1", stats.loguniform(1e-4, 1)),
        ("distribution: inv_log_uniform_values, min: 1e-4, max: 1", stats.loguniform(1e-4, 1)),
        ("distribution: log_uniform, min: -2, max: 0", stats.loguniform(np.exp(-2), 1)),
        ("distribution: inv_log_uniform, min: 0, max: 2", stats.loguniform(np.exp(-2), 1)),
        ("distribution: normal, mu: 3, sigma: 0.5", stats.norm(3, 0.5)),
        ("distribution: log_normal, sigma: 0.5", stats.lognorm(0.5)),
    ],
)
def test_draws_follow_wandbs_distributions(spec, expected):
    drawn = [draw["train.lr"] for draw in read_grid(search(f"train.lr: {{{spec}}}"), []).draws]
    assert len(drawn) == 400 and stats.kstest(drawn, expected.cdf).pvalue > 0.01


def test_discrete_draws_are_weighted_rounded_and_never_repeated():
    parameters = "queue.size: {distribution: q_uniform, min: 64, max: 256, q: 64}, train.epochs: {min: 1, max: 2}"
    drawn = [tuple(draw.values()) for draw in read_grid(search(parameters), []).draws]
    assert sorted(drawn) == [(size, epochs) for size in (64, 128, 192, 256) for epochs in (1, 2)]
    draws = read_grid(search(f"{RATE}, model.head: {{values: [mlp, linear], probabilities: [0.9, 0.1]}}"), []).draws
    assert sum(draw["model.head"] == "mlp" for draw in draws) == pytest.approx(360, abs=20)


def test_a_list_on_the_command_line_is_crossed_with_every_draw():
    _, trials = planned(search(f"{RATE}, queue.size: {{values: [8, 16]}}", 3), "seed=0,1", "queue.size=32")
    assert len({trial.config.train.lr for trial in trials}) == 3 and {t.config.queue.size for t in trials} == {32}
    assert [trial.config.seed for trial in trials] == [0, 1] * 3


def test_a_search_resumes_grows_and_is_ranked_by_the_named_metric(capsys, started):  # noqa: F811
    settings = words("train.steps=2 eval.metrics=[knn,prototype] eval.during=0 train.keep=best out=sweep")
    swept(capsys, search(RATE, 2), *settings, "--trial=1")
    output = swept(capsys, search(RATE, 4), *settings, "--metric=prototype")
    rows = results()
    assert len(started) == len(rows) == 4 and float(rows[1]["train.lr"]) == started[0].config.train.lr
    (tested,) = [row for row in rows if row["test_prototype"]]
    assert float(tested["prototype"]) == max(float(row["prototype"]) for row in rows)
    assert "There are 4 settings from a random search" in output
    assert "Highest Prototype accuracy" in output and "but each best.pt is chosen by knn" in output


@pytest.mark.parametrize(
    ("parameters", "run_cap", "option", "message"),
    [
        (RATE, "", "", "needs `run_cap`"),
        ("train.lr: {min: 0.2, max: 0.1}", 2, "", "train.lr cannot be drawn: `min` must not exceed `max`"),
        ("train.lr: {distribution: log_uniform_values, min: 0, max: 1}", 2, "", "`min` must be above 0"),
        ("train.lr: {distribution: log_uniform, min: 1, max: 1e9}", 2, "", "cannot be drawn"),
        ("train.lr: {min: '0,1', max: 1}", 2, "", "`min` must be a number"),
        ("train.lr: {distribution: beta}", 2, "", "needs `wandb sweep`"),
        ("train.lr: {values: [1, 2], probabilities: [1, 1]}", 2, "", "add up to 1"),
        (RATE, 2, "--metric=kn", "Did you mean knn?"),
        (RATE, 2, "--metric=nmi", "Add clustering to eval.metrics"),
    ],
)
def test_a_wrong_search_starts_nothing(capsys, parameters, run_cap, option, message):
    assert message in refused(capsys, "sweep", search(parameters, run_cap), *option.split())
    assert not Path("sweeps").exists()
