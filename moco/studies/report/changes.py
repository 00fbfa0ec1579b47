"""Pairs of arms that differ in one swept key: what the change did, and what else moved with it."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations, pairwise

from moco.studies.report.compare import Arm

_ALL_PAIRS_UP_TO = 8  # values of one key; more are compared with their neighbours only
_RIVAL_CAUSES = {"negatives": "negatives", "age": "age", "encodings": "encodings_per_sample", "steps": "steps"}


def _losses(arm: Arm) -> dict[int, list[float]]:
    finished = (result for result in arm.results if result.summary)
    return {r.config.seed: [row["loss"] for row in r.rows if "loss" in row] for r in finished if r.config}


@dataclass(frozen=True)
class Change:
    key: str
    before: Arm
    after: Arm

    def is_idle(self, metric: str) -> bool:
        """The same seeds gave the same losses and scores, as when the method does not read the setting."""
        return self.before.by_seed(metric) == self.after.by_seed(metric) and _losses(self.before) == _losses(self.after)

    def side_effects(self) -> dict[str, tuple[float, float]]:
        """Other causes of a gain whose means differ by more than 5%. A method without a store has age 0."""
        means = {name: (self.before.mean(key), self.after.mean(key)) for name, key in _RIVAL_CAUSES.items()}
        return {name: pair for name, pair in means.items() if not math.isclose(*pair, rel_tol=0.05)}


def changes(arms: list[Arm], metric: str) -> list[Change]:
    """In the order of the grid, among the arms that have a score on the same data and split."""
    found = []
    for key in arms[0].values:
        lines = defaultdict(list)
        for arm in arms:
            if arm.by_seed(metric) and not arm.is_baseline:
                lines[repr(arm.without(key)), arm.exam].append(arm)
        for line in lines.values():
            pairs = combinations(line, 2) if len(line) <= _ALL_PAIRS_UP_TO else pairwise(line)
            found += [Change(key, *pair) for pair in pairs]
    return found
