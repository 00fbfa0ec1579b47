"""Losses that use labels. Label −1 is unknown. Anchors without a positive are left out of the mean."""

import math

import torch
from torch import Tensor

from moco.losses.logits import check_temperature, cosines, mean_loss, same


def supcon(
    anchors: Tensor,
    labels: Tensor,
    temperature: float,
    stored: Tensor | None = None,
    stored_labels: Tensor | None = None,
) -> Tensor:
    """SupCon (L_out) among the anchors themselves, or against stored features."""
    check_temperature(temperature)
    if stored is not None and stored_labels is not None:
        return mean_loss(cosines(anchors, stored.detach()) / temperature, same(labels, stored_labels))
    if stored is not None or stored_labels is not None:
        raise ValueError("Pass stored and stored_labels together.")
    others = ~torch.eye(len(anchors), dtype=torch.bool, device=anchors.device)
    return mean_loss(cosines(anchors, anchors) / temperature, same(labels, labels) & others, others)


def margin_scores(cosine: Tensor, positive: Tensor, margin: float, slope: float) -> Tensor:
    """CPL's logits before the temperature. The shift by 1 keeps them increasing in the cosine."""
    shifted = cosine + 1
    return (torch.where(positive, shifted.new_full((), margin), 1 - margin) + slope * shifted) * shifted


def cpl(
    anchors: Tensor,
    labels: Tensor,
    stored: Tensor,
    stored_labels: Tensor,
    temperature: float = 0.1,
    margin: float = 0.3,
    slope: float = 0.5,
) -> Tensor:
    """CPL's margin-based loss against a bucket."""
    check_temperature(temperature)
    positive = same(labels, stored_labels)
    return mean_loss(margin_scores(cosines(anchors, stored.detach()), positive, margin, slope) / temperature, positive)


def similar_classes(scores: Tensor, true: Tensor, closeness: float) -> Tensor:
    """(N, C): the nearest wrong class, and every wrong one within `closeness` of the true score or above it."""
    wrong = scores.detach().masked_fill(true, -math.inf)
    nearest = torch.zeros_like(true).scatter_(1, wrong.argmax(1, keepdim=True), True)
    true_score = torch.where(true, scores.detach(), 0).sum(1, keepdim=True)
    return (nearest | (true_score - wrong < closeness)) & (wrong > -math.inf)


def conpl(anchors: Tensor, labels: Tensor, prototypes: Tensor, closeness: float = 0.1) -> Tensor:
    """ConPL's loss restricted to similar classes. Row c of `prototypes` belongs to label c."""
    scores = cosines(anchors, prototypes.detach())
    true = same(labels, torch.arange(len(prototypes), device=labels.device))
    return mean_loss(scores, true, similar_classes(scores, true, closeness))


def any_positive_loss(logits: Tensor, positive: Tensor) -> Tensor:
    """The positives are summed inside the logarithm, unlike SupCon's."""
    counted = positive.any(1)
    own = logits.masked_fill(~positive & counted[:, None], -math.inf)
    return (logits.logsumexp(1) - own.logsumexp(1)).sum() / counted.sum().clamp_min(1)


def description_loss(
    anchors: Tensor, labels: Tensor, descriptions: Tensor, description_labels: Tensor, temperature: float = 1.0
) -> Tensor:
    """WAVE++'s label-description loss. A class may have any number of rows in `descriptions`."""
    check_temperature(temperature)
    return any_positive_loss(cosines(anchors, descriptions) / temperature, same(labels, description_labels))
