"""What queries are contrasted with, and which of those candidates count as each query's negatives.

Likely false negatives are filtered out first. Among the rest, all are used, or a random or the hardest few.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from moco.distributed.collectives import total, world_size
from moco.losses.logits import anchor_losses, same, unit
from moco.losses.stats import LossStats, NegativeCounts

_ID_LIMIT = 1 << 31  # above any id, so that two ids pack into one integer


@dataclass(frozen=True)
class Tags:
    """The sample ids and labels of some features. Samples of equal content share an id, and −1 is unknown."""

    ids: Tensor
    labels: Tensor

    def __getitem__(self, rows: slice | Tensor) -> "Tags":
        return Tags(self.ids[rows], self.labels[rows])

    def __add__(self, other: "Tags") -> "Tags":
        return Tags(torch.cat([self.ids, other.ids]), torch.cat([self.labels, other.labels]))

    @staticmethod
    def of(features: Tensor, ids: Tensor | None = None, labels: Tensor | None = None) -> "Tags":
        unknown = torch.full((1,), -1, device=features.device).expand(len(features))
        return Tags(unknown if ids is None else ids, unknown if labels is None else labels)

    def unknown(self) -> "Tags":
        return Tags(torch.full_like(self.ids, -1), torch.full_like(self.labels, -1))


class Answers:
    """Which passages answer which question, where a question may have several."""

    def __init__(self, pairs: Tensor) -> None:
        """`pairs` (M, 2) are the ids of a question and of a passage that answers it."""
        self._packed = (pairs[:, 0] * _ID_LIMIT + pairs[:, 1]).sort().values

    def _contains(self, questions: Tensor, passages: Tensor) -> Tensor:
        packed = (questions * _ID_LIMIT + passages).contiguous()
        return self._packed[torch.searchsorted(self._packed, packed).clamp_max(len(self._packed) - 1)] == packed

    def between(self, first: Tensor, second: Tensor) -> Tensor:
        """(N, K), for pairs (N, 2) and (K, 2): where the passage of either answers the question of the other."""
        return self._contains(first[:, :1], second[:, 1]) | self._contains(second[:, 0], first[:, 1:])


def highest(scores: Tensor, count: int) -> Tensor:
    """Mask of each row's `count` highest finite scores. Ties go to the lower index."""
    finite = scores > -math.inf
    if count >= scores.shape[1]:
        return finite
    cut = scores.topk(count, sorted=False).values.amin(1, keepdim=True)
    above, tied = scores > cut, scores == cut
    return finite & (above | (tied & (tied.cumsum(1, dtype=torch.int32) <= count - above.sum(1, keepdim=True))))


@dataclass(frozen=True)
class Selection:
    """The `negatives.*` settings: four filters, and then a choice of `count`, at random unless `mined`."""

    same_id: bool = False
    same_label: bool = False
    max_similarity: float | None = None
    positive_margin: float | None = None
    count: int | None = None
    mined: bool = False
    skip: int = 0
    answers: Answers | None = None  # with `same_id`, a question's other answers are no negatives either

    @property
    def needs_similarities(self) -> bool:
        return any(limit is not None for limit in (self.max_similarity, self.positive_margin, self.count))

    def by_tags(self, queries: Tags, candidates: Tags) -> dict[str, Tensor]:
        removed = {}
        if self.same_id:
            removed["id"] = same(queries.ids, candidates.ids)
            if self.answers is not None:
                removed["id"] |= self.answers.between(queries.ids, candidates.ids)
        if self.same_label:
            removed["label"] = same(queries.labels, candidates.labels)
        return removed

    def filters(self, similarity: Tensor, positive: Tensor, queries: Tags, candidates: Tags) -> dict[str, Tensor]:
        """What each active filter would remove from `similarity` (B, K), given the positives' similarity (B,)."""
        removed = self.by_tags(queries, candidates)
        if self.max_similarity is not None:
            removed["similarity"] = similarity > self.max_similarity
        if self.positive_margin is not None:
            removed["margin"] = similarity > positive[:, None] - self.positive_margin
        return removed

    def choose(
        self, similarity: Tensor, offered: Tensor, filters: dict[str, Tensor], priority: Tensor | None
    ) -> Tensor:
        """Of those that no filter removes, `count` a row: the most similar, or those of highest random `priority`."""
        eligible = offered
        for removed in filters.values():
            eligible = eligible & ~removed
        if self.count is None:
            return eligible
        scores = torch.where(eligible, similarity if priority is None else priority, -math.inf)
        chosen = highest(scores, self.count + self.skip)
        return chosen & ~highest(scores, self.skip) if self.skip else chosen

    def hardest(self, similarity: Tensor, positive: Tensor, queries: Tags, candidates: Tags) -> Tensor:
        """What `choose` would mine, found faster by filtering only a shortlist. This waits for the device."""
        count, width = self.count or 0, similarity.shape[1]
        length = 2 * (count + self.skip) + 2
        while True:
            best, columns = similarity.topk(min(length, width))
            columns = columns.unique()
            short = similarity[:, columns]
            # A column that only another row listed could hide a better one that is on no list.
            listed = short > best[:, -1:] if length < width else torch.ones_like(short, dtype=torch.bool)
            chosen = self.choose(short, listed, self.filters(short, positive, queries, candidates[columns]), None)
            if length >= width or bool((chosen.sum(1) == count).all()):
                return torch.zeros_like(similarity, dtype=torch.bool).index_copy_(1, columns, chosen)
            length *= 8


