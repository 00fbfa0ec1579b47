"""Momentum contrast (He et al., 2020), and the memory bank that it replaced.

`training/step.py` calls `forward`, steps the optimiser and calls `after_step`. The queue is in `store.py`, and the loss
in `losses/infonce.py`. B is this rank's share of a batch of N, D the width of a projection, and K the queue's size.
"""

import numpy as np
import torch
from torch import Tensor, nn

from moco.distributed.collectives import gather
from moco.errors import MocoError
from moco.methods.batch import Batch, Contrast
from moco.methods.method import Loss, Method, Outcome
from moco.methods.refresh import StoredViews
from moco.methods.store import QueueStore, Store
from moco.models.encoder import Encoder
from moco.system.device import in_second_stream


class MoCo(Method):
    """`loss` is InfoNCE, SupCon, CPL or a user's. `store` is a queue, or gives the batch's other keys.

    With `symmetric` the views also swap roles. `swapped` gives that direction other negatives, as two towers need.
    """

    def __init__(
        self,
        encoder: Encoder,
        contrast: Contrast,
        loss: Loss,
        key_encoder: "KeyEncoder",
        store: Store,
        symmetric: bool = False,
        swapped: Store | None = None,
    ) -> None:
        super().__init__(encoder, contrast)
        self.loss, self.key_encoder, self.store = loss, key_encoder, store
        self.symmetric, self.swapped = symmetric, swapped
        self.views, self.key_views = ((0, 1), (1, 0)) if symmetric else ((0,), (1,))

    def forward(self, batch: Batch) -> Outcome:
        self.key_encoder.start(batch, self.store)  # only for speed: a GPU then encodes keys and queries at once
        if self.symmetric:
            return self._forward_symmetric(batch)
        queries = self.encode(batch, view=0)  # (B, D)
        keys = self.key_encoder(batch, view=1)  # (B, D), shuffled BatchNorm, no gradient
        negatives = self.store.negatives(batch, queries, keys)  # (K, D), after any refresh
        return Outcome(self.loss(queries, keys, negatives), stored=keys)

    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        if outcome.stored is None:
            raise MocoError("A subclass of MoCo must pass on the `stored` of MoCo's Outcome: it holds the keys.")
        self.key_encoder.momentum_update()
        self.store.enqueue(batch, outcome.stored)

    def _forward_symmetric(self, batch: Batch) -> Outcome:
        """The sum of both directions, each against the same old queue."""
        queries = {view: self.encode(batch, view) for view in (0, 1)}
        keys = {view: self.key_encoder(batch, view) for view in (0, 1)}
        first = self.loss(queries[0], keys[1], self.store.negatives(batch, queries[0], keys[1]))
        second = self.loss(queries[1], keys[0], (self.swapped or self.store).candidates(batch, keys[0]))
        return Outcome(first + second, stored=keys[1] if self.swapped else keys)


class KeyEncoder(nn.Module):
    """A moving average of the query encoder. At momentum 0 that is the query encoder itself, so no copy is made.

    BatchNorm works on groups of consecutive samples, and key views come shuffled. So a key shares its statistics with
    other samples than its query does, and they cannot give the positive away.
    """

    def __init__(self, query_encoder: Encoder, momentum: float) -> None:
        super().__init__()
        self.momentum, self.ever_updated = momentum, False
        self.copy = query_encoder.momentum_copy() if momentum else None
        self._query_encoder = (query_encoder,)  # in a tuple, to stay out of this module's state

    @property
    def encoder(self) -> Encoder:
        return self._query_encoder[0] if self.copy is None else self.copy

    def forward(self, batch: Batch, view: int) -> Tensor:
        """This rank's keys (B, D), back in the batch's order."""
        if view not in batch.key_views:
            raise MocoError(f"The key encoder is asked for view {view}. Add that to the method's `key_views`.")
        if self not in batch.keys:
            if self not in batch.held:
                self.start(batch)
            finish = batch.held[self]
            batch.keys[self] = self._unshuffle(batch, finish())
        return batch.keys[self][view]

    def momentum_update(self) -> None:
        """key weights = momentum · key weights + (1 − momentum) · query weights"""
        self.ever_updated = True
        if self.copy is not None:
            self.copy.momentum_update(self._query_encoder[0], self.momentum)

    def start(self, batch: Batch, store: Store | None = None) -> None:
        """Begin to encode every key view, on a GPU in a second stream.

        If `store` wants some of its entries encoded again, they are appended to the first view's pass.
        """
        first, *others = batch.key_views
        stored = None if store is None else store.views_to_refresh(batch)

        def encode() -> dict[int, Tensor]:
            return {first: self._encode(batch, first, stored)} | {view: self._encode(batch, view) for view in others}

        # Where a BatchNorm group spans ranks, the two passes must not exchange statistics at the same time.
        whole_groups = len(batch.key_views[first]) >= self.encoder.group_size
        batch.held[self] = in_second_stream(encode, batch.ids.device, overlap=whole_groups)

    @torch.no_grad()
    def _encode(self, batch: Batch, view: int, stored: StoredViews | None = None) -> Tensor:
        inputs, seeds, appended = batch.key_views[view], batch.seeds(view, shuffled=True), 0
        if stored is not None:
            inputs, seeds = torch.cat([inputs, stored.inputs]), np.concatenate([seeds, stored.seeds])
            appended = len(stored.inputs)
        return self.encoder(inputs, seeds, view, track=self.copy is not None, appended=appended)

    def _unshuffle(self, batch: Batch, encoded: dict[int, Tensor]) -> dict[int, Tensor]:
        count, keys = batch.mine.stop - batch.mine.start, {}
        for view, shuffled in encoded.items():
            keys[view] = batch.own_rows(gather(shuffled[:count])[batch.unshuffle[view]])
            if len(shuffled) > count:
                batch.refreshed = shuffled[count:]
        return keys


class MemoryBank(Method):
    """One stored feature for each sample, written by the query encoder (Wu et al., 2018). There is no key encoder.

    Without labels, a query's positive is its own sample's row.
    """

    views = (0,)

    def __init__(self, encoder: Encoder, contrast: Contrast, loss: Loss, store: QueueStore, labelled: bool) -> None:
        super().__init__(encoder, contrast)
        self.loss, self.store, self.labelled = loss, store, labelled

    def forward(self, batch: Batch) -> Outcome:
        queries = self.encode(batch, view=0)
        negatives, positives = self.store.negatives(batch, queries, keys=None), None
        if not self.labelled:
            negatives, positives = negatives.without_own_sample(), self.store.own_features(batch)
        return Outcome(self.loss(queries, positives, negatives), stored=queries.detach())

    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        self.store.enqueue(batch, outcome.stored)
