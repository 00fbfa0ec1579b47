"""What pretraining is worth with labels: the whole backbone fine-tuned, beside the same network from scratch."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moco.config.registry import find
from moco.config.schema import Config
from moco.data.order import Order
from moco.data.source import Items
from moco.data.spec import InputSpec
from moco.evaluation.classifiers import labelled_share
from moco.evaluation.polling import Poll
from moco.models.backbones import create_backbone, feature_width
from moco.models.encoder import Encoder, Tower
from moco.models.whitening import first_convolution
from moco.system.device import upload
from moco.system.printing import Ticker
from moco.system.seeding import seeded

SHARES = {"finetune_1_percent": 1, "finetune_10_percent": 10, "finetune": 100}
_BATCH, _LEAST_STEPS, _WARM_UP, _WEIGHT_DECAY = 64, 300, 0.1, 0.05
_SHIFT = 1 / 8  # of the side, at most
_PREDICTED_AT_ONCE = 128


def _augmented(images: Tensor, flip: float) -> Tensor:
    """Shifts and flips alone, so that runs with different views are fine-tuned alike."""
    count, side = len(images), images.shape[-1]
    reach = round(_SHIFT * side)
    rows, columns = (torch.arange(side) + torch.randint(-reach, reach + 1, (2, count, 1))).clamp(0, side - 1)
    columns = torch.where(torch.rand(count, 1) < flip, columns.flip(1), columns)
    index = torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None]
    return images.permute(0, 2, 3, 1)[tuple(part.to(images.device) for part in index)].permute(0, 3, 1, 2)


@dataclass(frozen=True)
class FineTuning:
    config: Config
    encoder: Encoder
    spec: InputSpec
    train: Items
    held_out: Items
    device: torch.device

    def untrained(self) -> nn.Module:
        """The same network with random weights, also where a plugin or Python gave it trained ones."""
        model, part = self.config.model, find("model.backbone", self.config.model.backbone)
        with seeded(self.config.seed):
            options = self.config.options(part) if part else None
            backbone = create_backbone(model.backbone, self.spec, False, model.small_stem, options)
            feature_width(backbone, self.spec)  # which gives lazy layers their weights
            for layer in backbone.modules() if part and part.foreign else ():
                reset: Callable[[], None] = getattr(layer, "reset_parameters", lambda: None)
                reset()
        if model.whiten:  # which needs no pretraining, so the control gets it too
            first_convolution(backbone).weight = deepcopy(first_convolution(self.encoder.tower(0).backbone).weight)
        return backbone

    def _classifier(self, backbone: nn.Module, batch: int) -> Encoder:
        backbone = deepcopy(backbone).cpu().requires_grad_(True)
        if self.config.model.whiten:
            first_convolution(backbone).weight.requires_grad_(False)
        classes = int(np.max(self.train.labels)) + 1  # type: ignore[arg-type]
        head = nn.Linear(feature_width(backbone, self.spec), classes)
        for weight in head.parameters():  # a random head's first gradients would disturb what was learnt
            nn.init.zeros_(weight)
        return Encoder([Tower(backbone, head)], classes, batch, False, self.encoder.dtype).to(self.device)

    @torch.enable_grad()
    def predictions(self, backbone: nn.Module, percent: int, rate: float, poll: Poll) -> np.ndarray:
        """Of the held-out samples, by a copy of `backbone` that is trained on this share of each class."""
        labels, seed = np.asarray(self.train.labels), self.config.seed
        rows = labelled_share(labels, percent)
        steps = max(_LEAST_STEPS, self.config.eval.finetune_epochs * len(rows) // _BATCH)
        order, ticker = Order([rows], _BATCH, seed, 1, steps), Ticker(f"Fine-tuning on {percent}%", steps)
        with seeded(seed, self.device):
            model = self._classifier(backbone, _BATCH).train()
            optimizer = torch.optim.AdamW(model.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
            for step in range(steps):
                poll()
                ids, done = order.ids(step), (step + 1) / steps
                optimizer.param_groups[0]["lr"] = rate * min(done / _WARM_UP, (1 + math.cos(math.pi * done)) / 2)
                logits = model(_augmented(self.train.read(ids), self.config.augment.flip), np.full(_BATCH, step))
                F.cross_entropy(logits, upload(labels[ids].astype(np.int64), self.device)).backward()
                optimizer.step()
                optimizer.zero_grad()
                ticker.advance(1)
        model.eval()
        predicted = []
        for start in range(0, self.held_out.count, _PREDICTED_AT_ONCE):
            poll()
            inputs = self.held_out.read(np.arange(start, min(start + _PREDICTED_AT_ONCE, self.held_out.count)))
            predicted.append(model.embed(inputs, layer="head").argmax(1).cpu())
        return torch.cat(predicted).numpy()
