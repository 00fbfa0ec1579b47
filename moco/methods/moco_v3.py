"""MoCo v3: a predictor, a rising momentum, and the batch's keys as negatives."""

import math

import torch

from moco.config.schema import Config
from moco.data.batches import Batch, Batches
from moco.distributed.collectives import gather
from moco.methods.contrast import combine
from moco.methods.method import Method, Outcome
from moco.methods.pairs import pick_own
from moco.models.encoder import Encoder


class MoCoV3(Method):
    passes = 4

    def __init__(self, config: Config, encoder: Encoder, batches: Batches) -> None:
        super().__init__(config, encoder, batches)
        self.key_encoder = encoder.momentum_copy()

    def momentum(self, step: int) -> float:
        return 1 - (1 - self.settings.momentum) * (1 + math.cos(math.pi * step / self.batches.order.steps)) / 2

    def forward(self, batch: Batch) -> Outcome:
        queries = [self.encode(batch, view) for view in (0, 1)]
        with torch.no_grad():
            keys = [gather(self.key_encoder(batch.views[v], batch.seeds[v][batch.mine], v)) for v in (1, 0)]
        terms = [pick_own(self, batch, q, k) for q, k in zip(queries, keys)]
        return Outcome(*combine(terms, 2 * self.settings.temperature * self.settings.loss_scale, queries[0], batch))

    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        self.key_encoder.follow(self.encoder, self.momentum(batch.step + 1))
