"""The key encoder, and its pass over a shuffled batch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from moco.distributed.collectives import gather
from moco.methods.batch import Batch
from moco.models.encoder import Encoder
from moco.system.device import beside

Riders = tuple[Tensor, np.ndarray]  # stored views to encode again, and their seeds


class Keys(NamedTuple):
    """Of the global batch, for each key view."""

    ordered: dict[int, Tensor]  # as the batch is
    shuffled: dict[int, Tensor]  # as they were encoded, so that BatchNorm's groups are consecutive
    riders: Tensor | None  # this rank's


class KeyEncoder(nn.Module):
    """The momentum copy of a query encoder. At momentum 0 that is the query encoder itself, so none is made."""

    def __init__(self, query_encoder: Encoder, momentum: float) -> None:
        super().__init__()
        self.momentum, self.copy = momentum, query_encoder.momentum_copy() if momentum else None
        self._leader = (query_encoder,)  # in a tuple, to stay out of this module's state

    @property
    def encoder(self) -> Encoder:
        return self._leader[0] if self.copy is None else self.copy

    @torch.no_grad()
    def _encode(self, batch: Batch, view: int, riders: Riders | None) -> Tensor:
        inputs, seeds, extra = batch.key_views[view], batch.seeds(view, shuffled=True), 0
        if riders is not None:
            inputs, seeds, extra = torch.cat([inputs, riders[0]]), np.concatenate([seeds, riders[1]]), len(riders[0])
        return self.encoder(inputs, seeds, view, track=self.copy is not None, riders=extra)

    def forward(self, batch: Batch, riders: Riders | None = None) -> Callable[[], Keys]:
        """Start on the keys, without gradient. Call the result to get them: on a GPU, work until then overlaps."""
        views, each = list(batch.key_views), batch.mine.stop - batch.mine.start
        encoding = beside(
            lambda: {view: self._encode(batch, view, riders if view == views[0] else None) for view in views},
            batch.ids.device,
            overlap=each >= self.encoder.group_size,  # or else both passes would exchange statistics at once
        )

        def finish() -> Keys:
            encoded = encoding()
            shuffled = {view: gather(encoded[view][:each]) for view in views}
            ordered = {view: shuffled[view][batch.unshuffle[view]] for view in views}
            return Keys(ordered, shuffled, None if riders is None else encoded[views[0]][each:])

        return finish

    def follow(self) -> None:
        if self.copy is not None:
            self.copy.follow(self._leader[0], 1 - self.momentum)
