"""Counts of negatives for the log: how many there were, how many were false, and what the filters removed."""

from collections import defaultdict

import torch
from torch import Tensor

from moco.distributed.collectives import total, world_size
from moco.losses.logits import same
from moco.losses.selection import Tags

Metrics = dict[str, Tensor | float]


def matches(own: Tensor, stored: Tensor) -> Tensor:
    """For each of `own`, how many of `stored` equal it, with no (N, M) matrix. −1 matches nothing."""
    ordered = own.sort().values
    places = torch.searchsorted(ordered, stored.contiguous()).clamp_max_(len(own) - 1)
    counts = torch.zeros_like(own).scatter_add_(0, places, (ordered[places] == stored).long())
    return counts[torch.searchsorted(ordered, own.contiguous())] * (own >= 0)


class Tally:
    def __init__(self, anchors: int, offered: Tensor | int) -> None:
        self.anchors, self.offered = anchors, offered
        self.used: list[Tensor] = []
        self.sums: dict[str, Tensor | float] = defaultdict(float)

    def add(self, filters: dict[str, Tensor], kept: Tensor, anchors: Tags, candidates: Tags) -> None:
        self.used.append(kept.sum(1))
        self.sums["class"] += (kept & same(anchors.labels, candidates.labels)).sum()
        for name, removed in filters.items():
            self.sums[f"removed_by_{name}"] += removed.sum()

    def count_by_tags(self, anchors: Tags, candidates: Tags, masked: bool) -> None:
        removed = matches(anchors.ids, candidates.ids) * masked
        self.used.append(len(candidates.ids) - removed)
        self.sums["class"] += (matches(anchors.labels, candidates.labels) - removed).sum()
        if masked:
            self.sums["removed_by_id"] += removed.sum()

    def metrics(self, won: Tensor, labelled: bool, positives: Tensor | int = 1) -> Metrics:
        used = (torch.cat(self.used) if self.used else torch.zeros_like(won)).float()
        found: Metrics = {
            "chance": (used + positives).log().mean(),
            "pair_accuracy": 100 * won.float().mean(),
            "negatives": used.mean(),
        }
        of_class = self.sums.pop("class", 0.0)
        if labelled:
            found["same_class_share"] = of_class * world_size() / total(used.sum()).clamp_min(1)
        offered = torch.as_tensor(self.offered * self.anchors).clamp_min(1)
        return found | {name: count / offered for name, count in self.sums.items()}
