"""What the trainer asks of an objective, and the steps that objectives share."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moco.config.schema import Config
from moco.data.batches import Batch, Batches
from moco.device import upload
from moco.distributed.collectives import gather, shuffle
from moco.methods.contrast import Contrast
from moco.methods.tally import Metrics
from moco.models.encoder import Encoder


@dataclass
class Outcome:
    loss: Tensor  # this rank's; the mean over ranks is the batch's
    metrics: Metrics = field(default_factory=dict)  # needed only where `batch.logged`; averaged over ranks
    stored: Any = None  # whatever `after_step` needs


class Method(nn.Module):
    view_count = 2

    def __init__(self, config: Config, encoder: Encoder, batches: Batches) -> None:
        super().__init__()
        self.config, self.settings, self.encoder, self.batches = config, config.method, encoder, batches
        self.contrast = Contrast(config, batches.device)

    @property
    def passes(self) -> int:
        """Forward passes of an encoder for each sample of a batch."""
        return self.view_count * (1 + self.settings.symmetric)

    def forward(self, batch: Batch) -> Outcome:
        raise NotImplementedError

    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        """Runs after the optimiser step."""

    def measures(self, step: int) -> bool:
        """Whether this step yields metrics that must be logged whatever `train.log_every` is."""
        return False

    def encode(self, batch: Batch, view: int) -> Tensor:
        """This rank's projections of one view, with gradient."""
        return self.encoder(batch.views[view], batch.seeds[view][batch.mine], view)


class KeyEncoder(nn.Module):
    """The momentum copy of a query encoder. At momentum 0 that is the query encoder itself, so none is made."""

    def __init__(self, query_encoder: Encoder, momentum: float) -> None:
        super().__init__()
        self.copy = query_encoder.momentum_copy() if momentum else None
        self._leader = (query_encoder,)  # in a tuple, to stay out of this module's state

    @property
    def encoder(self) -> Encoder:
        return self.copy or self._leader[0]

    @torch.no_grad()
    def forward(self, batch: Batch, view: int, order: np.ndarray) -> Tensor:
        """Keys of the global batch in `order`, which decides their BatchNorm groups."""
        inputs, seeds = shuffle(batch.views[view], order), batch.seeds[view][order[batch.mine]]
        return gather(self.encoder(inputs, seeds, view, track=self.copy is not None))

    def follow(self, momentum: float) -> None:
        if self.copy is not None:
            self.copy.follow(self._leader[0], momentum)


def unshuffle(keys: Tensor, order: np.ndarray) -> Tensor:
    return keys[upload(np.argsort(order), keys.device)]
