"""MoCo v3: a predictor, a rising momentum, and the batch's keys as negatives."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.data.plan import Plan
from moco.distributed.collectives import gather
from moco.losses.in_batch import moco_v3_loss
from moco.methods.batch import Batch
from moco.methods.contrast import Contrast
from moco.methods.method import Method, Outcome
from moco.models.encoder import Encoder
from moco.system.device import beside


class MoCoV3(Method):
    def __init__(self, encoder: Encoder, contrast: Contrast, temperature: float, momentum: float, steps: int) -> None:
        super().__init__(encoder, contrast)
        self.key_encoder = encoder.momentum_copy()
        self.temperature, self.first_momentum, self.steps = temperature, momentum, steps

    def momentum(self, step: int) -> float:
        return 1 - (1 - self.first_momentum) * (1 + math.cos(math.pi * step / self.steps)) / 2

    def plan(self, plan: Plan) -> dict[str, Any]:
        return super().plan(plan) | {"pull": np.array(1 - self.momentum(plan.step + 1), dtype=np.float32)}

    @torch.no_grad()
    def _keys(self, batch: Batch) -> dict[int, Tensor]:
        return {view: self.key_encoder(batch.views[view], batch.seeds(view), view) for view in (1, 0)}

    def forward(self, batch: Batch) -> Outcome:
        key_pass = beside(lambda: self._keys(batch), batch.ids.device, len(batch.views[0]) >= self.encoder.group_size)
        queries = self.encode(batch, 0), self.encode(batch, 1)
        keys = key_pass()
        everyone = self.in_batch(batch, gather(keys[0])), self.in_batch(batch, gather(keys[1]))
        return self.outcome(batch, moco_v3_loss(queries, everyone, self.temperature), queries[0])

    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        self.key_encoder.follow(self.encoder, batch.planned["pull"])
