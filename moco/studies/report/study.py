"""Trials grouped over seeds into arms: which can be compared, which is best, and which differ in one key."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from moco.config.parse import Settings
from moco.runs.scores import Score, known_scores, ranking_scores
from moco.studies.naming import describe, short_names
from moco.studies.report.results import Result, read_manifest, read_results
from moco.studies.verdicts import Difference, Estimate, Scores, difference, sampling_margin

_LONGEST_LEGEND = 34  # characters
_ALL_PAIRS_UP_TO = 8  # values of one key; more are compared with their neighbours only
_RIVAL_CAUSES = {"negatives": "negatives", "age": "age", "encodings": "encodings_per_sample", "steps": "steps"}


@dataclass(eq=False)
class Arm:
    """Trials that differ by seed alone."""

    values: Settings
    results: list[Result]
    place: int = 0  # among all arms, which gives it one colour in every plot
    legend: str = ""
    number: str = ""  # such as "#3 ", where legends are long

    @property
    def uses_labels(self) -> bool:
        return any(result.config.uses_labels for result in self.results if result.config)

    @property
    def split(self) -> str:
        """Empty until a trial has started."""
        return max(result.split for result in self.results)

    @property
    def data(self) -> str:
        """Empty unless the arms were scored on different data."""
        return max(result.data for result in self.results)

    @property
    def scored_on(self) -> str:
        """Scores can be compared only where this is equal."""
        return f"{self.split} split of {self.data}" if self.data else f"{self.split} split"

    @property
    def is_baseline(self) -> bool:
        return self.results[0].is_baseline

    @property
    def can_be_chosen(self) -> bool:
        """A best setting picked on the test split would flatter its own score."""
        return self.split == "validation"

    @property
    def name(self) -> str:
        name = self.results[0].label or describe(self.values) or "this setting"
        return f"{name} (uses labels)" if self.uses_labels else name

    @property
    def finished(self) -> list[Result]:
        return [result for result in self.results if result.summary]

    @property
    def failed(self) -> int:
        return sum(result.folder.status == "failed" for result in self.results)

    def by_seed(self, key: str) -> dict[int, float]:
        return {result.seed: result.summary[key] for result in self.results if result.summary.get(key) is not None}

    def scores(self, key: str) -> Scores:
        counts = [result.size.independent for result in self.results if result.size.independent]
        return Scores(self.by_seed(key), min(counts, default=None), trained=not self.is_baseline)

    def estimate(self, key: str) -> Estimate | None:
        values = list(self.by_seed(key).values())
        return Estimate.over_seeds(values) if values else None

    def mean(self, key: str) -> float:
        """0 for what the method does not log."""
        return fmean(self.by_seed(key).values() or [0])

    def without(self, key: str) -> Settings:
        return {name: value for name, value in self.values.items() if name != key}


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _in_natural_order(arms: list[Arm]) -> list[Arm]:
    """Baselines first, and the arms of a sweep together. Numbers ascend, and other values stand as given."""

    given = {key: [arm.values[key] for arm in arms] for key in arms[0].values}

    def position(arm: Arm) -> list[tuple[int, float]]:
        return [(1, value) if is_number(value) else (0, given[key].index(value)) for key, value in arm.values.items()]

    origins = [arm.results[0].origin if len(given) > 1 else "" for arm in arms]  # of compared runs and sweeps
    first_of_origin = {arm: origins.index(origin) for arm, origin in zip(arms, origins)}
    return sorted(arms, key=lambda arm: (not arm.is_baseline, first_of_origin[arm], position(arm)))


def _fits(legend: str) -> bool:
    """On a few lines of a plot. A name cut short could lose the part that differs."""
    return len(legend) <= 2 * _LONGEST_LEGEND and all(len(word) <= _LONGEST_LEGEND for word in legend.split())


def _group_arms(results: list[Result]) -> list[Arm]:
    grouped: dict[str, Arm] = {}
    for result in results:
        values = {key: value for key, value in result.values.items() if key != "seed"}
        identity = repr([values, result.label, result.data if result.origin else ""])
        grouped.setdefault(identity, Arm(values, [])).results.append(result)
    arms = _in_natural_order(list(grouped.values()))
    legends = short_names([arm.name for arm in arms])
    numbered = len(arms) > 1 and (len(set(legends)) < len(arms) or max(map(len, legends)) > _LONGEST_LEGEND)
    for place, (arm, legend) in enumerate(zip(arms, legends)):
        arm.place, arm.legend = place, legend
        if numbered:
            arm.number = f"#{place + 1} "
            arm.legend = arm.number + legend if _fits(legend) else arm.number.strip()
    return arms


@dataclass(frozen=True)
class Change:
    """Two arms that differ in one swept key."""

    key: str
    before: Arm
    after: Arm

    def had_no_effect(self, metric: str) -> bool:
        """The same seeds gave the same losses and scores, as when the method does not read the setting."""

        def losses(arm: Arm) -> dict[int, list[float]]:
            return {result.seed: [row["loss"] for row in result.rows if "loss" in row] for result in arm.finished}

        return self.before.by_seed(metric) == self.after.by_seed(metric) and losses(self.before) == losses(self.after)

    def side_effects(self) -> dict[str, tuple[float, float]]:
        """Other causes of a gain whose means differ by more than 5%. A method without a store has age 0."""
        means = {name: (self.before.mean(key), self.after.mean(key)) for name, key in _RIVAL_CAUSES.items()}
        return {name: pair for name, pair in means.items() if not math.isclose(*pair, rel_tol=0.05)}


def _ranking_score(results: list[Result], named: str | None) -> str:
    measured = [{*result.summary, *(result.rows[0] if result.rows else ())} for result in results]
    names = ranking_scores([result.config for result in results if result.config], set().union(*measured), named)
    if names and results[0].origin:  # runs that were not planned together: the first that most of them have
        return max(names, key=lambda name: sum(name in own for own in measured))
    return names[0] if names else ""


class Study:
    """A run, a sweep or a comparison. `metric` names the score that ranks it, and is empty if none was measured."""

    def __init__(self, results: list[Result], named_metric: str | None = None) -> None:
        self.results, self.named_metric = results, named_metric
        self.metric = _ranking_score(results, named_metric)
        self.arms = _group_arms(results)
        self.is_comparison = bool(results[0].origin)

    @staticmethod
    def read(path: Path) -> "Study":
        return Study(read_results(path), read_manifest(path).get("metric"))

    @property
    def score(self) -> Score:
        return known_scores()[self.metric]

    @cached_property
    def scored(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.by_seed(self.metric)]

    def best_first(self, arms: list[Arm]) -> list[Arm]:
        sign = self.score.sign
        return sorted(arms, key=lambda arm: -sign * arm.mean(self.metric))

    @cached_property
    def rankings(self) -> list[list[Arm]]:
        """Groups that can fairly be compared. On validation the best leads; on test, the one that was given first."""
        groups = defaultdict(list)
        for arm in sorted(self.scored, key=lambda arm: (not arm.can_be_chosen, arm.uses_labels)):
            groups[arm.scored_on, arm.uses_labels].append(arm)
        given = [result.folder.path for result in self.results]
        return [
            self.best_first(arms)
            if arms[0].can_be_chosen
            else sorted(arms, key=lambda arm: given.index(arm.results[0].folder.path))
            for arms in groups.values()
        ]

    @property
    def chosen(self) -> list[Arm]:
        """The best on validation: one without labels and one with, where the sweep has both."""
        return [best for best, *_ in self.rankings if best.can_be_chosen]

    @cached_property
    def comparisons(self) -> int:
        """Every pair counts, since the best is picked after the scores are seen."""
        return sum(math.comb(count, 2) for count in Counter(arm.scored_on for arm in self.scored).values())

    def sampling_margin(self, scored_on: str) -> float | None:
        """Of the leading score on this split, or of the next if its runs did not record the split's size."""
        arms = (arm for ranking in self.rankings for arm in ranking if arm.scored_on == scored_on)
        return next(filter(None, (sampling_margin(arm.scores(self.metric), self.metric) for arm in arms)), None)

    def difference(self, first: Arm, second: Arm) -> Difference:
        """Both are scored on the same split, so a run that did not record its size takes the other's."""
        one, other = first.scores(self.metric), second.scores(self.metric)
        one = replace(one, samples=one.samples or other.samples)
        other = replace(other, samples=other.samples or one.samples)
        return difference([(one, other)], self.metric, self.comparisons)

    @cached_property
    def changes(self) -> list[Change]:
        found = []
        for key in self.arms[0].values:
            lines = defaultdict(list)
            for arm in self.scored:
                if not arm.is_baseline:
                    lines[repr(arm.without(key)), arm.scored_on].append(arm)
            for line in lines.values():
                pairs = combinations(line, 2) if len(line) <= _ALL_PAIRS_UP_TO else pairwise(line)
                found += [Change(key, *pair) for pair in pairs]
        return found

    def with_test_scores(self) -> "Study":
        """Adds `test_<name>` to the summaries of the chosen trials. Those of an earlier choice stay out of sight."""
        tested = [arm for arm in self.chosen if all(result.test_scores for result in arm.finished)]
        added = {
            result.folder.path: {f"test_{name}": score for name, score in (result.test_scores or {}).items()}
            for arm in tested
            for result in arm.finished
        }
        results = [replace(one, summary=one.summary | added.get(one.folder.path, {})) for one in self.results]
        return Study(results, self.named_metric)
