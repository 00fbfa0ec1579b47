"""Whether a difference in scores is more than noise. Every verdict of a report or an ablation is made here.

There are two kinds of noise: another seed trains another encoder, and other held-out samples would score the same
encoder differently. Each has its own margin, and they are added in quadrature. That holds its level whatever the
ratio of the variances (Banerjee, 1960), where Welch's approximation does not with two or three seeds.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean, stdev

from scipy.special import ndtri, stdtrit

from moco.runs.scores import known_scores

_INTERVAL_RATE = 0.05
_VERDICT_RATE = 0.04  # for a whole sweep. It stays under 5% although seeds are not quite normal.
_TIE = 1e-4  # a deviation this small is rounding


class Verdict(StrEnum):
    DIFFERENT = "beyond noise"
    UNCONFIRMED = "outside its interval, but may be chance"
    SEEDS_ONLY = "beyond seed noise, but the noise of the scored samples is unknown"
    WITHIN_NOISE = "within noise"
    ONE_SEED = "one seed cannot tell this from noise"
    TIED = "the seeds tie and the noise of the scored samples is unknown"


@dataclass(frozen=True)
class Scores:
    """One score of one setting."""

    by_seed: Mapping[int, float]
    samples: int | None = None  # the independent ones in the scored split, if that was recorded
    trained: bool = True  # published weights have no seed noise

    @property
    def mean(self) -> float:
        return fmean(self.by_seed.values())


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None  # half of the 95% interval

    @staticmethod
    def over_seeds(values: Sequence[float]) -> "Estimate":
        """Seeds that tie have no interval: scores move in whole samples, so they can tie by chance."""
        varies = len(values) > 1 and stdev(values) > _TIE
        return Estimate(fmean(values), _seed_margin(values, _INTERVAL_RATE) if varies else None)

    def __format__(self, sign: str) -> str:
        mean = f"{self.mean:{sign}.2f}"
        return mean if self.margin is None else f"{mean} ± {self.margin:.2f}"

    def __str__(self) -> str:
        return format(self)


@dataclass(frozen=True)
class Difference(Estimate):
    verdict: Verdict


def _seed_margin(values: Sequence[float], error_rate: float) -> float:
    count = len(values)
    return float(stdtrit(count - 1, 1 - error_rate / 2)) * stdev(values) / math.sqrt(count)


def sampling_margin(scores: Scores, metric: str, error_rate: float = _INTERVAL_RATE) -> float | None:
    """How far other held-out samples could move this score. More seeds do not shrink it: they score the same ones."""
    score = known_scores()[metric]
    if not scores.samples or not score.percent:
        return None
    count = min(scores.samples, score.most_samples or scores.samples)
    share = min(1, abs(scores.mean) / 100)
    if metric == "spearman":  # Bonett and Wright, 2000
        variance = (1 - share**2) ** 2 * (1 + share**2 / 2) / max(1, count - 3)
    else:  # No mean of values from 0 to 1 varies more than a binomial. Two more samples keep 100% uncertain.
        share = (share * count + 1) / (count + 2)
        variance = share * (1 - share) / (count + 2)
    return 100 * float(ndtri(1 - error_rate / 2)) * math.sqrt(variance)


def _seed_terms(pairs: Sequence[tuple[Scores, Scores]]) -> list[list[float]]:
    """Independent terms of the sum, each with a value for each seed.

    A seed fixes the initial weights and the batches, so where all have the same seeds the sum is taken seed by seed.
    """
    signed = [(sign, scores.by_seed) for pair in pairs for sign, scores in zip((1, -1), pair) if scores.trained]
    seeds = {frozenset(by_seed) for _, by_seed in signed}
    if len(seeds) == 1:
        return [[sum(sign * by_seed[seed] for sign, by_seed in signed) for seed in seeds.pop()]]
    return [list(by_seed.values()) for _, by_seed in signed]


def difference(pairs: Sequence[tuple[Scores, Scores]], metric: str, comparisons: int = 1) -> Difference:
    """The sum of `first − second` over the pairs, as one of `comparisons` that a reader could pick from.

    The margin is this difference's own. The verdict shares the error rate among all comparisons (Bonferroni).
    """
    gap = sum(first.mean - second.mean for first, second in pairs)
    terms = _seed_terms(pairs)
    if any(len(values) < 2 for values in terms):
        return Difference(gap, None, Verdict.ONE_SEED)
    sides = [scores for pair in pairs for scores in pair]
    counted = all(sampling_margin(scores, metric) is not None for scores in sides)

    def margin(error_rate: float) -> float:
        of_seeds = [_seed_margin(values, error_rate) for values in terms]
        of_samples = [sampling_margin(scores, metric, error_rate) or 0 for scores in sides]
        return math.hypot(*of_seeds, *of_samples)

    own = margin(_INTERVAL_RATE)
    if not counted and all(stdev(values) <= _TIE for values in terms):
        return Difference(gap, None, Verdict.TIED)
    if abs(gap) <= own:
        return Difference(gap, own, Verdict.WITHIN_NOISE)
    if abs(gap) <= margin(_VERDICT_RATE / comparisons):
        return Difference(gap, own, Verdict.UNCONFIRMED)
    return Difference(gap, own, Verdict.DIFFERENT if counted else Verdict.SEEDS_ONLY)
