"""What a loss tells the log: how many negatives there were, how many were false, and what the filters removed."""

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


class Log:
    """The metrics of each term of one step's loss."""

    def __init__(self, labelled: bool) -> None:
        self.labelled = labelled
        self._terms: dict[str, list[Tensor | float]] = {}

    def add(self, metrics: Metrics, weight: Tensor | float = 1.0) -> None:
        """`weight` is the term's factor in the loss."""
        for name, value in metrics.items():
            self._terms.setdefault(name, []).append(value * weight if name == "chance" else value)

    def forget(self, name: str) -> None:
        del self._terms[name]

    def metrics(self, scale: float) -> Metrics:
        """Means over the terms. The chance level adds up as the loss does, and is scaled as it is."""
        return {
            name: sum(values) * (scale if name == "chance" else 1 / len(values)) for name, values in self._terms.items()
        }


class Tally:
    def __init__(self, offered: Tensor) -> None:
        self.offered = offered  # pairs of a query and a candidate, before filtering
        self.used: list[Tensor] = []
        self.sums: dict[str, Tensor] = {}

    def _count(self, name: str, counts: Tensor) -> None:
        self.sums[name] = self.sums[name] + counts.sum() if name in self.sums else counts.sum()

    def add(self, filters: dict[str, Tensor], offered: Tensor, kept: Tensor, anchors: Tags, candidates: Tags) -> None:
        self.used.append(kept.sum(1))
        self._count("class", kept & same(anchors.labels, candidates.labels))
        for name, removed in filters.items():
            self._count(f"removed_by_{name}", removed & offered)

    def count_by_tags(self, anchors: Tags, candidates: Tags, count: Tensor, masked: bool) -> None:
        removed = matches(anchors.ids, candidates.ids) if masked else torch.zeros_like(anchors.labels)
        self.used.append(count - removed)
        self._count("class", (matches(anchors.labels, candidates.labels) - removed).clamp_min(0))
        if masked:
            self._count("removed_by_id", removed)

    def metrics(self, won: Tensor, labelled: bool, positives: Tensor | int = 1) -> Metrics:
        used = torch.cat(self.used).float()
        found: Metrics = {
            "chance": (used + positives).log().mean(),
            "pair_accuracy": 100 * won.float().mean(),
            "negatives": used.mean(),
        }
        of_class = self.sums.pop("class")
        if labelled:
            found["same_class_share"] = of_class * world_size() / total(used.sum()).clamp_min(1)
        return found | {name: count / self.offered.clamp_min(1) for name, count in self.sums.items()}
