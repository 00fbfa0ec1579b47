"""Policies that encode stored entries again."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moco.losses.logits import precise
from moco.losses.tiles import by_columns, column_blocks
from moco.memory.bucket import FeatureBucket
from moco.memory.policies.policy import Choice, PlannedPolicy, Policy
from moco.memory.staleness import Present
from moco.system.private import dot_rows


class Full(Policy):
    """Every negative: the reference for no staleness."""

    def refresh(self, bucket: FeatureBucket, present: Present) -> int:
        return bucket.refresh(np.arange(bucket.counted.start, bucket.counted.stop), present.encode, present.step)


@dataclass
class Oldest(PlannedPolicy):
    """The groups encoded longest ago."""

    budget: int = 256

    def choose(self, bucket: FeatureBucket, step: int) -> Choice | None:
        entries = bucket.entries[bucket.counted]
        # Of equally old groups, the newest arrivals will stay longest.
        stalest = bucket.counted.start + np.lexsort((-entries.cohorts(), entries.columns.encoded))
        slots = bucket.first_groups(stalest, self.budget // bucket.group_size)
        if not len(slots):
            return None
        # Repeats stand in for the evicted members of a group, so that shapes stay the same.
        slots = np.resize(slots, bucket.cost(bucket.entries[slots]))
        choice = Choice(bucket.entries[slots], {"slots": slots, "step": np.array(step)})
        bucket.note_refresh(slots, step)
        return choice

    def update(self, bucket: FeatureBucket, chosen: dict[str, Tensor], fresh: Tensor, keys: Tensor) -> None:
        bucket.rewrite(chosen["slots"], fresh, chosen["step"])


@dataclass
class Hardest(Policy):
    """The groups with most softmax weight for this step's queries. Choosing them waits for the device."""

    budget: int = 256

    def refresh(self, bucket: FeatureBucket, present: Present) -> int:
        stored = bucket.features[bucket.counted]
        if not len(stored):
            return 0
        queries = precise(present.queries.detach()) / present.temperature
        log_sum = by_columns(queries, stored).log_sum[:, None]
        tiles = column_blocks(queries, len(stored))
        weight = torch.cat([dot_rows(queries, stored[tile]).sub_(log_sum).exp_().sum(0) for tile in tiles])
        _, member, group = np.unique(bucket.entries[bucket.counted].cohorts(), return_index=True, return_inverse=True)
        heaviest = np.argsort(-np.bincount(group, weight.cpu().numpy()), kind="stable")
        slots = bucket.first_groups(bucket.counted.start + member[heaviest], self.budget // bucket.group_size)
        return bucket.refresh(slots, present.encode, present.step)
