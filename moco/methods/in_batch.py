"""Methods with neither a key encoder nor a store: SimCLR, SupCon as published, and WAVE++'s label descriptions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.data.draws import Stream, hashed
from moco.distributed.collectives import gather
from moco.losses.candidates import Candidates, Tags
from moco.losses.in_batch import nt_xent
from moco.losses.labelled import description_loss
from moco.methods.batch import Batch, Contrast
from moco.methods.method import Loss, Method, Outcome
from moco.models.encoder import Encoder

Described = Callable[[int], tuple[Tensor, Tensor]]  # for a step, the texts of the classes so far and their labels


class TwoViews(Method):
    """Both views of the batch are anchors and candidates, with gradient through both."""

    candidates_per_sample = 2

    def __init__(self, encoder: Encoder, contrast: Contrast, loss: Loss) -> None:
        super().__init__(encoder, contrast)
        self.loss = loss

    def forward(self, batch: Batch) -> Outcome:
        first, second = self.encode(batch, 0), self.encode(batch, 1)  # each (B, D)
        features = torch.cat([gather(first), gather(second)])  # (2N, D)
        own = torch.arange(len(features), device=first.device).view(2, -1)[:, batch.mine].flatten()
        tags = batch.tags[batch.mine]
        candidates = self.in_batch(batch, features, batch.tags + batch.tags, queries=tags + tags, own=own)
        return Outcome(self.loss(torch.cat([first, second]), None, candidates))


class SimCLR(TwoViews):
    def __init__(self, encoder: Encoder, contrast: Contrast, temperature: float) -> None:
        def loss(anchors: Tensor, keys: Any, candidates: Candidates) -> Tensor:
            half = len(anchors) // 2
            return nt_xent(anchors[:half], anchors[half:], temperature, candidates)

        super().__init__(encoder, contrast, loss)


class Descriptions(Method):
    """Each sample against the encoded descriptions of every class seen so far."""

    views = (0,)

    def __init__(self, encoder: Encoder, contrast: Contrast, temperature: float, described: Described) -> None:
        super().__init__(encoder, contrast)
        self.temperature, self.described = temperature, described

    def forward(self, batch: Batch) -> Outcome:
        queries = self.encode(batch, 0)
        texts, labels = self.described(batch.plan.step)
        seeds = hashed(self.contrast.seed, Stream.DESCRIPTIONS, batch.plan.step, np.arange(len(texts)))
        features = self.encoder(texts, seeds)  # every rank encodes them all
        candidates = self.contrast.candidates(batch, features, Tags.of(features, labels=labels))
        return Outcome(description_loss(queries, candidates.queries.labels, candidates, temperature=self.temperature))
