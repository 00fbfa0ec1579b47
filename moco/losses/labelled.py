"""Losses that use labels. Label −1 is unknown. A softmax leaves anchors without a positive out of its mean."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moco.losses.candidates import Candidates, Tags, by_cosine, chosen_negatives, softmax_loss
from moco.losses.logits import Temperature, anchor_losses, check_temperature, precise, products, same, unit


def _with_own_key(stored: Candidates) -> Candidates:
    """One more column, first, for each anchor's own key. It has no row in `features`."""

    def padded(column: Tensor | None, value: float) -> Tensor | None:
        return None if column is None else F.pad(column, (1, 0), value=value)

    return replace(
        stored,
        tags=stored.queries[:1].unknown() + stored.tags,
        filled=None if stored.filled is None else stored.filled + 1,
        offered=padded(stored.offered, 1),
        weights=padded(stored.weights, 1),
        priority=padded(stored.priority, 0),
    )


class _Pairs(NamedTuple):
    similarity: Tensor  # (B, K)
    positive: Tensor
    excluded: Tensor | None  # neither positive nor negative
    candidates: Candidates

    def cross_entropy(self, logits: Tensor) -> Tensor:
        if self.candidates.weights is not None:
            logits = torch.where(self.positive, logits, logits * self.candidates.weights)
        return softmax_loss(self.similarity, logits, self.positive, self.candidates, self.excluded)


def _same_class(
    anchors: Tensor,
    labels: Tensor,
    stored: Tensor | Candidates | None,
    stored_labels: Tensor | None,
    keys: Tensor | None,
) -> _Pairs:
    """Candidates of the anchor's class are its positives."""
    if not isinstance(stored, Candidates):
        if (stored is None) != (stored_labels is None):
            raise ValueError("Pass stored and stored_labels together.")
        keys = None if keys is None else unit(keys)
        if stored is None:
            anchors, stored = by_cosine(anchors, anchors, labels, labels)
            stored = replace(stored, own=stored.rows)
        else:
            anchors, stored = by_cosine(anchors, stored.detach(), labels, stored_labels)
    similarity, positive = products(anchors, stored.features), same(labels, stored.labels)  # (B, K)
    excluded = None if stored.own is None else stored.is_own()
    if excluded is None and stored.selection.same_id:  # an older feature of the anchor's own sample
        positive = positive & ~same(stored.queries.ids, stored.ids)
    if stored.as_positives is not None:
        excluded = positive & ~stored.as_positives
    if excluded is not None:
        positive = positive & ~excluded
    if keys is not None:
        similarity = torch.cat([(precise(anchors) * keys).sum(1, keepdim=True), similarity], 1)
        positive, stored = F.pad(positive, (1, 0), value=True), _with_own_key(stored)
        excluded = None if excluded is None else F.pad(excluded, (1, 0))
    return _Pairs(similarity, positive, excluded, stored)


def supcon(
    anchors: Tensor,
    labels: Tensor,
    temperature: Temperature,
    stored: Tensor | Candidates | None = None,
    stored_labels: Tensor | None = None,
    *,
    keys: Tensor | None = None,
) -> Tensor:
    """SupCon (L_out) among the anchors themselves, or against stored features. `keys` are one more positive each."""
    check_temperature(temperature)
    pairs = _same_class(anchors, labels, stored, stored_labels, keys)
    return pairs.cross_entropy(pairs.similarity / temperature)


def contrastive(
    anchors: Tensor,
    labels: Tensor,
    stored: Tensor | Candidates | None = None,
    stored_labels: Tensor | None = None,
    margin: float = 0.5,
    *,
    keys: Tensor | None = None,
) -> Tensor:
    """XBM's loss: the sum of 1 − cosine over positives, and of the cosine over negatives where it exceeds `margin`.

    It is the mean over all anchors, since one without a positive still has negatives to push away.
    """
    similarity, positive, excluded, stored = _same_class(anchors, labels, stored, stored_labels, keys)
    hard = chosen_negatives(similarity, positive, stored, excluded) & (similarity > margin)
    if stored.stats is not None:
        stored.stats.discard("chance")
        stored.stats.discard("dropped_anchors")
    return (torch.where(positive, 1 - similarity, 0) + torch.where(hard, similarity, 0)).sum(1).mean()


def margin_scores(cosine: Tensor, positive: Tensor, margin: float, slope: float) -> Tensor:
    """CPL's logits before the temperature. The shift by 1 keeps them increasing in the cosine."""
    shifted = cosine + 1
    return (torch.where(positive, shifted.new_full((), margin), 1 - margin) + slope * shifted) * shifted


def cpl(
    anchors: Tensor,
    labels: Tensor,
    stored: Tensor | Candidates,
    stored_labels: Tensor | None = None,
    temperature: Temperature = 0.1,
    margin: float = 0.3,
    slope: float = 0.5,
    *,
    keys: Tensor | None = None,
) -> Tensor:
    """CPL's margin-based loss against a bucket. `keys` are one more positive each."""
    check_temperature(temperature)
    pairs = _same_class(anchors, labels, stored, stored_labels, keys)
    return pairs.cross_entropy(margin_scores(pairs.similarity, pairs.positive, margin, slope) / temperature)


