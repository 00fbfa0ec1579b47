"""CLIP: images pick their captions and captions their images, at a learnt temperature."""

import math

import torch
from torch import nn

from moco.config.schema import Config
from moco.data.batches import Batch, Batches
from moco.distributed.collectives import gather
from moco.methods.contrast import combine
from moco.methods.method import Method, Outcome
from moco.methods.pairs import pick_own
from moco.models.encoder import Encoder


class Clip(Method):
    def __init__(self, config: Config, encoder: Encoder, batches: Batches) -> None:
        super().__init__(config, encoder, batches)
        self.log_scale = nn.Parameter(torch.tensor(-math.log(config.method.temperature), device=batches.device))

    def forward(self, batch: Batch) -> Outcome:
        images, texts, scale = self.encode(batch, 0), self.encode(batch, 1), self.log_scale.exp()
        terms = [
            pick_own(self, batch, images, gather(texts), scale),
            pick_own(self, batch, texts, gather(images), scale),
        ]
        loss, metrics = combine(terms, self.settings.loss_scale / 2, images, batch)
        return Outcome(loss, metrics | {"temperature": 1 / scale.detach()})

    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        # Clamping in the forward pass instead would cut the gradient once past the bound.
        self.log_scale.data.clamp_(0, math.log(100))
