"""Trials grouped over seeds, ranked by a quality metric, and the difference between two groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean, stdev

from scipy import stats

from moco.config.parse import Settings
from moco.studies.naming import describe, quality
from moco.studies.report.results import Result


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None  # half of the 95% t interval; None from one value

    @staticmethod
    def of(values: Sequence[float]) -> "Estimate":
        count = len(values)
        margin = float(stats.t.ppf(0.975, count - 1)) * stdev(values) / math.sqrt(count) if count > 1 else None
        return Estimate(fmean(values), margin)

    @property
    def verdict(self) -> str:
        """For a difference: whether its interval excludes 0."""
        if self.margin is None:
            return "one seed cannot tell this from noise"
        return "beyond seed noise" if abs(self.mean) > self.margin else "within seed noise"

    @property
    def signed(self) -> str:
        return "+" * (self.mean > 0) + str(self)

    def __str__(self) -> str:
        return f"{self.mean:.2f}" + ("" if self.margin is None else f" ± {self.margin:.2f}")


@dataclass(frozen=True)
class Arm:
    """Trials that differ by seed alone."""

    values: Settings
    results: list[Result]
    place: int = 0  # among all arms, which gives it one colour in every plot

    @property
    def uses_labels(self) -> bool:
        return any(result.config.uses_labels for result in self.results if result.config)

    @property
    def split(self) -> str:
        """Empty until a trial has started."""
        return next((result.split for result in self.results if result.split), "")

    @property
    def data(self) -> str:
        """Empty unless the arms were scored on different data."""
        return self.results[0].data

    @property
    def exam(self) -> tuple[str, str]:
        """Scores can be compared only where this is equal."""
        return self.data, self.split

    @property
    def is_baseline(self) -> bool:
        return self.results[0].is_baseline

    @property
    def chooses(self) -> bool:
        """A best setting picked on the test split would flatter its own score."""
        return self.split == "validation"

    @property
    def name(self) -> str:
        return (self.results[0].label or describe(self.values) or "this setting") + " (uses labels)" * self.uses_labels

    def by_seed(self, key: str) -> dict[int, float]:
        return {r.config.seed: r.summary[key] for r in self.results if r.config and r.summary.get(key) is not None}

    def estimate(self, key: str) -> Estimate | None:
        found = list(self.by_seed(key).values())
        return Estimate.of(found) if found else None

    def mean(self, key: str) -> float:
        """0 for what the method does not log."""
        return fmean(self.by_seed(key).values() or [0])

    def without(self, key: str) -> Settings:
        return {name: value for name, value in self.values.items() if name != key}


def group_arms(results: list[Result]) -> list[Arm]:
    arms: dict[str, Arm] = {}
    for result in results:
        values = {key: value for key, value in result.values.items() if key != "seed"}
        arms.setdefault(repr([values, result.label, result.data]), Arm(values, [], len(arms))).results.append(result)
    return list(arms.values())


def quality_metric(results: list[Result], named: str | None = None) -> str | None:
    """The metric that a sweep file named, or the first quality metric that the settings ask for, or any measured."""
    asked = [name for result in results if result.config for name in result.config.eval.metrics]
    measured = [{*result.summary, *(result.rows[0] if result.rows else ())} for result in results]
    found = [name for name in (named, *asked, *quality()) if name in quality() and any(name in own for own in measured)]
    if any(result.origin for result in results):  # runs from here and there: the first that most of them have
        return max(found, key=lambda name: sum(name in own for own in measured), default=None)
    return next(iter(found), None)


def ranked(arms: list[Arm], metric: str | None) -> list[Arm]:
    """Best first on validation, then those on test in the grid's order. Those that used labels follow the others."""

    def place(arm: Arm) -> tuple[str, bool, bool, float]:
        estimate = arm.estimate(metric) if metric and arm.chooses else None
        return arm.data, not arm.chooses, arm.uses_labels, -estimate.mean if estimate else math.inf

    return sorted(arms, key=place)


def leagues(arms: list[Arm], metric: str) -> list[list[Arm]]:
    """The scored arms, ranked, in groups that can fairly be compared."""
    scored = (arm for arm in ranked(arms, metric) if arm.by_seed(metric))
    return [list(league) for _, league in groupby(scored, lambda arm: (arm.exam, arm.uses_labels))]


def chosen(arms: list[Arm], metric: str | None) -> list[Arm]:
    """The best on validation: one without labels and one with, where the sweep has both."""
    return [best for best, *_ in leagues(arms, metric) if best.chooses] if metric else []


def splits(arms: list[Arm]) -> str:
    """As in 'scored on the …'."""
    names = sorted({arm.split for arm in arms} - {""}, reverse=True)
    data = {arm.data for arm in arms}
    of = f" of {arms[0].data}" if len(data) == 1 and arms[0].data else ""
    return " and ".join(names) + (" splits" if len(names) > 1 else " split") + of


def difference(first: Arm, second: Arm, metric: str) -> Estimate:
    """Paired by seed where the seeds match, since a seed fixes initial weights and batches; else Welch's interval."""
    a, b = first.by_seed(metric), second.by_seed(metric)
    if first.is_baseline or second.is_baseline:  # published weights have no seed noise of their own
        return Estimate.of([x - y for x in a.values() for y in b.values()])
    if a.keys() == b.keys():
        return Estimate.of([a[seed] - b[seed] for seed in a])
    gap = fmean(a.values()) - fmean(b.values())
    if min(len(a), len(b)) < 2:
        return Estimate(gap, None)
    return Estimate(
        gap, float(stats.ttest_ind([*a.values()], [*b.values()], equal_var=False).confidence_interval().high) - gap
    )
