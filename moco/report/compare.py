"""Trials grouped over seeds, ranked by a quality metric, and what can fairly be said of the ranking."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy import stats

from moco.config.parse import Settings
from moco.report.results import Result
from moco.sweep.plan import describe

# Higher is better for all. Loss is absent on purpose: its chance level grows with the number of negatives.
QUALITY = {
    "knn": "kNN accuracy",
    "linear": "Linear probe accuracy",
    "prototype": "Prototype accuracy",
    "spearman": "Spearman correlation",
    "recall_at_10": "Recall@10",
    "zero_shot": "Zero-shot accuracy",
    "nmi": "NMI",
}


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None  # half of the 95% t interval; None from one value

    @staticmethod
    def of(values: Sequence[float]) -> "Estimate":
        count = len(values)
        margin = float(stats.t.ppf(0.975, count - 1)) * stdev(values) / math.sqrt(count) if count > 1 else None
        return Estimate(fmean(values), margin)

    def __str__(self) -> str:
        return f"{self.mean:.2f}" + ("" if self.margin is None else f" ± {self.margin:.2f}")


@dataclass(frozen=True)
class Arm:
    """Trials that differ by seed alone."""

    values: Settings
    results: list[Result]

    @property
    def uses_labels(self) -> bool:
        return any(result.config.uses_labels for result in self.results if result.config)

    @property
    def name(self) -> str:
        return (describe(self.values) or "this setting") + " (uses labels)" * self.uses_labels

    def by_seed(self, key: str) -> dict[int, float]:
        return {r.config.seed: r.summary[key] for r in self.results if r.config and r.summary.get(key) is not None}

    def estimate(self, key: str) -> Estimate | None:
        found = list(self.by_seed(key).values())
        return Estimate.of(found) if found else None


def group_arms(results: list[Result]) -> list[Arm]:
    arms: dict[str, Arm] = {}
    for result in results:
        values = {key: value for key, value in result.values.items() if key != "seed"}
        arms.setdefault(repr(values), Arm(values, [])).results.append(result)
    return list(arms.values())


def quality_metric(results: list[Result]) -> str | None:
    """The first quality metric that the settings ask for, or else any that was measured."""
    asked = [name for result in results if result.config for name in result.config.eval.metrics]
    measured = {name for result in results for row in result.rows[:1] for name in row}
    return next((name for name in (*asked, *QUALITY) if name in QUALITY and name in measured), None)


def ranked(arms: list[Arm], metric: str | None) -> list[Arm]:
    """Best first, with those that used labels apart, after the others."""

    def place(arm: Arm) -> tuple[bool, float]:
        estimate = arm.estimate(metric) if metric else None
        return arm.uses_labels, -estimate.mean if estimate else math.inf

    return sorted(arms, key=place)


def difference(first: Arm, second: Arm, metric: str) -> Estimate:
    """Paired by seed where the seeds match, since a seed fixes initial weights and batches; else Welch's interval."""
    a, b = first.by_seed(metric), second.by_seed(metric)
    if a.keys() == b.keys():
        return Estimate.of([a[seed] - b[seed] for seed in a])
    gap = fmean(a.values()) - fmean(b.values())
    if min(len(a), len(b)) < 2:
        return Estimate(gap, None)
    return Estimate(
        gap, float(stats.ttest_ind([*a.values()], [*b.values()], equal_var=False).confidence_interval().high) - gap
    )


def _verdicts(arms: list[Arm], metric: str) -> list[str]:
    best, *others = arms
    lines = [f"Highest {metric}: {best.name}, {best.estimate(metric)}."]
    for other in others:
        gap = difference(best, other, metric)
        if gap.margin is None:
            verdict = "one seed cannot tell this from noise"
        else:
            verdict = "beyond seed noise" if gap.mean > gap.margin else "within seed noise"
        lines.append(f"{other.name} is lower by {gap}: {verdict}.")
    return lines


def findings(arms: list[Arm], metric: str | None) -> list[str]:
    lines = []
    if metric is None:
        lines.append("No quality metric has been measured, so nothing is ranked. Loss cannot rank runs.")
    else:
        scored = [arm for arm in ranked(arms, metric) if arm.by_seed(metric)]
        kinds = [[arm for arm in scored if arm.uses_labels == labelled] for labelled in (False, True)]
        lines += [line for kind in kinds if len(kind) > 1 for line in _verdicts(kind, metric)]
        if all(kinds):
            lines.append("Runs that used labels are ranked apart from those that did not.")
    results = [result for arm in arms for result in arm.results]
    done = [result for result in results if result.summary and result.config]
    conditions = {
        "batch size": {r.summary["batch_size"] for r in done},
        "steps": {r.summary["steps"] for r in done},
        "encoding cost": {round(r.summary["encodings_per_sample"], 1) for r in done},
        "data": {(r.config.data.name, r.config.data.root, r.config.data.held_out) for r in done if r.config},
    }
    if unequal := [name for name, found in conditions.items() if len(found) > 1]:
        lines.append(f"The compared trials differ in {' and '.join(unequal)}, so they did not do equal work.")
    for result in results:
        if result.folder.status == "failed":
            lines.append(f"{describe(result.values)} failed: {result.folder.failure_file.read_text('utf-8').strip()}")
    if len(done) < len(results):
        lines.append(f"Finished so far: {len(done)} of {len(results)}. Only finished runs count in the table.")
    return lines


def summary_table(arms: list[Arm], metric: str | None) -> tuple[list[str], list[list[str]]]:
    columns = {
        "untrained": (f"{metric}_untrained", "{:.2f}"),
        "age": ("age", "{:.1f}"),
        "drift": ("drift", "{:.2g}"),
        "spread": ("stored_spread", "{:.2f}"),
        "encodings": ("encodings_per_sample", "{:.2f}"),
        "seconds": ("train_seconds", "{:.0f}"),
    }
    shown = {title: form for title, form in columns.items() if any(arm.estimate(form[0]) for arm in arms)}
    rows = []
    for arm in ranked(arms, metric):
        means = [form.format(e.mean) if (e := arm.estimate(key)) else "" for key, form in shown.values()]
        score = [str(arm.estimate(metric) or "")] if metric else []
        rows.append([arm.name, *score, f"{len(arm.by_seed('steps'))}/{len(arm.results)}", *means])
    return ["setting", *([metric] if metric else []), "runs", *shown], rows
