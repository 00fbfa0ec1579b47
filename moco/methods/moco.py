"""Momentum contrast: queries against their keys and a queue of earlier keys."""

from torch import Tensor

from moco.config.schema import Config
from moco.data.batches import Batch, Batches
from moco.methods.contrast import Candidates, Term, combine
from moco.methods.method import KeyEncoder, Method, Outcome, unshuffle
from moco.methods.store import Store
from moco.methods.stored_losses import STORED_LOSSES
from moco.models.encoder import Encoder


class MoCo(Method):
    """The loss is InfoNCE, SupCon or CPL. With negatives.strategy=batch, the batch's keys replace the queue."""

    def __init__(self, config: Config, encoder: Encoder, batches: Batches) -> None:
        super().__init__(config, encoder, batches)
        self.key_encoder = KeyEncoder(encoder, config.method.momentum)
        self.store = Store(config, self.key_encoder.encoder, batches) if config.stores_features else None
        self.directions = [(0, 1), (1, 0)] if config.method.symmetric else [(0, 1)]  # (query view, key view)

    def forward(self, batch: Batch) -> Outcome:
        queries = [self.encode(batch, view) for view, _ in self.directions]  # each (B, D)
        orders = {view: self.batches.shuffle(batch.step, view) for _, view in self.directions}
        shuffled = {view: self.key_encoder(batch, view, order) for view, order in orders.items()}  # no gradient
        keys = [unshuffle(shuffled[view], order) for view, order in orders.items()]
        staleness = self.store.maintain(batch, queries[0], keys[0]) if self.store else {}
        terms = [self._term(batch, q, k) for q, k in zip(queries, keys)]
        loss, metrics = combine(terms, self.settings.loss_scale, queries[0], batch)
        return Outcome(loss, metrics | staleness, [(shuffled[view], view, orders[view]) for view in sorted(orders)])

    def _term(self, batch: Batch, queries: Tensor, keys: Tensor) -> Term:
        if self.store is None:
            return self.contrast.info_nce(batch, queries, keys[batch.mine], Candidates(keys, batch.tags), mask_own=True)
        return STORED_LOSSES[self.settings.name](
            self, batch, queries, keys[batch.mine], self.store.candidates(batch.step)
        )

    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        self.key_encoder.follow(self.settings.momentum)
        if self.store:
            for keys, view, order in outcome.stored:
                self.store.add(keys, batch, view, order)

    def measures(self, step: int) -> bool:
        return self.store is not None and self.store.measures(step)
