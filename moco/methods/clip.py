"""CLIP: images pick their captions and captions their images, at a learnt temperature."""

import math

import torch
from torch import nn

from moco.losses.in_batch import clip_loss
from moco.methods.batch import Batch
from moco.methods.contrast import Contrast
from moco.methods.method import Outcome
from moco.methods.sides import Sides, TwoSided
from moco.models.encoder import Encoder


class Clip(TwoSided):
    def __init__(
        self, encoder: Encoder, contrast: Contrast, temperature: float, device: torch.device, sides: Sides
    ) -> None:
        super().__init__(encoder, contrast, sides, both_ways=True, view_count=2)
        self.log_scale = nn.Parameter(torch.tensor(-math.log(temperature), device=device))

    def forward(self, batch: Batch) -> Outcome:
        own, candidates, metrics, stored = self.contenders(batch)
        loss = clip_loss(own[0], own[1], self.log_scale, (candidates[0], candidates[1]))
        return self.outcome(batch, loss, own[0], metrics | {"temperature": (-self.log_scale.detach()).exp()}, stored)

    @torch.no_grad()
    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        super().after_step(batch, outcome)
        # Clamping in the forward pass instead would cut the gradient once past the bound.
        self.log_scale.clamp_(0, math.log(100))
