"""InfoNCE: the textbook form, and a fast one with the same value and gradient that never builds the (B, K) logits.

Stored negatives have no gradient. So the gradient of a query's log-sum-exp over them is just their softmax-weighted
mean. One pass over the negatives finds both, and only that (B, D) mean is kept for the backward pass.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moco.losses import tiles
from moco.losses.candidates import Candidates, Selection, Tags
from moco.losses.in_batch import in_batch
from moco.losses.logits import Temperature, check_temperature, precise, same
from moco.losses.stats import NegativeCounts, matches


def plain_info_nce(queries: Tensor, keys: Tensor, negatives: Tensor, temperature: Temperature) -> Tensor:
    """As in the MoCo paper: each query (B, D) must pick its key (B, D) out of the negatives (K, D)."""
    positive = (queries * keys).sum(1, keepdim=True)  # (B, 1)
    negative = queries @ negatives.T  # (B, K)
    logits = torch.cat([positive, negative], 1) / temperature  # (B, 1 + K)
    return F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long))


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
    """`plain_info_nce`, fast and in little memory. The negatives get no gradient.

    Similarity is the dot product: normalise first for cosines. A negative whose entry in `negative_ids` equals
    the query's in `ids` is left out (−1 matches nothing). `weights` (K,) multiply the negatives' logits.
    `Candidates` bring all three with them.
    """
    check_temperature(temperature)
    features = negatives.features if isinstance(negatives, Candidates) else negatives
    if queries.ndim != 2 or keys.shape != queries.shape or features.shape[1:] != queries.shape[1:]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (queries, keys, features))
        raise ValueError(f"Expected shapes (B, D), (B, D), (K, D); got {shapes}.")
    if not isinstance(negatives, Candidates):
        negatives = _as_candidates(queries, features, ids, negative_ids, weights)
    positive, log_sum, _ = _logit_terms(queries, keys, negatives, temperature)
    excess = log_sum - positive
    return torch.logaddexp(excess, torch.zeros_like(excess)).mean()  # log(1 + Σ exp(negative − positive))


def moco_loss(queries: Tensor, keys: Tensor, negatives: Candidates, temperature: Temperature) -> Tensor:
    """`method.loss=info_nce`. Freshly mined negatives need their gradient, so they take the whole matrix of logits."""
    if not negatives.features.requires_grad:
        return info_nce(queries, keys, negatives, temperature)
    own = torch.arange(len(queries), device=queries.device)
    keys_then_negatives = replace(
        negatives,
        features=torch.cat([keys, negatives.features]),
        tags=negatives.queries.unknown() + negatives.tags,
        own=own,
        offered=torch.cat([own.new_zeros(len(keys), dtype=torch.bool), negatives.available]),
        filled=None,
    )
    return in_batch(queries, keys_then_negatives, temperature)


def sce(
    queries: Tensor, keys: Tensor, negatives: Candidates, temperature: float, key_temperature: float, softness: float
) -> Tensor:
    """InfoNCE with the share `softness` of its target on the negatives, as the key ranks them (Denize et al., 2023).

    The cross-entropy with the key's softmax needs only that softmax's mean negative, which the same pass gives.
    """
    positive, log_sum, _ = _logit_terms(queries, keys, negatives, temperature)
    with torch.no_grad():
        *_, target = _logit_terms(keys, keys, replace(negatives, stats=None), key_temperature)
    soft = softness * log_sum.isfinite() * (positive - (queries * target).sum(1) / temperature)
    return (torch.logaddexp(log_sum, positive) - positive + soft).mean()


def _logit_terms(
    queries: Tensor, keys: Tensor, negatives: Candidates, temperature: Temperature
) -> tuple[Tensor, Tensor, Tensor]:
    """Each query's positive logit, the log-sum-exp of its negative logits, and its mean negative (no gradient)."""
    stats = negatives.stats
    with torch.autocast(queries.device.type, enabled=False):
        queries, keys = precise(queries), precise(keys)
        with torch.no_grad():
            softmax, counts = _softmax_over(negatives, queries, keys, temperature)
        scaled = queries / temperature
        positive = (scaled * keys).sum(1)  # (B,)
        if counts and stats is not None:
            stats.add(counts.metrics(positive.detach() > softmax.largest, stats.labelled))
        return positive, _LogSumExp.apply(scaled, softmax.log_sum, softmax.mean), softmax.mean


def _softmax_over(
    negatives: Candidates, queries: Tensor, keys: Tensor, temperature: Temperature
) -> tuple[tiles.Softmax, NegativeCounts | None]:
    """Masking by id alone is fused into the pass. Any other selection must see each query's whole row."""
    own, tags, selection, features = negatives.queries, negatives.tags, negatives.selection, negatives.features.detach()
    counts = None
    if negatives.stats is not None:
        count = negatives.available.sum()
        counts = NegativeCounts(count * len(queries))
    selects = selection.same_label or selection.needs_similarities or negatives.offered is not None
    if not selects and tags.ids.ndim == 1:
        if counts:
            same_id = matches(own.ids, tags.ids) if selection.same_id else None
            counts.add_totals(count, same_id, matches(own.labels, tags.labels))
        ids = (own.ids, tags.ids) if selection.same_id else (None, None)
        scaled = (queries / temperature).contiguous()
        softmax = tiles.softmax_pass(scaled, features, *ids, negatives.weights, negatives.filled, negatives.half)
        return tiles.Softmax(*softmax), counts

    available, positive = negatives.available, (queries * keys).sum(1)

    def keep(similarity: Tensor, rows: slice) -> Tensor:
        filters = selection.filters(similarity, positive[rows], own[rows], tags)
        offered = available.expand_as(similarity)
        kept = selection.choose(similarity, offered, filters, negatives.priority)
        if counts:
            counts.add(filters, offered, kept, same(own.labels[rows], tags.labels))
        return kept

    return tiles.by_rows(queries, features, temperature, keep, negatives.weights), counts


class _LogSumExp(torch.autograd.Function):
    """Gives a log-sum-exp that was computed without autograd its gradient: the mean negative."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, value: Tensor, mean: Tensor) -> Tensor:
        ctx.save_for_backward(queries, mean)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        queries, mean = ctx.saved_tensors
        if torch.is_grad_enabled():
            mean = _NoSecondDerivative.apply(queries, mean)
        return upstream[:, None] * mean, None, None


class _NoSecondDerivative(torch.autograd.Function):
    """Raises on double backward."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, mean: Tensor) -> Tensor:
        return mean.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> None:
        raise RuntimeError("info_nce has no second derivative. Use plain_info_nce.")


def _as_candidates(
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
