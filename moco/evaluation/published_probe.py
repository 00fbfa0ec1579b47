"""MoCo's published linear protocol: SGD at rate 30 on augmented views, with the backbone frozen."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moco.data.batches import Batches
from moco.data.order import Order
from moco.data.source import Source
from moco.evaluation.features import blocks
from moco.models.encoder import Encoder

AUGMENT = {"augment.crop": 0.08, "augment.flip": 0.5, "augment.jitter": 0, "augment.grey": 0, "augment.blur": 0}


def published_probe(
    encoder: Encoder, source: Source, queries: Tensor, layer: str, device: torch.device, epochs: int = 100
) -> np.ndarray:
    """`source` must have been opened with `AUGMENT`, and `encoder` be in evaluation mode."""
    batches = Batches(source, Order([np.arange(source.size)], min(256, source.size), seed=0, epochs=epochs), device)
    linear, steps = nn.Linear(queries.shape[1], batches.class_count), batches.order.steps
    nn.init.normal_(linear.weight, std=0.01, generator=torch.Generator().manual_seed(0))
    nn.init.zeros_(linear.bias)
    optimizer = torch.optim.SGD(linear.to(device).parameters(), lr=30, momentum=0.9)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [steps * 6 // 10, steps * 8 // 10])
    for batch in batches.stream(range(steps), view_count=1):
        optimizer.zero_grad()
        F.cross_entropy(linear(encoder.embed(batch.views[0], layer=layer)), batch.tags.labels).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return torch.cat([linear(block).argmax(1).cpu() for _, block in blocks(queries, device)]).numpy()
