"""Each first view must pick its second out of the batch: SimCSE and multiple-negatives ranking."""

from typing import Any

import numpy as np
import torch

from moco.data.plan import Plan
from moco.distributed.collectives import gather
from moco.errors import MocoError
from moco.losses.given import against_given
from moco.losses.in_batch import in_batch
from moco.losses.selection import Tags
from moco.methods.batch import Batch
from moco.methods.contrast import Contrast
from moco.methods.method import Method, Outcome
from moco.models.encoder import Encoder


class Pairs(Method):
    """A third view is a hard negative. With `given_only`, those are the only negatives."""

    def __init__(
        self, encoder: Encoder, contrast: Contrast, temperature: float, view_count: int, given_only: bool
    ) -> None:
        super().__init__(encoder, contrast)
        if given_only and view_count < 3:
            raise MocoError("negatives.strategy=given needs data with negatives of its own (see columns.negative).")
        self.temperature, self.given_only = temperature, given_only
        self.views, self.columns = range(view_count), view_count - 1

    def plan(self, plan: Plan) -> dict[str, Any]:
        return super().plan(plan) | {"third": np.full_like(plan.content, -1) if plan.third is None else plan.third}

    def forward(self, batch: Batch) -> Outcome:
        queries, tags = self.encode(batch, 0), batch.tags
        keys = torch.cat([gather(self.encode(batch, view)) for view in self.views[1:]])
        if self.columns > 1:
            tags = tags + Tags(batch.planned["third"], torch.full_like(tags.labels, -1))
        candidates = self.in_batch(batch, keys, tags)
        if self.given_only:
            loss = against_given(queries, candidates, len(batch.ids), self.temperature)
        else:
            loss = in_batch(queries, candidates, self.temperature)
        return self.outcome(batch, loss, queries)
