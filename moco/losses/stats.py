"""What a loss reports for the log: how many negatives there were, how many were false, and what was filtered out."""

import torch
from torch import Tensor

from moco.distributed.collectives import total, world_size

Metrics = dict[str, Tensor | float]


def matches(own: Tensor, stored: Tensor) -> Tensor:
    """For each of `own`, how many of `stored` equal it, with no (N, M) matrix. −1 matches nothing."""
    ordered = own.sort().values
    places = torch.searchsorted(ordered, stored.contiguous()).clamp_max_(len(own) - 1)
    counts = torch.zeros_like(own).scatter_add_(0, places, (ordered[places] == stored).long())
    return counts[torch.searchsorted(ordered, own.contiguous())] * (own >= 0)


class LossStats:
    """The metrics of each term of one step's loss."""

    def __init__(self, labelled: bool) -> None:
        self.labelled = labelled
        self._terms: dict[str, list[Tensor | float]] = {}

    def add(self, metrics: Metrics, weight: Tensor | float = 1.0) -> None:
        """`weight` is the term's factor in the loss."""
        for name, value in metrics.items():
            self._terms.setdefault(name, []).append(value * weight if name == "chance" else value)

    def discard(self, name: str) -> None:
        del self._terms[name]

    def metrics(self, scale: float, summed: bool = True) -> Metrics:
        """Means over the terms. The chance level adds up as the loss does, and is scaled as it is.

        Unless the loss is known to be `summed` from its terms, several of them give no chance level.
        """
        return {
            name: sum(values) * (scale if name == "chance" else 1 / len(values))
            for name, values in self._terms.items()
            if name != "chance" or summed or len(values) == 1
        }


class NegativeCounts:
    """For one term of the loss, added up over blocks of queries."""

    def __init__(self, offered: Tensor) -> None:
        self.offered = offered  # pairs of a query and a candidate, before filtering
        self.used: list[Tensor] = []  # negatives of each query
        self.sums: dict[str, Tensor] = {}

    def _count(self, name: str, counts: Tensor) -> None:
        self.sums[name] = self.sums[name] + counts.sum() if name in self.sums else counts.sum()

    def add(self, filters: dict[str, Tensor], offered: Tensor, kept: Tensor, same_class: Tensor) -> None:
        """From masks (B, K)."""
        self.used.append(kept.sum(1))
        self._count("same_class", kept & same_class)
        for name, removed in filters.items():
            self._count(f"removed_by_{name}", removed & offered)

    def add_totals(self, available: Tensor, same_id: Tensor | None, same_class: Tensor) -> None:
        """From counts (B,), where the only filter is by id. `same_id` is None if that is off too."""
        removed = torch.zeros_like(same_class) if same_id is None else same_id
        self.used.append(available - removed)
        self._count("same_class", (same_class - removed).clamp_min(0))
        if same_id is not None:
            self._count("removed_by_id", removed)

    def metrics(self, correct: Tensor, labelled: bool, positives: Tensor | int = 1) -> Metrics:
        """`correct` (B,) is true where a query's positive beat all its negatives."""
        used = torch.cat(self.used).float()
        metrics: Metrics = {
            "chance": (used + positives).log().mean(),
            "pair_accuracy": 100 * correct.float().mean(),
            "negatives": used.mean(),
        }
        same_class = self.sums.pop("same_class")
        if labelled:
            metrics["same_class_share"] = same_class * world_size() / total(used.sum()).clamp_min(1)
        return metrics | {name: count / self.offered.clamp_min(1) for name, count in self.sums.items()}
