"""Policies that encode stored entries again."""

from dataclasses import dataclass

import numpy as np
import torch

from moco.losses.logits import precise
from moco.losses.tiles import row_blocks
from moco.memory.bucket import FeatureBucket
from moco.memory.policies.policy import Policy
from moco.memory.staleness import Present
from moco.private import dot_rows


class Full(Policy):
    """Every negative: the reference for no staleness."""

    def refresh(self, bucket: FeatureBucket, present: Present) -> int:
        return bucket.refresh(np.arange(bucket.counted.start, bucket.counted.stop), present.encode, present.step)


@dataclass
class Oldest(Policy):
    """The groups encoded longest ago."""

    budget: int = 256

    def refresh(self, bucket: FeatureBucket, present: Present) -> int:
        entries = bucket.entries[bucket.counted]
        # Of equally old groups, the newest arrivals will stay longest.
        stalest = bucket.counted.start + np.lexsort((-entries.cohorts(), entries.encoded.numpy()))
        slots = bucket.first_groups(stalest, self.budget // bucket.group_size)
        return bucket.refresh(slots, present.encode, present.step)


@dataclass
class Hardest(Policy):
    """The groups with most softmax weight for this step's queries. Choosing them waits for the device."""

    budget: int = 256

    def refresh(self, bucket: FeatureBucket, present: Present) -> int:
        stored = bucket.features[bucket.counted]
        if not len(stored):
            return 0
        queries = precise(present.queries.detach()) / present.temperature
        weight = torch.zeros_like(stored[:, 0])
        for rows in row_blocks(len(queries), len(stored)):
            weight += dot_rows(queries[rows], stored).softmax(1).sum(0)
        _, member, group = np.unique(bucket.entries[bucket.counted].cohorts(), return_index=True, return_inverse=True)
        heaviest = np.argsort(-np.bincount(group, weight.cpu().numpy()), kind="stable")
        slots = bucket.first_groups(bucket.counted.start + member[heaviest], self.budget // bucket.group_size)
        return bucket.refresh(slots, present.encode, present.step)
