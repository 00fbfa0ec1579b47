"""The scores that can rank encoders, and the one that ranks a run's checkpoints and a sweep's trials."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from moco.config import registry
from moco.config.schema import Config


class Score(NamedTuple):
    title: str
    meaning: str
    metrics: tuple[str, ...]  # the values of eval.metrics that give it
    percent: bool = True
    lower_is_better: bool = False
    most_samples: int | None = None  # a larger split is scored on a draw of this many

    @property
    def sign(self) -> int:
        return -1 if self.lower_is_better else 1

    @property
    def label(self) -> str:
        return f"{self.title} (%)" if self.percent else self.title

    @property
    def which_is_better(self) -> str:
        return f"{'Lower' if self.lower_is_better else 'Higher'} is better."

    @property
    def explanation(self) -> str:
        return f"{self.meaning} {self.which_is_better}"


def _accuracy(title: str, classifier: str, metric: str) -> Score:
    return Score(title, f"Percent of held-out samples that are classified rightly by {classifier}.", (metric,))


def _retrieval(title: str, meaning: str) -> Score:
    return Score(title, meaning, ("retrieval", "recall_at_10"), most_samples=10_000)


def _clustering(title: str, meaning: str) -> Score:
    return Score(title, meaning, ("clustering",), most_samples=25_600)


_KNN, _PROBE = "a vote of their nearest training samples", "a linear classifier on the frozen features"
_TUNED = "the whole backbone, fine-tuned"
_BALANCED = ", with every class weighted equally"
# The loss is absent on purpose: its chance level grows with the number of negatives.
_SHIPPED = {
    "knn": _accuracy("kNN accuracy", _KNN, "knn"),
    "linear": _accuracy("Linear probe accuracy", _PROBE, "linear"),
    "prototype": _accuracy("Prototype accuracy", "the nearest class mean", "prototype"),
    "linear_10_percent": _accuracy("Linear probe, 10% of labels", f"{_PROBE}, from 10% of the labels", "few_labels"),
    "linear_1_percent": _accuracy("Linear probe, 1% of labels", f"{_PROBE}, from 1% of the labels", "few_labels"),
    "finetune": _accuracy("Fine-tuned accuracy", _TUNED, "finetune"),
    "finetune_10_percent": _accuracy("Fine-tuned, 10% of labels", f"{_TUNED} on 10% of the labels", "finetune"),
    "finetune_1_percent": _accuracy("Fine-tuned, 1% of labels", f"{_TUNED} on 1% of the labels", "finetune"),
    "knn_balanced": _accuracy("Balanced kNN accuracy", _KNN + _BALANCED, "knn"),
    "linear_balanced": _accuracy("Balanced linear probe accuracy", _PROBE + _BALANCED, "linear"),
    "spearman": Score(
        "Spearman correlation", "Rank correlation of held-out pairs' cosines with their given scores.", ("spearman",)
    ),
    "recall_at_10": _retrieval("Recall@10", "How often a query's ten nearest hold a right answer."),
    "zero_shot": _accuracy("Zero-shot accuracy", "the nearest class name", "zero_shot"),
    "nmi": _clustering("NMI", "Normalised mutual information of k-means clusters and the classes."),
    "ari": _clustering("ARI", "Agreement of k-means clusters with the classes, where chance is 0."),
    "recall_at_1": _retrieval("Recall@1", "How often a query's nearest is a right answer."),
    "recall_at_5": _retrieval("Recall@5", "How often a query's five nearest hold a right answer."),
    "ndcg_at_10": _retrieval("NDCG@10", "How near to the top of a query's ten nearest its right answers are."),
    "mrr_at_10": _retrieval("MRR@10", "Mean of 1 / the rank of a query's first right answer, within ten."),
    "map_at_r": Score(
        "MAP@R",
        "Mean precision among a query's R nearest, where R others have its class.",
        ("retrieval",),
        most_samples=10_000,
    ),
}
_WITHOUT_CLASSIFIER = "map_at_r"  # held-out classes that training lacks are scored by retrieval


def known_scores() -> dict[str, Score]:
    """Ours, and each plugin's metric under its own name."""
    scores = dict(_SHIPPED)
    for part in registry.parts("eval.metrics"):
        name = part.name if part.foreign else part.traits.score
        if name and name not in scores:
            meaning = f"The metric {part.name}, on held-out data."
            scores[name] = Score(name, meaning, (part.name,), not part.foreign, part.traits.lower_is_better)
    return scores


def configured_scores(config: Config) -> list[str]:
    """What `eval.metrics` gives, in its order, with each metric's main score first."""
    known, names = known_scores(), []
    for part in config.metric_parts:
        given = [name for name, score in known.items() if part.name in score.metrics]
        names += sorted(given, key=lambda name: name != part.traits.score)
    return names


def ranking_scores(configs: Iterable[Config], measured: Container[str], named: str | None = None) -> list[str]:
    """The measured scores in order of preference. The first one ranks."""
    configured = [configured_scores(config) for config in configs]
    first = [names[0] for names in configured if names]
    others = [name for names in configured for name in names]
    known = known_scores()
    preferred = dict.fromkeys([named or "", *first, _WITHOUT_CLASSIFIER, *others, *known])
    return [name for name in preferred if name in known and name in measured]
