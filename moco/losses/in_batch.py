"""Losses whose negatives are the rest of the batch. Between plain tensors, similarity is the cosine."""

from dataclasses import replace

import torch
from torch import Tensor

from moco.losses.candidates import Candidates, by_cosine, contrast
from moco.losses.logits import Temperature, check_temperature, products, same, unit
from moco.losses.selection import Selection, Tags

Others = Tensor | Candidates


def _pick_own(anchors: Tensor, others: Others, temperature: Temperature, weight: Tensor | float = 1.0) -> Tensor:
    check_temperature(temperature)
    anchors, candidates = by_cosine(anchors, others)
    if len(candidates.features) < len(anchors):
        raise ValueError(f"{len(anchors)} anchors need as many positives; got {len(candidates.features)}.")
    similarity = products(anchors, candidates.features)
    return contrast(similarity, similarity / temperature, candidates.is_own(), candidates, weight=weight)


def in_batch(anchors: Tensor, candidates: Others, temperature: Temperature) -> Tensor:
    """SimCSE and multiple-negatives ranking: row i of `candidates` is anchor i's positive, the rest negatives."""
    return _pick_own(anchors, candidates, temperature)


def against_learning(queries: Tensor, keys: Tensor, negatives: Candidates, temperature: Temperature) -> Tensor:
    """InfoNCE on the whole matrix of logits, so that the negatives get their gradient too."""
    own = torch.arange(len(queries), device=queries.device)
    offered = torch.cat([own.new_zeros(len(keys), dtype=torch.bool), negatives.available])
    features, tags = torch.cat([keys, negatives.features]), negatives.queries.unknown() + negatives.tags
    joined = replace(negatives, features=features, tags=tags, own=own, offered=offered, filled=None)
    return _pick_own(queries, joined, temperature)


def nt_xent(first: Tensor, second: Tensor, temperature: Temperature, candidates: Candidates | None = None) -> Tensor:
    """SimCLR, averaged over all 2N anchors. `candidates` are both views of a batch that these are part of."""
    check_temperature(temperature)
    anchors = torch.cat([first, second])
    if candidates is None:
        anchors = unit(anchors)
        samples = Tags.of(anchors, ids=torch.arange(len(first), device=first.device).repeat(2))
        candidates = Candidates(anchors, samples, samples, Selection())
    similarity, itself = products(anchors, candidates.features), candidates.is_own()
    positive = same(candidates.queries.ids, candidates.ids) & ~itself
    return contrast(similarity, similarity / temperature, positive, candidates, excluded=itself)


def moco_v3_loss(queries: tuple[Tensor, Tensor], keys: tuple[Others, Others], temperature: Temperature) -> Tensor:
    """Each view's queries against the other view's keys, times 2τ as the published learning rates assume."""
    first, second = (_pick_own(queries[view], keys[1 - view], temperature, 2 * temperature) for view in (0, 1))
    return first + second


def clip_loss(
    images: Tensor, texts: Tensor, log_scale: Tensor, candidates: tuple[Candidates, Candidates] | None = None
) -> Tensor:
    """Both directions, at temperature exp(−log_scale). `candidates` are the images and texts of a larger batch."""
    all_images, all_texts = candidates or (images, texts)
    temperature = (-log_scale).exp()
    return _pick_own(images, all_texts, temperature, 0.5) + _pick_own(texts, all_images, temperature, 0.5)
