"""Which plots a report shows, with their captions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import matplotlib as mpl

from moco.studies.report import charts
from moco.studies.report.charts import Axis, Chart
from moco.studies.report.study import Arm, Study
from moco.studies.report.tables import MEASURES

_MOST_CURVES = 8
_PERCENT = (0, 100)
_CAN_BE_NEGATIVE = ("spearman", "ari")
_Drawn = tuple[str, str, Chart | None]  # a title, a caption, and a chart if there is anything to draw


@dataclass
class Plot:
    title: str
    caption: str
    chart: Chart
    files: str = ""  # once it is saved, their path from the page, without the ending

    @cached_property
    def svg(self) -> bytes:
        return self.chart.render("svg")


def _of_scores(study: Study, curved: list[Arm]) -> Iterator[_Drawn]:
    """Scores share an axis only if they are from the same data and split."""
    score = study.score
    places = list(dict.fromkeys(arm.scored_on for arm in study.arms if arm.split))
    for where in places:
        arms = [arm for arm in study.arms if arm.scored_on == where]
        scored = [arm for arm in arms if arm in study.scored]
        margin = study.sampling_margin(where) or 0
        axis = Axis(study.metric, f"{score.label}\n{where}", margin=margin)
        if score.percent:
            axis = axis._replace(possible=(-100, 100) if study.metric in _CAN_BE_NEGATIVE else _PERCENT)
        apart = f", {where}" if len(places) > 1 else ""
        better = score.which_is_better
        noise = f" The split's size alone makes a score uncertain by about ± {margin:.2g}." if margin else ""
        yield f"Quality{apart}", f"The final score on the {where}. {better}{noise}", charts.comparison(arms, axis)
        if len(scored) > 3 and not study.is_comparison and not charts.line_key(scored):  # as in a random search
            for key in charts.numeric_keys(scored):
                caption = f"Each point is a setting, and others vary beside {key}. {better}"
                yield f"Quality by {key}{apart}", caption, charts.against_drawn_values(scored, key, axis)
        if shown := [arm for arm in arms if arm in curved]:
            yield f"Learning{apart}", f"The score as training goes on. {better}", charts.curves(shown, axis)


def _of_training(arms: list[Arm]) -> Iterator[_Drawn]:
    yield (
        "Loss",
        "On training data. Lower is better, but only against the dotted chance level, which grows with the negatives.",
        charts.curves(arms, Axis("loss", "Loss"), reference="chance"),
    )
    yield "Age", MEASURES["age"].meaning, charts.curves(arms, Axis("age", "Mean age (steps)", from_zero=True))
    yield "Drift by age", f"{MEASURES['drift'].meaning} Each line is from one step.", charts.drift_by_age(arms)
    spread = Axis("spread", "Spread (1 − cosine)", from_zero=True)
    yield "Spread", MEASURES["spread"].meaning, charts.curves(arms, spread)
    agreement = Axis("gradient_cosine", "Gradient cosine", possible=(-1, 1))
    yield "Gradient cosine", MEASURES["gradient_cosine"].meaning, charts.curves(arms, agreement)
    yield (
        "False negatives",
        "Share of the negatives that have the query's own class, and are pushed away all the same. Lower is better.",
        charts.curves(arms, Axis("same_class_share", "Same class (%)", True, _PERCENT, scale=100)),
    )
    yield (
        "Own sample",
        "Share of the stored features that are of the query's own sample, before masking. Lower is better.",
        charts.curves(arms, Axis("own_sample_share", "Own sample (%)", True, _PERCENT, scale=100)),
    )


def _not_failed(study: Study) -> list[Arm]:
    return [arm for arm in study.arms if arm.failed < len(arm.results)]


def _with_curves(study: Study) -> list[Arm]:
    """More would hide each other."""
    if len(_not_failed(study)) <= _MOST_CURVES:
        return study.arms
    ranked = [arm for ranking in study.rankings for arm in ranking] or _not_failed(study)
    return [arm for arm in study.arms if arm in ranked[:_MOST_CURVES]]


def how_to_read(study: Study) -> list[str]:
    notes = []
    if any(len(arm.finished) > 1 for arm in study.arms):
        notes.append(
            "Points and lines are means over seeds. Each × marks a single seed, and an error bar is the mean's 95% "
            "interval over seeds. A shaded band runs from the lowest seed to the highest."
        )
    if len(drawn := _with_curves(study)) < len(study.arms):
        which = "best" if study.chosen else "first"
        notes.append(f"Plots over steps and ages show the {which} {len(drawn)} of the {len(study.arms)} settings.")
    return notes


def plots(study: Study) -> list[Plot]:
    curved = _with_curves(study)
    with mpl.rc_context(charts.STYLE):
        drawn = list(_of_scores(study, curved)) if study.metric else []
        drawn += _of_training(curved)
        for title, key, label in (("Time", "train_seconds", "Seconds"), ("Memory", "peak_memory_mb", "Peak (MB)")):
            drawn.append((title, MEASURES[key].meaning, charts.comparison(study.arms, Axis(key, label, True))))
    return [Plot(title, caption, chart) for title, caption, chart in drawn if chart]


def tsne_plot(points: list[list[Any]], classes: list[str]) -> Plot:
    caption = "A picture, not a measure: sizes of clusters and gaps mean little."
    with mpl.rc_context(charts.STYLE):
        return Plot("t-SNE", caption, charts.scatter(points, classes))
