"""Metric learning: one labelled view of each sample, against the batch and a store, or against class vectors."""

import torch
from torch import nn

from moco.distributed.collectives import gather
from moco.losses.candidates import Tags
from moco.losses.labelled import cosface
from moco.losses.logits import unit
from moco.methods.batch import Batch, Contrast
from moco.methods.method import Loss, Method, Outcome
from moco.methods.moco import KeyEncoder
from moco.methods.store import QueueStore, Store
from moco.models.encoder import Encoder

_FIRST_SCALE = 0.01  # of class vectors. They are normalised, so short ones turn quickly at the encoder's learning rate.


class CrossBatchMemory(Method):
    """XBM (Wang et al., 2020): the loss within the batch, plus the same loss against the store.

    The second term meets the batch's keys too. Without them, a sample whose class is not stored would have no positive,
    and a softmax would leave it out.

    The store is filled with the step's own features, at no cost, or by a momentum encoder from the same view.
    """

    views = (0,)

    def __init__(self, encoder: Encoder, contrast: Contrast, loss: Loss, key_encoder: KeyEncoder, store: Store) -> None:
        super().__init__(encoder, contrast)
        self.loss = loss
        self.store = store if isinstance(store, QueueStore) else None
        self.key_encoder = key_encoder if self.store and key_encoder.momentum else None
        self.key_views = (0,) if self.key_encoder else ()

    def forward(self, batch: Batch) -> Outcome:
        if self.key_encoder:
            self.key_encoder.start(batch, self.store)
        queries = self.encode(batch, view=0)  # (B, D)
        features = gather(queries)  # (N, D), with gradient
        loss = self.loss(queries, None, self.in_batch(batch, features))
        if self.store is None:
            return Outcome(loss)
        keys = self.key_encoder(batch, view=0) if self.key_encoder else batch.own_rows(features.detach())
        stored = self.store.negatives(batch, queries, keys)
        if self.store.has_started(batch):
            loss = loss + self.loss(queries, None, stored)
        return Outcome(loss, stored=keys)

    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        if self.key_encoder:
            self.key_encoder.momentum_update()
        if self.store:
            self.store.enqueue(batch, outcome.stored)


class ClassVectors(Method):
    """Each sample against one learnt vector, or proxy, for each class."""

    views = (0,)

    def __init__(
        self,
        encoder: Encoder,
        contrast: Contrast,
        classes: int,
        temperature: float,
        margin: float,
        device: torch.device,
    ) -> None:
        super().__init__(encoder, contrast)
        self.temperature, self.margin = temperature, margin
        self.vectors = nn.Parameter((_FIRST_SCALE * torch.randn(classes, encoder.dim)).to(device))

    def forward(self, batch: Batch) -> Outcome:
        queries, vectors = self.encode(batch, view=0), unit(self.vectors)  # (B, D), (C, D)
        classes = self.contrast.candidates(batch, vectors, Tags.of(vectors))
        return Outcome(cosface(queries, classes.queries.labels, classes, self.temperature, self.margin))