@dataclass(frozen=True)
class Candidates:
    """Features, with all that decides which of them are a query's negatives.

    A loss takes this in place of a plain tensor, and then normalises nothing.
    """

    features: Tensor  # (K, D)
    tags: Tags
    queries: Tags  # (B,)
    selection: Selection
    filled: Tensor | None = None  # how many rows, from the first, hold a feature; None: all
    offered: Tensor | None = None  # (K,) or (B, K): which may be negatives at all
    as_positives: Tensor | None = None  # (K,): which may be positives, in a loss with labels; None: all
    own: Tensor | None = None  # (B,) the row that comes from the query's own place in the batch
    encoded: tuple[Tensor, Tensor] | None = None  # the step of each row's encoding (K,), and this step
    weights: Tensor | None = None  # (K,) factors on the logits of negatives
    priority: Tensor | None = None  # (K,) for a random choice
    half: bool = False  # whether products may take half-precision operands
    across_ranks: bool = False  # whether the queries are one rank's part of a batch
    stats: LossStats | None = None  # where a loss records its metrics; None on steps that are not logged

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
        """(K,) or (B, K): which rows hold a feature and are offered."""
        filled = self.rows >= 0 if self.filled is None else self.rows < self.filled
        return filled if self.offered is None else filled & self.offered

    @property
    def allowed(self) -> Tensor:
        """(B, K): which are available and pass the filters. A query's class passes unless it is filtered too."""
        allowed = self.available.expand(len(self.queries.labels), -1)
        for removed in self.selection.by_tags(self.queries, self.tags).values():
            allowed = allowed & ~removed
        return allowed

    def is_own(self) -> Tensor:
        """(B, K). Without `own`, query i has row i."""
        rows = self.rows
        return (rows[: len(self.queries.labels)] if self.own is None else self.own)[:, None] == rows

    def without_own_sample(self) -> "Candidates":
        """For candidates among which each query's positive stands: it must never be a negative too."""
        return replace(self, selection=replace(self.selection, same_id=True))

    def mean(self, losses: Tensor, counted: Tensor) -> Tensor:
        """Over the counted queries. The ranks' results average to that of the batch, however these are spread."""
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


def chosen_negatives(
    similarity: Tensor,
    positive: Tensor,
    candidates: Candidates,
    excluded: Tensor | None = None,
    weight: Tensor | float = 1.0,
) -> Tensor:
    """(B, K): each row's negatives, after the filters and the choice. They are logged as those of a softmax.

    A row may have any number of positives. What is `excluded` is neither a positive nor a negative.
    """
    offered = candidates.available & ~(positive if excluded is None else positive | excluded)
    selection, stats, similarity = candidates.selection, candidates.stats, similarity.detach()
    positive_similarity = similarity.new_zeros(len(similarity))  # only filters by similarity and the log read it
    if selection.needs_similarities or stats is not None:
        positive_similarity = (similarity * positive).sum(1) / positive.sum(1).clamp_min(1)
    filters = selection.filters(similarity, positive_similarity, candidates.queries, candidates.tags)
    kept = selection.choose(similarity, offered, filters, candidates.priority)
    if stats is not None:
        counts, counted = NegativeCounts(total(offered.sum()) / world_size()), positive.any(1)
        counts.add(filters, offered, kept, same(candidates.queries.labels, candidates.labels))
        hardest = F.pad(similarity.masked_fill(~kept, -math.inf), (0, 1), value=-math.inf).amax(1)
        correct = (positive_similarity > hardest) & counted
        metrics = counts.metrics(correct, stats.labelled, positive.sum(1).clamp_min(1))
        stats.add(metrics | {"dropped_anchors": (~counted).sum() * world_size()}, weight)
    return kept


def softmax_loss(
    similarity: Tensor,
    logits: Tensor,
    positive: Tensor,
    candidates: Candidates,
    excluded: Tensor | None = None,
    weight: Tensor | float = 1.0,
) -> Tensor:
    """`weight` times the mean cross-entropy of `logits` (B, K), over each row's positives and chosen negatives."""
    kept = chosen_negatives(similarity, positive, candidates, excluded, weight)
    return weight * candidates.mean(*anchor_losses(logits, positive, kept))
