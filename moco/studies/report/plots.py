"""Which plots a report shows, with their captions."""

from dataclasses import dataclass
from typing import Any

import matplotlib as mpl

from moco.studies.naming import quality
from moco.studies.report.charts import STYLE, by_age, comparison, curves, scatter
from moco.studies.report.compare import Arm, splits


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    svg: bytes


def plots(arms: list[Arm], metric: str | None) -> list[Plot]:
    seeds = "Mean and 95% interval over seeds; × is one run."
    axis = f"{quality()[metric].title}{quality()[metric].unit}\n{splits(arms)}" if metric else ""
    with mpl.rc_context(STYLE):
        drawn = [
            ("Quality", f"On the {splits(arms)}. {seeds}", comparison(arms, metric, axis) if metric else None),
            ("Learning", f"On the {splits(arms)}, mean over seeds.", curves(arms, metric, axis) if metric else None),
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
    return [Plot(title, caption, svg) for title, caption, svg in drawn if svg]


def tsne_plot(points: list[list[Any]], classes: list[str]) -> Plot:
    with mpl.rc_context(STYLE):
        return Plot(
            "t-SNE", "A picture, not a measure: sizes of clusters and gaps mean little.", scatter(points, classes)
        )