def class_means(stored: Candidates, count: int, normalise: bool = True) -> Candidates:
    """Row c is the prototype of label c. Only classes with a stored feature are on offer."""
    classes = torch.arange(count, device=stored.features.device)
    members = same(classes, stored.labels).to(stored.features.dtype)  # (C, K)
    means = members @ stored.features / members.sum(1, keepdim=True).clamp_min(1)
    return Candidates(
        unit(means) if normalise else means,
        Tags.of(means, labels=classes),
        stored.queries,
        stored.selection,
        offered=members.any(1),
        across_ranks=stored.across_ranks,
        stats=stored.stats,
    )


def similar_classes(scores: Tensor, true: Tensor, closeness: float) -> Tensor:
    """(N, C): the nearest wrong class, and every wrong one within `closeness` of the true score or above it."""
    wrong = scores.detach().masked_fill(true, -math.inf)
    nearest = torch.zeros_like(true).scatter_(1, wrong.argmax(1, keepdim=True), True)
    true_score = torch.where(true, scores.detach(), 0).sum(1, keepdim=True)
    return (nearest | (true_score - wrong < closeness)) & (wrong > -math.inf)


def _require_rows(labels: Tensor, classes: Tensor | Candidates, name: str) -> None:
    if isinstance(classes, Tensor) and not torch.compiler.is_compiling() and labels.max() >= len(classes):
        raise ValueError(f"Label {int(labels.max())} has no row among the {len(classes)} {name}. Count from 0.")


def cosface(
    anchors: Tensor, labels: Tensor, vectors: Tensor | Candidates, temperature: Temperature, margin: float = 0.1
) -> Tensor:
    """Cross-entropy over cosines to learnt class vectors, less `margin` for the true class. Row c is label c's."""
    check_temperature(temperature)
    _require_rows(labels, vectors, "class vectors")
    anchors, classes = by_cosine(anchors, vectors)
    cosines, true = products(anchors, classes.features), same(labels, classes.rows)  # (B, C)
    logits = (cosines - margin * true) / temperature
    if classes.stats is not None:
        equal = F.cross_entropy(-margin * true / temperature, labels)  # the loss if all cosines were equal
        classes.stats.add({"chance": equal, **_class_metrics(cosines, true, ~true)})
    return classes.mean(F.cross_entropy(logits, labels, ignore_index=-1, reduction="none"), labels >= 0)


def conpl(
    anchors: Tensor, labels: Tensor, prototypes: Tensor | Candidates, closeness: float = 0.1, *, overall: bool = False
) -> Tensor:
    """ConPL's loss restricted to similar classes. Row c of `prototypes` belongs to label c.

    `overall` adds the cross-entropy over all classes, as ConPL trains.
    """
    _require_rows(labels, prototypes, "prototypes")
    anchors, classes = by_cosine(anchors, prototypes.detach() if isinstance(prototypes, Tensor) else prototypes)
    scores, known = products(anchors, classes.features), classes.available  # (B, C), (C,)
    true, ranked = same(labels, classes.rows) & known, scores.detach().masked_fill(~known, -math.inf)
    similar = similar_classes(ranked, true, closeness)
    losses, counted = anchor_losses(scores, true, similar)
    if overall:
        losses = losses + anchor_losses(scores, true, known.expand_as(true))[0]
    if classes.stats is not None:  # with equal scores every class is similar
        classes.stats.add({"chance": known.sum().log(), **_class_metrics(ranked, true, similar)}, 1 + overall)
    return classes.mean(losses, counted)


def _class_metrics(scores: Tensor, true: Tensor, negative: Tensor) -> dict[str, Tensor]:
    right = true.gather(1, scores.argmax(1, keepdim=True))
    return {"pair_accuracy": 100 * right.float().mean(), "negatives": negative.sum(1).float().mean()}


def description_loss(
    anchors: Tensor,
    labels: Tensor,
    descriptions: Tensor | Candidates,
    description_labels: Tensor | None = None,
    temperature: Temperature = 1.0,
) -> Tensor:
    """WAVE++'s label-description loss. A class may have any number of rows in `descriptions`.

    The positives are summed inside the logarithm, unlike SupCon's.
    """
    check_temperature(temperature)
    if isinstance(descriptions, Tensor) and description_labels is None:
        raise ValueError("Pass descriptions and description_labels together.")
    anchors, texts = by_cosine(anchors, descriptions, labels, description_labels)
    logits, positive = products(anchors, texts.features) / temperature, same(labels, texts.labels)
    counted = positive.any(1)
    own = logits.masked_fill(~positive & counted[:, None], -math.inf)
    if texts.stats is not None:
        chance = (len(texts.features) / positive.sum(1)).log().mean()
        texts.stats.add({"chance": chance, **_class_metrics(logits, positive, ~positive)})
    return texts.mean(logits.logsumexp(1) - own.logsumexp(1), counted)
