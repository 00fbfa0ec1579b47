"""InfoNCE against stored negatives, without the B×K matrix.

Negatives carry no gradient, so the gradient of a query's log-sum-exp is its softmax-weighted mean negative.
One pass finds both, and only that B×D mean is kept for the backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from moco.losses import tiles
from moco.losses.candidates import Candidates
from moco.losses.logits import Temperature, check_temperature, precise, unit
from moco.losses.selection import Selection, Tags
from moco.losses.tally import Tally
from moco.system.kernels import trusted

KERNEL_MAX_DIM = 1024


def _precision(half: bool) -> str:
    return "fp16" if half else "tf32x3" if torch.get_float32_matmul_precision() == "highest" else "tf32"


def kernel_trial(
    device: torch.device, dim: int, precision: str, masked: bool, weighted: bool
) -> tuple[tiles.Softmax, tiles.Softmax]:
    """The kernel's pass and the plain one in float64, over a queue that is partly filled."""
    from moco.losses.kernel import fused

    random = torch.Generator().manual_seed(0)
    queries, negatives = (unit(torch.randn(rows, dim, generator=random)).to(device) for rows in (70, 700))
    ids, negative_ids = (torch.randint(-1, 5, (rows,), generator=random).to(device) for rows in (70, 700))
    weights = torch.rand(700, generator=random).to(device) if weighted else None
    rest = (ids if masked else None, negative_ids if masked else None, weights, torch.full((), 601, device=device))
    return fused(queries * 14, negatives, *rest, precision), tiles.by_columns(queries.double() * 14, negatives, *rest)


@torch.library.custom_op("moco::softmax_pass", mutates_args=())
def _softmax_pass(
    queries: Tensor,
    negatives: Tensor,
    ids: Tensor | None,
    negative_ids: Tensor | None,
    weights: Tensor | None,
    filled: Tensor | None,
    half: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """One operator, so that neither a compiler nor a recording looks into it."""
    dim, precision = queries.shape[1], _precision(half)
    suits = len(negatives) and dim <= KERNEL_MAX_DIM and max(queries.itemsize, negatives.itemsize) == 4
    if suits and trusted("InfoNCE", kernel_trial, queries.device, dim, precision, ids is not None, weights is not None):
        from moco.losses.kernel import fused

        return fused(queries, negatives, ids, negative_ids, weights, filled, precision)
    return tiles.by_columns(queries, negatives, ids, negative_ids, weights, filled)


@_softmax_pass.register_fake
def _(queries: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return queries.new_empty(queries.shape[0]), queries.new_empty(queries.shape), queries.new_empty(queries.shape[0])


class _MeanNegative(torch.autograd.Function):
    """Ties the mean negative to the queries that it depends on, in a way that is no longer known."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, mean: Tensor) -> Tensor:
        return mean.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> None:
        raise RuntimeError("info_nce has no second derivative. Use cross_entropy on the whole matrix of logits.")


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, value: Tensor, mean: Tensor) -> Tensor:
        ctx.save_for_backward(queries, mean)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        queries, mean = ctx.saved_tensors
        return upstream[:, None] * (_MeanNegative.apply(queries, mean) if torch.is_grad_enabled() else mean), None, None


def _wrapped(
    queries: Tensor, negatives: Tensor, ids: Tensor | None, negative_ids: Tensor | None, weights: Tensor | None
) -> Candidates:
    if (ids is None) != (negative_ids is None):
        raise ValueError("Pass ids and negative_ids together.")
    for name, column, rows in (
        ("ids", ids, queries),
        ("negative_ids", negative_ids, negatives),
        ("weights", weights, negatives),
    ):
        if column is not None and column.shape != (len(rows),):
            raise ValueError(f"{name} must have shape ({len(rows)},); got {tuple(column.shape)}.")
    return Candidates(
        negatives,
        Tags.of(negatives, negative_ids),
        Tags.of(queries, ids),
        weights=weights,
        selection=Selection(same_id=ids is not None),
        half=torch.is_autocast_enabled(queries.device.type),
    )


def _pass(
    queries: Tensor, keys: Tensor, candidates: Candidates, temperature: Temperature
) -> tuple[tiles.Softmax, Tally | None]:
    anchors, tags, selection = candidates.queries, candidates.tags, candidates.selection
    negatives, filled, tally = candidates.features.detach(), candidates.filled, None
    if candidates.log is not None:
        tally = Tally((count := candidates.available.sum()) * len(queries))
    if selection.by_id_alone and tags.ids.ndim == 1 and candidates.offered is None:
        if tally:
            tally.count_by_tags(anchors, tags, count, selection.same_id)
        ids = (anchors.ids, tags.ids) if selection.same_id else (None, None)
        scaled = (queries / temperature).contiguous()
        return tiles.Softmax(
            *_softmax_pass(scaled, negatives, *ids, candidates.weights, filled, candidates.half)
        ), tally

    available, positive = candidates.available, (queries * keys).sum(1)

    def keep(similarity: Tensor, rows: slice) -> Tensor:
        filters, offered = (
            selection.filters(similarity, positive[rows], anchors[rows], tags),
            available.expand_as(similarity),
        )
        kept = selection.choose(similarity, offered, filters, candidates.priority)
        if tally:
            tally.add(filters, offered, kept, anchors[rows], tags)
        return kept

    return tiles.by_rows(queries, negatives, temperature, keep, candidates.weights), tally


def against_negatives(
    queries: Tensor, keys: Tensor, negatives: Candidates, temperature: Temperature
) -> tuple[Tensor, Tensor, Tensor]:
    """Each query's logit with its key, its negatives' log-sum-exp, and their softmax-weighted mean (no gradient)."""
    with torch.autocast(queries.device.type, enabled=False):
        queries, keys = precise(queries), precise(keys)
        with torch.no_grad():
            softmax, tally = _pass(queries, keys, negatives, temperature)
        scaled = queries / temperature
        positive = (scaled * keys).sum(1)  # (B,)
        if tally and negatives.log is not None:
            negatives.log.add(tally.metrics(positive.detach() > softmax.largest, negatives.log.labelled))
        return positive, _LogSumExp.apply(scaled, softmax.log_sum, softmax.mean), softmax.mean


def info_nce(
    queries: Tensor,
    keys: Tensor,
    negatives: Tensor | Candidates,
    temperature: Temperature,
    *,
    ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Mean InfoNCE of queries (B, D) with their keys (B, D) against negatives (K, D), which get no gradient.

    Similarity is the dot product: normalise first for cosines. A negative whose entry in `negative_ids` equals
    the query's in `ids` is left out (−1 matches nothing). `weights` (K,) multiply the negatives' logits.
    `Candidates` bring all three with them.
    """
    check_temperature(temperature)
    stored = negatives.features if isinstance(negatives, Candidates) else negatives
    if queries.ndim != 2 or keys.shape != queries.shape or stored.shape[1:] != queries.shape[1:]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (queries, keys, stored))
        raise ValueError(f"Expected shapes (B, D), (B, D), (K, D); got {shapes}.")
    if not isinstance(negatives, Candidates):
        negatives = _wrapped(queries, stored, ids, negative_ids, weights)
    positive, log_sum, _ = against_negatives(queries, keys, negatives, temperature)
    excess = log_sum - positive
    return torch.logaddexp(excess, torch.zeros_like(excess)).mean()
