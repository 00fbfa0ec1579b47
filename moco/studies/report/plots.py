"""Which plots a report shows, with their captions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import matplotlib as mpl

from moco.studies.naming import quality
from moco.studies.report.charts import STYLE, Chart, by_age, comparison, curves, scatter
from moco.studies.report.compare import Arm, splits


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    chart: Chart

    @cached_property
    def svg(self) -> bytes:
        return self.chart.render("svg")


def _of_scores(arms: list[Arm], metric: str) -> Iterator[tuple[str, str, Chart | None]]:
    """Scores share an axis only if they are from the same data and split."""
    exams = list(dict.fromkeys(arm.exam for arm in arms if arm.split))
    for exam in exams:
        own = [arm for arm in arms if arm.exam == exam]
        where = splits(own)
        axis, apart = f"{quality()[metric].title}{quality()[metric].unit}\n{where}", f", {where}" * (len(exams) > 1)
        seeds = "Mean and 95% interval over seeds; × is one run."
        on = "" if apart else f"On the {where}. "
        yield f"Quality{apart}", on + seeds, comparison(own, metric, axis)
        yield f"Learning{apart}", f"{on}Mean over seeds; a band spans them.", curves(own, metric, axis)


def plots(arms: list[Arm], metric: str | None) -> list[Plot]:
    with mpl.rc_context(STYLE):
        drawn = [
            *(_of_scores(arms, metric) if metric else ()),
            (
                "Loss",
                "On training data. Dotted: the chance level, which grows with the negatives.",
                curves(arms, "loss", "Loss", "chance"),
            ),
            ("Age", "Steps since the negatives were encoded.", curves(arms, "age", "Mean age (steps)")),
            (
                "Drift by age",
                "Stored against fresh features, over the run.",
                by_age(arms, "drift_at_age/", "Drift (1 − cosine)"),
            ),
            ("Spread", "Near 0 is collapse, which also hides drift.", curves(arms, "spread", "Spread (1 − cosine)")),
            (
                "Harm",
                "1: stale negatives leave the gradient unchanged.",
                curves(arms, "gradient_cosine", "Gradient cosine"),
            ),
            (
                "False negatives",
                "Negatives of the query's own class.",
                curves(arms, "same_class_share", "Same class (%)", scale=100),
            ),
            (
                "Own sample",
                "Stored entries of the query's own sample, before masking.",
                curves(arms, "own_sample_share", "Own sample (%)", scale=100),
            ),
            ("Time", "Training steps only, refresh included.", comparison(arms, "train_seconds", "Seconds")),
            (
                "Memory",
                "Peak of the GPU, or of the process on a CPU.",
                comparison(arms, "peak_memory_mb", "Peak memory (MB)"),
            ),
        ]
    return [Plot(title, caption, chart) for title, caption, chart in drawn if chart]


def tsne_plot(points: list[list[Any]], classes: list[str]) -> Plot:
    with mpl.rc_context(STYLE):
        return Plot(
            "t-SNE", "A picture, not a measure: sizes of clusters and gaps mean little.", scatter(points, classes)
        )
