"""Both views of the batch against each other, with gradient through both: SimCLR, and SupCon as published."""

import torch

from moco.distributed.collectives import gather
from moco.losses.in_batch import nt_xent
from moco.methods.batch import Batch
from moco.methods.contrast import Contrast
from moco.methods.method import Loss, Method, Outcome
from moco.models.encoder import Encoder


class TwoViews(Method):
    columns = 2

    def __init__(self, encoder: Encoder, contrast: Contrast, loss: Loss) -> None:
        super().__init__(encoder, contrast)
        self.loss = loss

    def forward(self, batch: Batch) -> Outcome:
        first, second = self.encode(batch, 0), self.encode(batch, 1)  # each (B, D)
        everyone, mine = torch.cat([gather(first), gather(second)]), batch.tags[batch.mine]  # (2N, D)
        own = torch.arange(len(everyone), device=first.device).view(2, -1)[:, batch.mine].flatten()
        candidates = self.contrast.candidates(batch, everyone, batch.tags + batch.tags, queries=mine + mine, own=own)
        return self.outcome(batch, self.loss(torch.cat([first, second]), None, candidates), first)


class SimCLR(TwoViews):
    def __init__(self, encoder: Encoder, contrast: Contrast, temperature: float) -> None:
        super().__init__(encoder, contrast, lambda z, _, c: nt_xent(z[: len(z) // 2], z[len(z) // 2 :], temperature, c))
