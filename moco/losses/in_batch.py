"""Losses whose negatives are the rest of the batch. Between plain tensors, similarity is the cosine."""

from dataclasses import replace

import torch
from torch import Tensor

from moco.losses.candidates import Candidates, Selection, Tags, by_cosine, softmax_loss
from moco.losses.logits import Temperature, check_temperature, products, same, unit

Others = Tensor | Candidates


def _pick_own(anchors: Tensor, others: Others, temperature: Temperature, weight: Tensor | float = 1.0) -> Tensor:
    check_temperature(temperature)
    anchors, candidates = by_cosine(anchors, others)
    if len(candidates.features) < len(anchors):
        raise ValueError(f"{len(anchors)} anchors need as many positives; got {len(candidates.features)}.")
    similarity = products(anchors, candidates.features)
    return softmax_loss(similarity, similarity / temperature, candidates.is_own(), candidates, weight=weight)


def in_batch(anchors: Tensor, candidates: Others, temperature: Temperature) -> Tensor:
    """SimCSE and multiple-negatives ranking: row i of `candidates` is anchor i's positive, the rest negatives."""
    return _pick_own(anchors, candidates, temperature)


def against_given(queries: Tensor, candidates: Candidates, first: int, temperature: Temperature) -> Tensor:
    """`in_batch` against the data's own negatives alone, which are the rows from `first` on."""
    assert candidates.own is not None
    positive = (queries * candidates.features.index_select(0, candidates.own)).sum(1, keepdim=True)
    similarity = torch.cat([positive, products(queries, candidates.features[first:])], 1)
    rows = slice(first - 1, None)  # one row more, which stands for each query's positive
    rest = replace(
        candidates,
        features=candidates.features[rows],
        tags=candidates.tags[rows],
        own=torch.zeros_like(candidates.own),
        filled=None if candidates.filled is None else candidates.filled - rows.start,
        priority=None if candidates.priority is None else candidates.priority[rows],
    )
    return softmax_loss(similarity, similarity / temperature, rest.is_own(), rest)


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
    return softmax_loss(similarity, similarity / temperature, positive, candidates, excluded=itself)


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
