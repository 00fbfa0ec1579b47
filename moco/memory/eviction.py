"""Which entries leave a full queue. A rule scores the stored and the arriving entries, and the highest scores leave."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from moco.distributed.collectives import broadcast
from moco.errors import MocoError
from moco.memory.bucket import Entries, FeatureBucket
from moco.memory.queue import Placement
from moco.memory.staleness import Present
from moco.system.device import upload
from moco.system.seeding import repeated

Rule = Callable[[Entries, Tensor, Present], Tensor]  # entries, oldest first, and their features (M, D) -> scores (M,)


def oldest(entries: Entries, features: Tensor, present: Present) -> Tensor:
    """MoCo's rule. Training takes its fast form, `Queue.place`, which needs no scores."""
    return present.step - entries.steps


class Eviction:
    """Applies a rule, alike on every rank. Of entries with equal scores, the oldest leaves."""

    def __init__(self, rule: Rule, name: str) -> None:
        self.rule, self.name, self._checked = rule, name, False

    @torch.no_grad()
    def place(self, bucket: FeatureBucket, arriving: Entries, keys: Tensor, present: Present) -> tuple[Placement, int]:
        """Where the `arriving` keys go, which do not all fit, and how many samples the rule has encoded."""
        stored = bucket.entries
        slots = np.lexsort((stored.columns.positions, stored.group_ids()))  # oldest first
        entries = Entries(np.concatenate([stored.table[slots], arriving.table]))
        features = torch.cat([bucket.features[upload(slots, bucket.device)], keys])
        costs = []

        def counted_encode(wanted: Entries) -> Tensor:
            costs.append(bucket.cost(wanted))
            return present.encode(wanted)

        if not self._checked:
            self._checked = True
            repeated(self.name, lambda: self._scores(entries, features.clone(), present), bucket.device)
        scores = self._scores(entries, features, replace(present, encode=counted_encode)).to(bucket.device)
        broadcast([scores])  # or else rounding could give the ranks different queues
        leaves = np.zeros(len(entries), dtype=bool)
        leaves[np.argsort(-scores.cpu().numpy(), kind="stable")[: len(entries) - bucket.size]] = True
        free = np.concatenate([np.arange(len(stored), bucket.size), slots[leaves[: len(stored)]]])
        return Placement(free, rows=np.flatnonzero(~leaves[len(stored) :])), sum(costs)

    def _scores(self, entries: Entries, features: Tensor, present: Present) -> Tensor:
        scores = self.rule(entries, features, present)
        if not isinstance(scores, Tensor | np.ndarray) or scores.shape != (len(entries),):
            found = tuple(scores.shape) if hasattr(scores, "shape") else type(scores).__name__
            raise MocoError(f"{self.name} must give one score for each entry, ({len(entries)},); it gave {found}.")
        return (scores if isinstance(scores, Tensor) else torch.from_numpy(scores.copy())).double()
