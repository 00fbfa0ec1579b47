"""MoCo's published linear protocol: SGD at rate 30 on augmented views, with the backbone frozen."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moco.data.order import Order
from moco.data.plan import Planner
from moco.data.source import Source
from moco.device import upload
from moco.evaluation.features import blocks
from moco.models.encoder import Encoder

AUGMENT = {"augment.crop": 0.08, "augment.flip": 0.5, "augment.jitter": 0, "augment.grey": 0, "augment.blur": 0}


def published_probe(
    encoder: Encoder, source: Source, queries: Tensor, layer: str, device: torch.device, epochs: int = 100
) -> np.ndarray:
    """`source` must have been opened with `AUGMENT`, and `encoder` be in evaluation mode."""
    planner = Planner(source, Order([np.arange(source.size)], min(256, source.size), seed=0, epochs=epochs), device)
    linear, steps = nn.Linear(queries.shape[1], int(np.asarray(source.labels).max()) + 1), planner.order.steps
    nn.init.normal_(linear.weight, std=0.01, generator=torch.Generator().manual_seed(0))
    nn.init.zeros_(linear.bias)
    optimizer = torch.optim.SGD(linear.to(device).parameters(), lr=30, momentum=0.9)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [steps * 6 // 10, steps * 8 // 10])
    for plan, views in planner.first_views(range(steps)):
        optimizer.zero_grad()
        F.cross_entropy(linear(encoder.embed(views, layer=layer)), upload(plan.labels, device)).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return torch.cat([linear(block).argmax(1).cpu() for _, block in blocks(queries, device)]).numpy()
