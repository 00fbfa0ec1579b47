import pytest

from moco.runs.collapse import describe_collapse
from moco.runs.summary import summarise


def spreads(*values):
    return [{"step": 0}] + [{"step": 10 * index, "spread": value} for index, value in enumerate(values, 1)]


def test_the_worst_stands_beside_the_mean():
    names = ("step", "drift", "gradient_cosine", "hard_negative_recall")
    rows = [dict(zip(names, row)) for row in [(5, 0.1, 0.2, 0.9), (10, 0.7, 0.9, 0.8), (15, 0.1, 1.0, 0.1)]]
    means = {"drift": 0.3, "gradient_cosine": 0.7, "hard_negative_recall": 0.6}
    worst = {"drift_worst": 0.7, "gradient_cosine_worst": 0.2, "hard_negative_recall_worst": 0.1}
    assert summarise(rows, {}) == pytest.approx({"steps": 15} | means | worst)


def test_measuring_a_stretch_more_densely_does_not_move_the_mean():
    for steps in ([50, 100], [1, 2, 4, 8, 16, 32, 50, 100]):
        rows = [{"step": step, "drift": 0.4 if step <= 50 else 0.2} for step in steps]
        assert summarise(rows, {})["drift"] == pytest.approx(0.3)


def test_a_collapse_is_three_low_rows_on_end():
    assert "collapsed_at_step" not in summarise(spreads(0.001, 0.001, 0.5, 0.001, 0.001), {})
    assert summarise(spreads(0.5, 0.001, 0.001, 0.001, 0.001), {})["collapsed_at_step"] == 20


def test_a_collapse_is_dated_by_its_start_even_where_that_is_too_early_for_an_alarm():
    rows = [{"step": step, "spread": 0.5 if step < 8 else 0.001} for step in (2, 4, 6, 8, 10, 12, 16, 20)]
    assert summarise(rows, {})["collapsed_at_step"] == 8 and "collapsed_at_step" not in summarise(rows[:6], {})


def test_a_mean_covers_the_steps_after_the_last_measurement():
    rows = [{"step": 10, "drift": 0.9}, {"step": 50, "drift": 0.1}, {"step": 80}]
    assert summarise(rows, {})["drift"] == pytest.approx((10 * 0.9 + 70 * 0.1) / 80)


def test_a_recovery_is_told_from_a_lasting_collapse():
    assert describe_collapse(spreads(0, 0, 0, 0.002)).endswith("step 10; their spread is still 0.002 at step 40")
    assert describe_collapse(spreads(0, 0, 0, 0.4)).endswith("step 10; their spread is 0.4 at step 40")
