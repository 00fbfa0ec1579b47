"""What sweeps and reports both call things: trials, the split, and the scores that can rank."""

from typing import NamedTuple

from moco.config import registry
from moco.config.parse import Settings

SPLIT = "data.held_out"


def describe(values: Settings) -> str:
    return " ".join(str(value) if key == "variant" else f"{key}={value}" for key, value in values.items())


class Score(NamedTuple):
    title: str
    sources: tuple[str, ...]  # the values of eval.metrics that give it
    unit: str = " (%)"


_RETRIEVAL = ("retrieval", "recall_at_10")
# Higher is better for all. Loss is absent on purpose: its chance level grows with the number of negatives.
_QUALITY = {
    "knn": Score("kNN accuracy", ("knn",)),
    "linear": Score("Linear probe accuracy", ("linear",)),
    "prototype": Score("Prototype accuracy", ("prototype",)),
    "linear_10_percent": Score("Linear probe, 10% of labels", ("few_labels",)),
    "linear_1_percent": Score("Linear probe, 1% of labels", ("few_labels",)),
    "knn_balanced": Score("Balanced kNN accuracy", ("knn",)),
    "linear_balanced": Score("Balanced linear probe accuracy", ("linear",)),
    "spearman": Score("Spearman correlation", ("spearman",)),
    "recall_at_10": Score("Recall@10", _RETRIEVAL),
    "zero_shot": Score("Zero-shot accuracy", ("zero_shot",)),
    "nmi": Score("NMI", ("clustering",)),
    "ari": Score("ARI", ("clustering",)),
    "recall_at_1": Score("Recall@1", _RETRIEVAL),
    "recall_at_5": Score("Recall@5", _RETRIEVAL),
    "ndcg_at_10": Score("NDCG@10", _RETRIEVAL),
    "mrr_at_10": Score("MRR@10", _RETRIEVAL),
    "map_at_r": Score("MAP@R", ("retrieval",)),
}


def quality() -> dict[str, Score]:
    """With the foreign metrics, each under its own name."""
    foreign = [part.name for part in registry.parts("eval.metrics") if part.foreign and not part.traits.lower_is_better]
    return _QUALITY | {name: Score(name, (name,), "") for name in foreign}
