"""The one piece of code behind every verdict, against the textbook and against simulated sweeps."""

import math
from itertools import combinations

import numpy as np
import pytest
from scipy import special, stats

from moco.studies.verdicts import Estimate, Scores, Verdict, difference, sampling_margin


def gap(first, second, samples, comparisons=1, metric="knn"):
    pair = Scores(dict(enumerate(first)), samples), Scores(dict(enumerate(second)), samples)
    return difference([pair], metric, comparisons)


def test_the_interval_of_a_score_is_students_and_a_tie_has_none():
    shown = [str(Estimate.over_seeds(values)) for values in ([1, 2, 3], [1], [92, 92])]
    assert shown == ["2.00 ± 2.48", "1.00", "92.00"]


def test_one_image_of_135_in_both_seeds_is_noise():
    better, worse = [100 * right / 135 for right in (131, 132)], [100 * right / 135 for right in (130, 131)]
    found = gap(better, worse, 135)
    assert (f"{found:+}", found.verdict) == ("+0.74 ± 4.44", Verdict.WITHIN_NOISE)
    assert (gap(better, worse, None).margin, gap(better, worse, None).verdict) == (None, Verdict.TIED)


def test_with_endless_samples_the_interval_is_the_paired_t_tests():
    first, second = [60, 71, 83], [55, 67, 77]
    interval = stats.ttest_rel(first, second).confidence_interval()
    assert gap(first, second, 10**12).margin == pytest.approx((interval.high - interval.low) / 2)
    verdicts = [gap(first, second, *case).verdict for case in ((10**6, 1), (10**6, 28), (None, 1), (100, 1))]
    assert verdicts == [Verdict.DIFFERENT, Verdict.UNCONFIRMED, Verdict.SEEDS_ONLY, Verdict.WITHIN_NOISE]


def test_two_sets_of_published_weights_need_no_seeds():
    pair = Scores({0: 70}, 10_000, trained=False), Scores({0: 60}, 10_000, trained=False)
    found = difference([pair], "knn")
    assert found.verdict is Verdict.DIFFERENT and found.margin == pytest.approx(1.96 * math.sqrt(0.45), rel=1e-3)


def test_the_sampling_margin_of_a_rank_correlation_is_that_of_fresh_samples():
    pairs = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], (500, 200))
    found = [100 * stats.spearmanr(sample).statistic for sample in pairs]
    assert sampling_margin(Scores({0: np.mean(found)}, 200), "spearman") == pytest.approx(1.96 * np.std(found), rel=0.1)


def simulated_sweep(random, accuracies, seeds, samples, seed_noise):
    """A sample is right where its latent skill is below the setting's threshold.

    Of the skill's variance, half is the sample's own, a quarter goes with the setting in all its seeds, and a quarter
    with the single run. `seed_noise` moves a run's accuracy, in points.
    """
    settings = len(accuracies)
    shapes = {(1, 1, samples): 0.5, (settings, 1, samples): 0.25, (settings, seeds, samples): 0.25}
    skill = sum(math.sqrt(share) * random.standard_normal(shape, np.float32) for shape, share in shapes.items())
    of_runs = np.array(accuracies)[:, None] + seed_noise * random.standard_normal((settings, seeds))
    right = skill < special.ndtri(of_runs.clip(0, 100) / 100)[..., None]
    return [Scores(dict(enumerate((100 * runs.mean(1)).tolist())), samples) for runs in right]


def share_called_different(sweeps, accuracies, seeds, samples, seed_noise):
    """Of sweeps in which any two settings are, which covers the best against each of the others."""
    random, called = np.random.default_rng(0), 0
    for _ in range(sweeps):
        pairs = list(combinations(simulated_sweep(random, accuracies, seeds, samples, seed_noise), 2))
        called += any(difference([pair], "knn", len(pairs)).verdict is Verdict.DIFFERENT for pair in pairs)
    return called / sweeps


@pytest.mark.parametrize("seeds", [2, 3, 4, 5])
@pytest.mark.parametrize(
    ("accuracies", "samples", "seed_noise"),
    [([97, 97], 100, 0), ([50, 50], 135, 0), ([80, 80], 1000, 2), ([80] * 5, 100, 1), ([60] * 4, 1000, 5)],
)
def test_equal_settings_are_called_different_in_at_most_5_percent_of_sweeps(seeds, accuracies, samples, seed_noise):
    assert share_called_different(300, accuracies, seeds, samples, seed_noise) <= 0.05


@pytest.mark.parametrize(
    ("accuracies", "seeds", "samples"), [([80, 83], 3, 10_000), ([80, 88], 3, 1000), ([60, 85], 5, 100)]
)
def test_real_differences_are_found(accuracies, seeds, samples):
    assert share_called_different(100, accuracies, seeds, samples, seed_noise=0.3) >= 0.8
