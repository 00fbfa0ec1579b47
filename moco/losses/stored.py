"""The losses that `method.loss` names, in the form that all of them have: queries, their keys and candidates.

A labelled loss on a bank or on both views has no keys.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moco.errors import MocoError
from moco.losses import infonce, labelled
from moco.losses.candidates import Candidates
from moco.losses.in_batch import against_learning
from moco.losses.logits import products
from moco.system.seeding import repeated, seeded


def info_nce(queries: Tensor, keys: Tensor, candidates: Candidates, temperature: float) -> Tensor:
    loss = against_learning if candidates.features.requires_grad else infonce.info_nce
    return loss(queries, keys, candidates, temperature)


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
def _chosen(queries: Tensor, keys: Any, candidates: Candidates) -> Candidates:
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


class ForEachQuery:
    """A loss that gives one value a query, and leaves the choice of negatives to `Candidates.allowed`."""

    def __init__(self, loss: Callable[..., Tensor], name: str, check: bool) -> None:
        self.loss, self.name, self.check = loss, name, check

    def _try(self, queries: Tensor, keys: Any, candidates: Candidates) -> None:
        expected = repeated(self.name, lambda: self.loss(queries, keys, candidates), queries.device)
        # Rows that are not yet filled hold nothing, so it must not matter what stands there.
        empty = candidates.rows[:, None] >= (
            len(candidates.features) if candidates.filled is None else candidates.filled
        )
        with seeded(0, queries.device):
            found = self.loss(
                queries, keys, replace(candidates, features=torch.where(empty, queries[0], candidates.features))
            )
        if not torch.allclose(found, expected, atol=1e-4, equal_nan=True):
            raise MocoError(f"{self.name} reads rows of the queue that hold no key yet. Mask by `candidates.allowed`.")

    def __call__(self, queries: Tensor, keys: Any, candidates: Candidates) -> Tensor:
        candidates = _chosen(queries, keys, candidates)
        losses = self.loss(queries, keys, candidates)
        if not isinstance(losses, Tensor) or losses.shape != (len(queries),):
            found = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise MocoError(f"{self.name} must give one loss for each query, ({len(queries)},); it gave {found}.")
        if self.check:
            self.check = False
            self._try(queries.detach(), keys, candidates)
        return losses.mean()
