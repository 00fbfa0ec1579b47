"""WAVE++'s loss: a sample against the encoded descriptions of every class seen so far."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from moco.data.draws import Stream, hashed
from moco.losses.labelled import description_loss
from moco.losses.selection import Tags
from moco.methods.batch import Batch
from moco.methods.contrast import Contrast
from moco.methods.method import Method, Outcome
from moco.models.encoder import Encoder

Described = Callable[[int], tuple[Tensor, Tensor]]  # for a step, the texts of the classes so far and their labels


class Descriptions(Method):
    views = (0,)

    def __init__(self, encoder: Encoder, contrast: Contrast, temperature: float, described: Described) -> None:
        super().__init__(encoder, contrast)
        self.temperature, self.described = temperature, described

    def forward(self, batch: Batch) -> Outcome:
        queries, (texts, labels) = self.encode(batch, 0), self.described(batch.plan.step)
        seeds = hashed(self.contrast.seed, Stream.DESCRIPTIONS, batch.plan.step, np.arange(len(texts)))
        features = self.encoder(texts, seeds)  # every rank encodes them all
        candidates = self.contrast.candidates(batch, features, Tags.of(features, labels=labels))
        loss = description_loss(queries, candidates.queries.labels, candidates, temperature=self.temperature)
        return self.outcome(batch, loss, queries)
