"""The losses that `method.loss` names, in the form that all of them have: queries, their keys and candidates.

A labelled loss on a bank or on both views has no keys.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moco.losses import infonce, labelled
from moco.losses.candidates import Candidates
from moco.losses.logits import products


def info_nce(queries: Tensor, keys: Tensor, candidates: Candidates, temperature: float) -> Tensor:
    return infonce.info_nce(queries, keys, candidates, temperature)


def supcon(queries: Tensor, keys: Any, candidates: Candidates, temperature: float) -> Tensor:
    return labelled.supcon(queries, candidates.queries.labels, temperature, candidates, keys=keys)


def cpl(queries: Tensor, keys: Any, candidates: Candidates, temperature: float, margin: float, slope: float) -> Tensor:
    return labelled.cpl(queries, candidates.queries.labels, candidates, None, temperature, margin, slope, keys=keys)


def conpl(
    queries: Tensor, keys: Any, candidates: Candidates, classes: int, normalised: bool, closeness: float
) -> Tensor:
    prototypes = labelled.class_means(candidates, classes, normalised)
    return labelled.conpl(queries, candidates.queries.labels, prototypes, closeness, overall=True)


@torch.no_grad()
def chosen(queries: Tensor, keys: Any, candidates: Candidates) -> Candidates:
    """For a loss that reads only `allowed`: with the filters by similarity and the count applied too, and logged."""
    selection, log = candidates.selection, candidates.log
    if log is not None and keys is not None:
        infonce.info_nce(queries, keys, candidates, 1.0)
        log.forget("chance")  # it is InfoNCE's
    if selection.max_similarity is selection.positive_margin is selection.count is None:
        return candidates
    similarity = products(queries, candidates.features)
    positive = similarity.amax(1) if keys is None else (queries * keys).sum(1)
    filters = selection.filters(similarity, positive, candidates.queries, candidates.tags)
    offered = candidates.available.expand_as(similarity)
    return replace(candidates, offered=selection.choose(similarity, offered, filters, candidates.priority))
