"""Labelled losses and a user's own, adapted to the call that a method makes: `loss(queries, keys, candidates)`.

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
from moco.losses.logits import products
from moco.system.seeding import repeated, seeded


def supcon(queries: Tensor, keys: Any, candidates: Candidates, temperature: float) -> Tensor:
    return labelled.supcon(queries, candidates.queries.labels, temperature, candidates, keys=keys)


def cpl(queries: Tensor, keys: Any, candidates: Candidates, temperature: float, margin: float, slope: float) -> Tensor:
    return labelled.cpl(queries, candidates.queries.labels, candidates, None, temperature, margin, slope, keys=keys)


def contrastive(queries: Tensor, keys: Any, candidates: Candidates, margin: float) -> Tensor:
    return labelled.contrastive(queries, candidates.queries.labels, candidates, None, margin, keys=keys)


def conpl(
    queries: Tensor, keys: Any, candidates: Candidates, classes: int, normalised: bool, closeness: float
) -> Tensor:
    prototypes = labelled.class_means(candidates, classes, normalised)
    return labelled.conpl(queries, candidates.queries.labels, prototypes, closeness, overall=True)


@torch.no_grad()
def _selected(queries: Tensor, keys: Any, candidates: Candidates) -> Candidates:
    """Apply and log the selection on behalf of a loss that only reads `allowed`."""
    selection, stats = candidates.selection, candidates.stats
    if stats is not None and keys is not None:
        infonce.info_nce(queries, keys, candidates, 1.0)  # for the counts that it records
        stats.discard("chance")  # which would be InfoNCE's
    if not selection.needs_similarities:
        return candidates
    similarity = products(queries, candidates.features)
    positive = similarity.amax(1) if keys is None else (queries * keys).sum(1)
    filters = selection.filters(similarity, positive, candidates.queries, candidates.tags)
    offered = candidates.available.expand_as(similarity)
    return replace(candidates, offered=selection.choose(similarity, offered, filters, candidates.priority))


class PerQueryLoss:
    """A loss that gives one value a query, and leaves the choice of negatives to `Candidates.allowed`."""

    def __init__(self, loss: Callable[..., Tensor], name: str, check: bool) -> None:
        self.loss, self.name, self._unchecked = loss, name, check

    def _check(self, queries: Tensor, keys: Any, candidates: Candidates) -> None:
        expected = repeated(self.name, lambda: self.loss(queries, keys, candidates), queries.device)
        if candidates.filled is None:
            return
        # Rows that are not yet filled hold nothing, so it must not matter what stands there.
        empty = candidates.rows[:, None] >= candidates.filled
        altered = replace(candidates, features=torch.where(empty, queries[0], candidates.features))
        with seeded(0, queries.device):
            found = self.loss(queries, keys, altered)
        if not torch.allclose(found, expected, atol=1e-4, equal_nan=True):
            raise MocoError(f"{self.name} reads rows of the queue that hold no key yet. Mask by `candidates.allowed`.")

    def __call__(self, queries: Tensor, keys: Any, candidates: Candidates) -> Tensor:
        candidates = _selected(queries, keys, candidates)
        losses = self.loss(queries, keys, candidates)
        if not isinstance(losses, Tensor) or losses.shape != (len(queries),):
            found = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise MocoError(f"{self.name} must give one loss for each query, ({len(queries)},); it gave {found}.")
        if self._unchecked:
            self._unchecked = False
            self._check(queries.detach(), keys, candidates)
        return losses.mean()
