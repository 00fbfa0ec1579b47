"""CLIP: images pick their captions and captions their images, at a learnt temperature."""

import math

import torch
from torch import nn

from moco.distributed.collectives import gather
from moco.losses.in_batch import clip_loss
from moco.methods.batch import Batch
from moco.methods.contrast import Contrast
from moco.methods.method import Method, Outcome
from moco.models.encoder import Encoder


class Clip(Method):
    def __init__(self, encoder: Encoder, contrast: Contrast, temperature: float, device: torch.device) -> None:
        super().__init__(encoder, contrast)
        self.log_scale = nn.Parameter(torch.tensor(-math.log(temperature), device=device))

    def forward(self, batch: Batch) -> Outcome:
        images, texts = self.encode(batch, 0), self.encode(batch, 1)
        everyone = self.in_batch(batch, gather(images)), self.in_batch(batch, gather(texts))
        loss = clip_loss(images, texts, self.log_scale, everyone)
        return self.outcome(batch, loss, images, {"temperature": (-self.log_scale.detach()).exp()})

    @torch.no_grad()
    def after_step(self, batch: Batch, outcome: Outcome) -> None:
        # Clamping in the forward pass instead would cut the gradient once past the bound.
        self.log_scale.clamp_(0, math.log(100))
