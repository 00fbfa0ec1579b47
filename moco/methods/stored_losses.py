"""The losses that can be taken against stored features, from a queue or from a bank."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moco.data.batches import Batch
from moco.losses.labelled import margin_scores, similar_classes
from moco.losses.logits import anchor_losses, same, unit
from moco.methods.contrast import Candidates, Term, mean_over_ranks
from moco.methods.method import Method


def scores(method: Method, similarity: Tensor, positive: Tensor) -> Tensor:
    """The logits of SupCon or CPL."""
    settings = method.settings
    if settings.name == "cpl":
        similarity = margin_scores(similarity, positive, settings.margin, settings.slope)
    return similarity / settings.temperature


def _info_nce(method: Method, batch: Batch, queries: Tensor, keys: Any, stored: Candidates) -> Term:
    return method.contrast.info_nce(batch, queries, keys, stored)


def _same_class(method: Method, batch: Batch, queries: Tensor, keys: Tensor | None, stored: Candidates) -> Term:
    """Stored entries of the query's class are positives, and so is its own key where there is one."""
    anchors, tags = batch.tags[batch.mine], stored.tags
    similarity = queries @ stored.features.T  # (B, K)
    positive = same(anchors.labels, tags.labels)
    if method.config.queue.mask_same_id:
        positive &= ~same(anchors.ids, tags.ids)
    weights = stored.weights
    if keys is not None:
        similarity = torch.cat([similarity, (queries * keys).sum(1, keepdim=True)], 1)
        positive = torch.nn.functional.pad(positive, (0, 1), value=True)
        weights = None if weights is None else torch.nn.functional.pad(weights, (0, 1), value=1.0)
        tags = tags + anchors[:1].unknown()
    logits = scores(method, similarity, positive)
    if weights is not None:
        logits = torch.where(positive, logits, logits * weights)
    return method.contrast.dense(batch, similarity, positive, anchors, tags, logits=logits)


def _conpl(method: Method, batch: Batch, queries: Tensor, keys: None, stored: Candidates) -> Term:
    """The similar-class loss plus a cross-entropy over all prototypes, which are the stored class means."""
    classes = torch.arange(method.batches.class_count, device=queries.device)
    members = same(classes, stored.tags.labels).to(queries.dtype)  # (C, K)
    prototypes, known = members @ stored.features / members.sum(1, keepdim=True).clamp_min(1), members.any(1)
    similarity = queries @ (unit(prototypes) if method.encoder.normalise else prototypes).T  # (B, C)
    true = same(batch.tags.labels[batch.mine], classes) & known
    similar = similar_classes(similarity.masked_fill(~known, -math.inf), true, method.settings.closeness)
    restricted, counted = anchor_losses(similarity, true, similar)
    overall, _ = anchor_losses(similarity, true, known.expand_as(true))
    loss = mean_over_ranks(restricted + overall, counted)
    if not batch.logged:
        return loss, {}
    nearest = similarity.masked_fill(~known, -math.inf).argmax(1, keepdim=True)
    return loss, {
        "chance": 2 * known.sum().log(),  # with equal scores every class is similar
        "pair_accuracy": 100 * true.gather(1, nearest).float().mean(),
        "negatives": similar.sum(1).float().mean(),
    }


STORED_LOSSES: dict[str, Callable[..., Term]] = {
    "moco": _info_nce,
    "supcon": _same_class,
    "cpl": _same_class,
    "conpl": _conpl,
}
