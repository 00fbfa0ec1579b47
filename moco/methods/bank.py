"""A memory bank: one stored feature for each sample, written by the query encoder. There is no key encoder."""

from moco.distributed.collectives import gather
from moco.methods.batch import Batch
from moco.methods.contrast import Contrast
from moco.methods.method import Cover, Loss, Outcome
from moco.methods.negatives import StoreMethod
from moco.methods.store import Store
from moco.models.encoder import Encoder


class Bank(StoreMethod):
    """Without labels, a query's positive is its sample's own stored row."""

    views = (0,)
    store: Store

    def __init__(self, encoder: Encoder, contrast: Contrast, loss: Loss, store: Store, labelled: bool) -> None:
        super().__init__(encoder, contrast)
        self.loss, self.store, self.labelled = loss, store, labelled

    def begin(self, step: int, cover: Cover) -> None:
        self.store.fill(cover, encoded=step - 1)

    def forward(self, batch: Batch) -> Outcome:
        queries = self.encode(batch, 0)  # (B, D)
        staleness = self.store.maintain(batch, queries, keys=None)
        own = None if self.labelled else self.store.bucket.features[batch.planned["placement"]["slots"][batch.mine]]
        loss = self.loss(queries, own, self.store.candidates(batch, None, mask_own=not self.labelled))
        return self.outcome(batch, loss, queries, staleness, queries.detach())

    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        self.store.add(batch, {0: gather(outcome.stored)})
