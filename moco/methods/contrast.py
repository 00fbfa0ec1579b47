"""How features become a loss's candidates: the same for every method and every source of negatives."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from moco.data.draws import Stream, permutation
from moco.losses.candidates import Candidates
from moco.losses.selection import Selection, Tags
from moco.methods.batch import Batch


@dataclass(frozen=True)
class Contrast:
    selection: Selection
    scale: float = 1.0  # of the loss
    seed: int = 0
    half: bool = False
    spare: int = 0  # columns that the loss adds to the candidates

    def plan(self, step: int, count: int, width: int | None = None) -> dict[str, Any]:
        """For a random choice among `count` candidates, in `width` rows."""
        if self.selection.count is None or self.selection.mined:
            return {}
        priority = np.zeros(width or count, dtype=np.float32)
        priority[:count] = permutation(count + self.spare, self.seed, Stream.PRIORITY, step)[:count]
        return {"priority": priority}

    def candidates(self, batch: Batch, features: Tensor, tags: Tags, mask_own: bool = False, **more: Any) -> Candidates:
        """For this rank's queries. `mask_own` leaves out a query's own sample whatever the selection says."""
        return Candidates(
            features,
            tags,
            more.pop("queries", batch.tags[batch.mine]),
            selection=replace(self.selection, same_id=True) if mask_own else self.selection,
            priority=batch.planned.get("priority"),
            half=self.half,
            across_ranks=True,
            log=batch.log,
            **more,
        )
