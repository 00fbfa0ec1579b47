"""Which candidates count as negatives: filter out likely false ones, then choose among the rest."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from moco.losses.answers import Answers
from moco.losses.logits import same


@dataclass(frozen=True)
class Tags:
    """What some features are of: ids, equal where the content is, and labels. −1 is unknown."""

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
    same_id: bool = False
    same_label: bool = False
    max_similarity: float | None = None
    positive_margin: float | None = None
    count: int | None = None
    mined: bool = False
    skip: int = 0
    answers: Answers | None = None  # with `same_id`, a question's other right passages are no negatives either

    @property
    def by_id_alone(self) -> bool:
        return not self.same_label and self.max_similarity is self.positive_margin is self.count is None

    def by_tags(self, anchors: Tags, candidates: Tags) -> dict[str, Tensor]:
        found = {}
        if self.same_id:
            found["id"] = same(anchors.ids, candidates.ids)
            if self.answers is not None:
                found["id"] |= self.answers.between(anchors.ids, candidates.ids)
        if self.same_label:
            found["label"] = same(anchors.labels, candidates.labels)
        return found

    def filters(self, similarity: Tensor, positive: Tensor, anchors: Tags, candidates: Tags) -> dict[str, Tensor]:
        """What each active filter would remove from `similarity` (N, M), given the positives' similarity (N,)."""
        found = self.by_tags(anchors, candidates)
        if self.max_similarity is not None:
            found["similarity"] = similarity > self.max_similarity
        if self.positive_margin is not None:
            found["margin"] = similarity > positive[:, None] - self.positive_margin
        return found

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

    def hardest(self, similarity: Tensor, positive: Tensor, anchors: Tags, candidates: Tags) -> Tensor:
        """What `choose` mines from all of `similarity`. It filters only a shortlist, whose length the host reads."""
        count, width = self.count or 0, similarity.shape[1]
        length = 2 * (count + self.skip) + 2
        while True:
            best, columns = similarity.topk(min(length, width))
            columns = columns.unique()
            short = similarity[:, columns]
            # Columns from the lists of other rows could hide better ones that are on no list.
            listed = short > best[:, -1:] if length < width else torch.ones_like(short, dtype=torch.bool)
            chosen = self.choose(short, listed, self.filters(short, positive, anchors, candidates[columns]), None)
            if length >= width or bool((chosen.sum(1) == count).all()):
                return torch.zeros_like(similarity, dtype=torch.bool).index_copy_(1, columns, chosen)
            length *= 8
