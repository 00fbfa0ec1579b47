"""MoCo's published linear protocols: SGD on augmented views, with the backbone frozen."""

import logging
import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moco.data.order import Order
from moco.data.plan import Planner
from moco.data.source import Source
from moco.evaluation.features import blocks
from moco.models.encoder import Encoder
from moco.system.device import upload

AUGMENT = {
    "augment.views": "standard",
    "augment.crop": 0.08,
    "augment.aspect": None,
    "augment.flip": 0.5,
    "augment.flip_vertical": 0,
    "augment.turn": 0,
    "augment.jitter": 0,
    "augment.grey": 0,
    "augment.blur": 0,
}
log = logging.getLogger("moco")
_AT_ONCE = 256  # images encoded


@dataclass(frozen=True)
class Protocol:
    name: str
    epochs: int
    batch_size: int
    peak: float
    cosine: bool

    def rate(self, epoch: int) -> float:
        if self.cosine:
            return self.peak * (1 + math.cos(math.pi * epoch / self.epochs)) / 2
        return self.peak * 0.1 ** ((epoch >= 60) + (epoch >= 80))


def protocol_for(method: str, backbone: nn.Module) -> Protocol:
    if method != "moco_v3":
        return Protocol("MoCo v1 and v2", 100, 256, 30, cosine=False)
    return Protocol("MoCo v3", 90, 1024, 12 if hasattr(backbone, "patch_embed") else 0.4, cosine=True)


def published_probe(
    encoder: Encoder, source: Source, queries: Tensor, layer: str, device: torch.device, method: str = "moco"
) -> np.ndarray:
    """`source` must have been opened with `AUGMENT`, and `encoder` be in evaluation mode."""
    protocol = protocol_for(method, encoder.tower(0).backbone)
    epochs, size = protocol.epochs, min(protocol.batch_size, source.size)
    log.info("The linear probe of %s: %d epochs at batch %d and rate %g.", protocol.name, epochs, size, protocol.peak)
    planner = Planner(source, Order([np.arange(source.size)], size, seed=0, epochs=epochs), device)
    linear, steps = nn.Linear(queries.shape[1], int(np.asarray(source.labels).max()) + 1), planner.order.steps
    nn.init.normal_(linear.weight, std=0.01, generator=torch.Generator().manual_seed(0))
    nn.init.zeros_(linear.bias)
    optimizer = torch.optim.SGD(linear.to(device).parameters(), lr=protocol.peak, momentum=0.9)
    for plan, views in planner.first_views(range(steps)):
        optimizer.param_groups[0]["lr"] = protocol.rate(plan.step * epochs // steps)
        features = torch.cat([encoder.embed(part, layer=layer) for part in views.split(_AT_ONCE)])
        optimizer.zero_grad()
        F.cross_entropy(linear(features), upload(plan.labels, device)).backward()
        optimizer.step()
    with torch.no_grad():
        return torch.cat([linear(block).argmax(1).cpu() for _, block in blocks(queries, device)]).numpy()
