"""Momentum contrast: queries against their keys and a queue of earlier keys."""

from moco.errors import MocoError
from moco.methods.batch import Batch
from moco.methods.contrast import Contrast
from moco.methods.keys import KeyEncoder
from moco.methods.method import Loss, Outcome
from moco.methods.negatives import Negatives, StoreMethod
from moco.models.encoder import Encoder


class MoCo(StoreMethod):
    """The loss, the key encoder and the negatives are independent.

    `loss` is InfoNCE, SupCon or CPL. `store` is a queue, or the batch's own keys. With `symmetric` the views swap too,
    and `swapped` gives that direction other negatives, as two towers need.
    """

    def __init__(
        self,
        encoder: Encoder,
        contrast: Contrast,
        loss: Loss,
        key_encoder: KeyEncoder,
        store: Negatives,
        symmetric: bool = False,
        swapped: Negatives | None = None,
    ) -> None:
        super().__init__(encoder, contrast)
        self.loss, self.key_encoder, self.store, self.swapped = loss, key_encoder, store, swapped
        self.views, self.key_views = ((0, 1), (1, 0)) if symmetric else ((0,), (1,))

    def forward(self, batch: Batch) -> Outcome:
        key_pass = self.key_encoder(batch, self.store.riders(batch))  # overlaps the next line on a GPU
        queries = [self.encode(batch, view) for view in self.views]  # each (B, D)
        keys, shuffled, riders = key_pass()  # each (N, D), of all ranks; no gradient
        staleness = self.store.maintain(batch, queries[0], keys[1], riders)
        loss = self.loss(queries[0], keys[1][batch.mine], self.store.candidates(batch, keys[1]))
        if len(queries) == 2:
            negatives = self.swapped or self.store
            loss = loss + self.loss(queries[1], keys[0][batch.mine], negatives.candidates(batch, keys[0]))
        return self.outcome(batch, loss, queries[0], staleness, shuffled)

    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        if outcome.stored is None:
            raise MocoError("A subclass of MoCo must pass the `stored` of MoCo's Outcome on: it holds the keys.")
        self.key_encoder.follow()
        self.store.add(batch, outcome.stored)
