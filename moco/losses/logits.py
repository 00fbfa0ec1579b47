"""What every loss shares: precision, normalisation, and the softmax over masked logits."""

import math
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

Temperature = float | Tensor  # a tensor may be learnt


def check_temperature(temperature: Temperature) -> None:
    """A tensor is not checked, since reading it would wait for its device."""
    if not isinstance(temperature, Tensor) and not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be above 0; got {temperature}.")


def precise(features: Tensor) -> Tensor:
    return features.to(torch.promote_types(features.dtype, torch.float32))


def unit(features: Tensor) -> Tensor:
    return F.normalize(precise(features), dim=-1, eps=1e-12)


def products(anchors: Tensor, candidates: Tensor) -> Tensor:
    """(N, M) dot products, in float32 at least."""
    with torch.autocast(anchors.device.type, enabled=False):
        return precise(anchors) @ precise(candidates).T


def same(first: Tensor, second: Tensor) -> Tensor:
    """(N, M): which ids or labels are equal. −1 is unknown, and equals nothing.

    Pairs have an id for each side, (N, 2) and (M, 2), and are the same if they share any.
    """
    if first.ndim == 1:  # a strided row would be compared several times more slowly
        return first.masked_fill(first < 0, -2)[:, None] == second.contiguous()
    return reduce(torch.logical_or, [same(own, other) for own in first.unbind(1) for other in second.unbind(1)])


def anchor_losses(logits: Tensor, positive: Tensor, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Log-sum-exp over the kept candidates less the mean positive logit, and which anchors have a positive.

    The others get a loss of 0, and are meant to be left out of the mean.
    """
    positives = positive.sum(1)
    counted = positives > 0
    masked = logits if kept is None else logits.masked_fill(~(kept | positive) & counted[:, None], -math.inf)
    losses = -masked.log_softmax(1).where(positive, 0).sum(1) / positives.clamp_min(1)
    return torch.where(counted, losses, 0), counted


def spread(features: Tensor) -> Tensor:
    """Mean of 1 − cosine over pairs of different rows: 0 when features have collapsed."""
    rows, count = unit(features.detach()), len(features)
    return (rows - rows.mean(0)).square().sum() / max(1, count - 1)
