"""MoCo v3: a predictor, a rising momentum, and the batch's keys as negatives."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.data.plan import Plan
from moco.distributed.collectives import gather
from moco.losses.in_batch import moco_v3_loss
from moco.methods.batch import Batch, Contrast
from moco.methods.method import Method, Outcome
from moco.models.encoder import Encoder
from moco.system.device import in_second_stream


class MoCoV3(Method):
    def __init__(self, encoder: Encoder, contrast: Contrast, temperature: float, momentum: float, steps: int) -> None:
        super().__init__(encoder, contrast)
        self.key_encoder = encoder.momentum_copy()
        self.temperature, self.first_momentum, self.steps = temperature, momentum, steps

    def momentum(self, step: int) -> float:
        return 1 - (1 - self.first_momentum) * (1 + math.cos(math.pi * step / self.steps)) / 2

    def plan(self, plan: Plan) -> dict[str, Any]:
        return super().plan(plan) | {"momentum": np.array(self.momentum(plan.step + 1))}

    @torch.no_grad()
    def _keys(self, batch: Batch) -> dict[int, Tensor]:
        return {view: self.key_encoder(batch.views[view], batch.seeds(view), view) for view in (1, 0)}

    def forward(self, batch: Batch) -> Outcome:
        whole_groups = len(batch.views[0]) >= self.encoder.group_size
        key_pass = in_second_stream(lambda: self._keys(batch), batch.ids.device, overlap=whole_groups)
        queries = self.encode(batch, 0), self.encode(batch, 1)
        keys = key_pass()
        candidates = self.in_batch(batch, gather(keys[0])), self.in_batch(batch, gather(keys[1]))
        return Outcome(moco_v3_loss(queries, candidates, self.temperature))

    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        self.key_encoder.momentum_update(self.encoder, batch.planned["momentum"])
