"""Which features each kind of benchmark needs, and which metrics they give."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Config
from moco.data.draws import hashed, subset
from moco.data.order import Order
from moco.data.source import Classification, Items, Retrieval, Similarity, Source
from moco.distributed.collectives import rank
from moco.errors import MocoError
from moco.evaluation import classifiers, geometry, ranking
from moco.evaluation.features import encode_items
from moco.evaluation.published_probe import published_probe
from moco.losses.logits import unit
from moco.models.encoder import Encoder

Scores = dict[str, float]
Encode = Callable[[Items], Tensor]
_ALIGNED_PAIRS = 2048


class Evaluator:
    """All ranks call it and share the encoding. Rank 0 alone computes and returns the scores."""

    def __init__(self, config: Config, source: Source, device: torch.device, picture: bool = False) -> None:
        self.config, self.settings = config, config.eval
        self.source, self.device, self.picture = source, device, picture
        self.state: dict[str, Any] = {}  # details of the last evaluation that are not numbers; JSON
        benchmark = source.benchmark
        if "zero_shot" in config.eval.metrics and isinstance(benchmark, Retrieval) and benchmark.class_names is None:
            raise MocoError(f"eval.metrics: zero_shot needs a {config.columns.label} column (columns.label).")

    def steps(self, order: Order) -> set[int]:
        """After which numbers of steps to evaluate."""
        if not self.settings.metrics or self.source.benchmark is None:
            return set()
        parts = min(self.settings.during + 1, order.steps)
        return {order.steps * part // parts for part in range(parts + 1)}

    def __call__(self, encoder: Encoder, step: int, poll: Callable[[], None] = lambda: None) -> Scores:
        def encode(items: Items) -> Tensor:
            return encode_items(encoder, items, self.settings.layer, poll)

        benchmark = self.source.benchmark
        if isinstance(benchmark, Classification):
            return self._classification(benchmark, encode, encoder, step)
        if isinstance(benchmark, Similarity):
            return _similarity(benchmark, encode)
        return self._retrieval(benchmark, encode) if benchmark else {}

    def _view(self, view: int) -> Items:
        ids = subset(self.source.size, _ALIGNED_PAIRS)
        return Items(len(ids), lambda rows: self.source.views(ids[rows], {view: hashed(view, ids[rows])})[0])

    def _classification(self, task: Classification, encode: Encode, encoder: Encoder, step: int) -> Scores:
        settings, device = self.settings, self.device
        gallery = task.train.take(subset(task.train.count, settings.gallery))
        known, answers = np.asarray(gallery.labels), np.asarray(task.held_out.labels)
        predictors: dict[str, Callable[[], np.ndarray]] = {
            "knn": lambda: classifiers.knn(train, known, held, device, settings.knn_k, settings.knn_temperature),
            "linear": lambda: classifiers.linear_probe(train, known, held, device),
            "prototype": lambda: classifiers.nearest_prototype(train, known, held, device),
        }
        if settings.probe == "imagenet":
            predictors["linear"] = lambda: published_probe(encoder, self.source, held, settings.layer, device)
        wanted = [name for name in settings.metrics if name in predictors]
        held = encode(task.held_out)
        train = encode(gallery) if wanted else held
        views = [encode(self._view(view)) for view in (0, 1)] if "geometry" in settings.metrics else []
        if rank():
            return {}
        predicted = {name: predictors[name]() for name in wanted}
        scores: Scores = {name: classifiers.accuracy(labels, answers) for name, labels in predicted.items()}
        if wanted:
            self.state["confused"] = classifiers.confused_pairs(predicted[wanted[0]], answers, task.classes)
        if "retrieval" in settings.metrics:
            scores |= ranking.class_retrieval(held, answers, device)
        if "clustering" in settings.metrics:
            scores |= geometry.clustering(held, answers)
        if views:
            scores |= {"uniformity": geometry.uniformity(held), "effective_rank": geometry.effective_rank(held)}
            if not self.source.needs_dropout:  # evaluation has no dropout, so those views would be identical
                scores["alignment"] = geometry.alignment(*views)
        if self.picture:
            self.state |= {"tsne": geometry.tsne(held, answers), "classes": task.classes}
        return scores

    def _retrieval(self, task: Retrieval, encode: Encode) -> Scores:
        queries, candidates = encode(task.queries), encode(task.candidates)
        names = encode(task.class_names) if task.class_names and "zero_shot" in self.settings.metrics else None
        if rank():
            return {}
        cosine, device = self.config.method.similarity == "cosine", self.device
        scores = ranking.pair_retrieval(queries, candidates, task.relevant, task.excluded, device, cosine)
        if task.both_ways:
            reverse = ranking.pair_retrieval(candidates, queries, task.relevant[:, ::-1], task.excluded, device, cosine)
            scores |= {f"reverse_{name}": value for name, value in reverse.items()}
        if task.popularity is not None:
            anyone, counts = torch.ones(len(queries), 1), torch.from_numpy(task.popularity)[:, None]
            popular = ranking.pair_retrieval(anyone, counts, task.relevant, task.excluded, device, normalise=False)
            scores |= {f"popular_{name}": popular[name] for name in ("recall_at_10", "ndcg_at_10")}
        if names is not None:
            predicted = classifiers.nearest_prototype(names, np.arange(len(names)), queries, device)
            scores["zero_shot"] = classifiers.accuracy(predicted, np.asarray(task.queries.labels))
        return scores


def _similarity(task: Similarity, encode: Encode) -> Scores:
    from scipy.stats import spearmanr

    first, second = encode(task.first), encode(task.second)
    cosines = (unit(first) * unit(second)).sum(1).numpy()
    if rank() or np.ptp(cosines) == 0 or np.ptp(task.scores) == 0:  # undefined on constant input
        return {}
    return {"spearman": 100 * float(spearmanr(cosines, task.scores).statistic)}
