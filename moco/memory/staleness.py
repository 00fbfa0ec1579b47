"""How old stored features are, how far they have drifted, and what that does to the loss."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moco.losses.infonce import info_nce
from moco.losses.logits import spread, unit
from moco.memory.bucket import Encode, FeatureBucket
from moco.system.device import upload
from moco.system.private import dot_rows

HARD_NEGATIVES = 10
_SURVEYED = 4096  # entries looked at to find groups of every age
_EARLY_STEPS = {factor << power for factor in (2, 3) for power in range(30)}  # 2, 3, 4, 6, 8, 12, …
_GOLDEN = (5**0.5 - 1) / 2  # its multiples, modulo 1, cover the unit interval evenly


@dataclass(frozen=True)
class MeasuringSchedule:
    """Drift is measured once in `every` steps, at the last of `steps`, and more often early, when it is largest."""

    every: int  # 0: never
    steps: int
    refresh_every: int = 1
    dense_start: bool = True

    @property
    def count(self) -> int:
        """About how many measurements the run has."""
        early = sum(step < min(self.every, self.steps) for step in _EARLY_STEPS) if self.dense_start else 0
        return early + -(-self.steps // self.every) if self.every else 0

    def due(self, step: int) -> bool:
        if not self.every:
            return False
        done = step + 1
        period = -(-done // self.every)
        # Drift rises between refreshes. A fixed rhythm could always meet it at its lowest, or at its highest.
        early_by = int(period * _GOLDEN % 1 * min(self.refresh_every, self.every))
        is_early = self.dense_start and done < self.every and done in _EARLY_STEPS
        return is_early or done in (period * self.every - early_by, self.steps)


@dataclass(frozen=True)
class Present:
    """The state of training that stored features are measured against, or brought up to."""

    step: int
    encode: Encode
    queries: Tensor  # (B, D), this step's
    keys: Tensor  # (B, D), their positives, from the encoder that fills the store
    temperature: float


def _octaves(ages: np.ndarray) -> np.ndarray:
    """Bins of age, each named by its upper end: 0, 1, 2, 4, 8, …"""
    return np.where(ages > 0, 2 ** np.ceil(np.log2(np.maximum(ages, 1))), 0).astype(np.int64)


def measure_age(bucket: FeatureBucket, step: int, histogram: bool = True) -> dict[str, float]:
    """Mean and largest age of the negatives, their mean residence, and the share in each bin of age."""
    entries = bucket.entries[bucket.counted]
    if not len(entries):
        return {}
    ages = step - entries.columns.encoded
    entered = np.maximum(entries.columns.steps, -1)  # a bank's first pass has steps below 0
    found = {"age": float(ages.mean()), "age_max": float(ages.max()), "residence": float(step - entered.mean())}
    if histogram:
        counts = np.bincount(ages.clip(min=0))
        bins = _octaves(np.arange(len(counts)))
        found |= {f"age_share/{b}": float(counts[bins == b].sum() / len(ages)) for b in np.unique(bins[counts > 0])}
    return found


def _gradient(present: Present, negatives: Tensor) -> Tensor:
    with torch.enable_grad():
        queries = present.queries.detach().requires_grad_()
        loss = info_nce(queries, present.keys.detach(), negatives, present.temperature)
        return torch.autograd.grad(loss, queries)[0].flatten()


def _harm(present: Present, stored: Tensor, fresh: Tensor) -> dict[str, float]:
    gradients = [unit(_gradient(present, negatives)) for negatives in (stored, fresh)]
    count = min(HARD_NEGATIVES, len(stored))
    found, wanted = (
        dot_rows(present.queries.to(stored), negatives).topk(count).indices for negatives in (stored, fresh)
    )
    return {
        "gradient_cosine": float(gradients[0] @ gradients[1]),
        "hard_negative_recall": float((wanted[:, :, None] == found[:, None]).any(2).float().mean()),
    }


def measure_drift(
    bucket: FeatureBucket,
    present: Present,
    groups: int = 8,
    extra: Callable[[np.ndarray, Tensor], dict[str, float]] | None = None,
) -> dict[str, float]:
    """Drift, spread and harm, from `groups` groups at evenly spaced quantiles of age. The bucket is unchanged.

    `extra` gives further measures from those groups' slots, ascending, and their fresh features.
    """
    counted = bucket.counted
    entries = bucket.entries[counted]
    if not len(entries):
        return {}
    survey = np.linspace(0, len(entries) - 1, min(len(entries), max(_SURVEYED, groups))).astype(np.int64)
    group_ids = entries.group_ids()
    survey = survey[np.lexsort((group_ids[survey], entries.columns.encoded[survey]))]
    picked = survey[((np.arange(groups) + 0.5) * len(survey) / groups).astype(np.int64)]
    rows = np.flatnonzero(np.isin(group_ids, group_ids[picked]))

    stored = bucket.features[upload(counted.start + rows, bucket.device)]
    fresh = bucket.encode(entries[rows], present.encode)
    drift = ((unit(stored) - unit(fresh)).square().sum(1) / 2).cpu().numpy()  # 1 − cosine, exact near 0
    bins = _octaves(present.step - entries.columns.encoded[rows])
    return {
        "drift": float(drift.mean()),
        "stored_spread": float(spread(fresh)),
        **{f"drift_at_age/{b}": float(drift[bins == b].mean()) for b in np.unique(bins)},
        **_harm(present, stored, fresh),
        **(extra(counted.start + rows, fresh) if extra else {}),
    }
