"""InfoNCE against stored negatives, without the B×K matrix.

Negatives carry no gradient, so the gradient of a query's log-sum-exp is its softmax-weighted mean negative.
One pass finds both, and only that B×D mean is kept for the backward pass.
"""

from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from moco.losses import tiles
from moco.losses.logits import check_temperature, precise

_KERNEL_MAX_DIM = 128  # wider tiles outgrow the shared memory of consumer cards


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, value: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return value.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream[:, None] * ctx.saved_tensors[0], None, None


@cache
def _has_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8 and bool(find_spec("triton"))


def info_nce_terms(
    queries: Tensor,
    keys: Tensor,
    negatives: Tensor,
    temperature: float,
    *,
    ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    weights: Tensor | None = None,
    keep: tiles.Keep | None = None,
) -> tuple[Tensor, Tensor]:
    """Each query's loss, and whether its key beat every negative. `keep` replaces the mask by ids."""
    check_temperature(temperature)
    if queries.ndim != 2 or keys.shape != queries.shape or negatives.shape[1:] != queries.shape[1:]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (queries, keys, negatives))
        raise ValueError(f"Expected shapes (B, D), (B, D), (K, D); got {shapes}.")
    if (ids is None) != (negative_ids is None):
        raise ValueError("Pass ids and negative_ids together.")
    for name, column, rows in (
        ("ids", ids, queries),
        ("negative_ids", negative_ids, negatives),
        ("weights", weights, negatives),
    ):
        if column is not None and column.shape != (len(rows),):
            raise ValueError(f"{name} must have shape ({len(rows)},); got {tuple(column.shape)}.")

    with torch.autocast(queries.device.type, enabled=False):
        queries, keys = precise(queries), precise(keys)
        with torch.no_grad():
            if keep and len(negatives):
                softmax = tiles.by_rows(queries, negatives, temperature, keep, weights)
            elif (
                _has_kernel(queries.device)
                and len(negatives)
                and queries.shape[1] <= _KERNEL_MAX_DIM
                and queries.dtype == negatives.dtype == torch.float32
            ):
                from moco.losses.kernel import fused

                softmax = fused(queries / temperature, negatives, ids, negative_ids, weights)
            else:
                softmax = tiles.by_columns(queries / temperature, negatives, ids, negative_ids, weights)
        positive = (queries * keys).sum(1) / temperature  # (B,)
        excess = _LogSumExp.apply(queries, softmax.log_sum, softmax.mean / temperature) - positive
        return torch.logaddexp(excess, torch.zeros_like(excess)), positive.detach() > softmax.largest


def info_nce(
    queries: Tensor,
    keys: Tensor,
    negatives: Tensor,
    temperature: float,
    *,
    ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Mean InfoNCE of queries (B, D) with their keys (B, D) against negatives (K, D), which get no gradient.

    Similarity is the dot product: normalise first for cosines. A negative whose entry in `negative_ids` equals
    the query's in `ids` is left out (−1 matches nothing). `weights` (K,) multiply the negatives' logits.
    """
    losses, _ = info_nce_terms(
        queries, keys, negatives, temperature, ids=ids, negative_ids=negative_ids, weights=weights
    )
    return losses.mean()
