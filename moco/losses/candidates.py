"""What queries are contrasted with, and the softmax over it that every loss but the fused InfoNCE ends in."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moco.distributed.collectives import total, world_size
from moco.losses.logits import anchor_losses, unit
from moco.losses.selection import Selection, Tags
from moco.losses.tally import Log, Tally


@dataclass(frozen=True)
class Candidates:
    """Features with all that decides which of them are a query's negatives.

    A loss takes this in place of a plain tensor, and then normalises nothing.
    """

    features: Tensor  # (K, D)
    tags: Tags
    queries: Tags  # (B,)
    selection: Selection
    filled: Tensor | None = None  # how many rows, from the first, hold a feature; None: all
    offered: Tensor | None = None  # (K,) or (B, K): which may be negatives at all
    own: Tensor | None = None  # (B,) the row that comes from the query's own place in the batch
    encoded: tuple[Tensor, Tensor] | None = None  # the step of each row's encoding (K,), and this step
    weights: Tensor | None = None  # (K,) factors on the logits of negatives
    priority: Tensor | None = None  # (K,) for a random choice
    half: bool = False  # whether products may take half-precision operands
    across_ranks: bool = False  # whether the queries are one rank's part of a batch
    log: Log | None = None

    @property
    def ids(self) -> Tensor:
        return self.tags.ids

    @property
    def labels(self) -> Tensor:
        return self.tags.labels

    @property
    def ages(self) -> Tensor:
        """(K,) steps since each was encoded."""
        if self.encoded is None:
            return torch.zeros_like(self.labels)
        return (self.encoded[1] - self.encoded[0]).clamp_min_(0)

    @property
    def rows(self) -> Tensor:
        return torch.arange(len(self.labels), device=self.features.device)

    @property
    def available(self) -> Tensor:
        """(K,) which are there and on offer."""
        there = self.rows >= 0 if self.filled is None else self.rows < self.filled
        return there if self.offered is None else there & self.offered

    @property
    def allowed(self) -> Tensor:
        """(B, K) which are available to each query, and pass the filters by id and label."""
        allowed = self.available.expand(len(self.queries.labels), -1)
        for removed in self.selection.by_tags(self.queries, self.tags).values():
            allowed = allowed & ~removed
        return allowed

    def is_own(self) -> Tensor:
        """(B, K). Without `own`, query i has row i."""
        rows = self.rows
        return (rows[: len(self.queries.labels)] if self.own is None else self.own)[:, None] == rows

    def mean(self, losses: Tensor, counted: Tensor) -> Tensor:
        """Across ranks, scaled so that their mean is the mean over all counted queries, however these fall."""
        if self.across_ranks:
            return losses.sum() * world_size() / total(counted.sum()).clamp_min(1)
        return losses.sum() / counted.sum().clamp_min(1)


def by_cosine(
    queries: Tensor, others: Tensor | Candidates, labels: Tensor | None = None, other_labels: Tensor | None = None
) -> tuple[Tensor, Candidates]:
    """Plain tensors, normalised and wrapped. `Candidates` and their queries pass as they are."""
    if isinstance(others, Candidates):
        return queries, others
    return unit(queries), Candidates(
        unit(others), Tags.of(others, labels=other_labels), Tags.of(queries, labels=labels), Selection()
    )


def contrast(
    similarity: Tensor,
    logits: Tensor,
    positive: Tensor,
    candidates: Candidates,
    excluded: Tensor | None = None,
    weight: Tensor | float = 1.0,
) -> Tensor:
    """`weight` times the mean loss, for any number of positives in a row of (B, K). `excluded` are no negatives."""
    offered = candidates.available & ~(positive if excluded is None else positive | excluded)
    selection, plain = candidates.selection, similarity.detach()
    positives = positive.sum(1).clamp_min(1)
    reference = (plain * positive).sum(1) / positives
    filters = selection.filters(plain, reference, candidates.queries, candidates.tags)
    kept = selection.choose(plain, offered, filters, candidates.priority)
    losses, counted = anchor_losses(logits, positive, kept)
    if (log := candidates.log) is not None:
        tally = Tally(total(offered.sum()) / world_size())
        tally.add(filters, offered, kept, candidates.queries, candidates.tags)
        won = reference > F.pad(plain.masked_fill(~kept, -math.inf), (0, 1), value=-math.inf).amax(1)
        dropped = (~counted).sum() * world_size()
        log.add(tally.metrics(won & counted, log.labelled, positives) | {"dropped_anchors": dropped}, weight)
    return weight * candidates.mean(losses, counted)
