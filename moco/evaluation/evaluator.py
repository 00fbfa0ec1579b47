"""Which features each kind of benchmark needs, and which metrics they give."""

from collections.abc import Callable
from functools import partial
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
from moco.evaluation.polling import Poll, never, on_rank_zero
from moco.evaluation.published_probe import published_probe
from moco.losses.logits import unit
from moco.models.encoder import Encoder

Scores = dict[str, float]
Encode = Callable[[Items], Tensor]
Scoring = Callable[[Poll], Scores]  # what is left for rank 0 once everything is encoded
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

    def __call__(self, encoder: Encoder, step: int, poll: Poll = never) -> Scores:
        def encode(items: Items) -> Tensor:
            return encode_items(encoder, items, self.settings.layer, poll)

        benchmark = self.source.benchmark
        if benchmark is None:
            return {}
        if isinstance(benchmark, Similarity):
            return _similarity(benchmark, encode)
        if isinstance(benchmark, Classification):
            scoring = self._classification(benchmark, encode, encoder, step)
        else:
            scoring = self._retrieval(benchmark, encode)
        return on_rank_zero(scoring, poll, self.device) or {}

    def _view(self, view: int) -> Items:
        ids = subset(self.source.size, _ALIGNED_PAIRS)
        return Items(len(ids), lambda rows: self.source.views(ids[rows], {view: hashed(view, ids[rows])})[0])

    def _classification(self, task: Classification, encode: Encode, encoder: Encoder, step: int) -> Scoring:
        settings, device = self.settings, self.device
        gallery = task.train.take(subset(task.train.count, settings.gallery))
        known, answers = np.asarray(gallery.labels), np.asarray(task.held_out.labels)
        k, temperature = settings.knn_k, settings.knn_temperature
        predictors: dict[str, Callable[[Poll], np.ndarray]] = {
            "knn": lambda poll: classifiers.knn(train, known, held, device, k, temperature, poll),
            "linear": lambda poll: classifiers.linear_probe(train, known, held, device, poll),
            "prototype": lambda poll: classifiers.nearest_prototype(train, known, held, device, poll),
        }
        if settings.probe == "imagenet":
            method = self.config.method.name
            predictors["linear"] = lambda _: published_probe(encoder, self.source, held, settings.layer, device, method)
        wanted = [name for name in settings.metrics if name in predictors]
        held = encode(task.held_out)
        train = encode(gallery) if wanted else held
        views = [encode(self._view(view)) for view in (0, 1)] if "geometry" in settings.metrics else []

        def score(poll: Poll) -> Scores:
            predicted = {name: predictors[name](poll) for name in wanted}
            scores: Scores = {name: classifiers.accuracy(labels, answers) for name, labels in predicted.items()}
            if wanted:
                self.state["confused"] = classifiers.confused_pairs(predicted[wanted[0]], answers, task.classes)
            if "retrieval" in settings.metrics:
                scores |= ranking.class_retrieval(held, answers, device, poll)
            if "clustering" in settings.metrics:
                scores |= geometry.clustering(held, answers, poll)
            if views:
                poll()
                scores |= {"uniformity": geometry.uniformity(held), "effective_rank": geometry.effective_rank(held)}
                if not self.source.needs_dropout:  # evaluation has no dropout, so those views would be identical
                    scores["alignment"] = geometry.alignment(*views)
            if self.picture:
                self.state |= {"tsne": geometry.tsne(held, answers), "classes": task.classes}
            return scores

        return score

    def _retrieval(self, task: Retrieval, encode: Encode) -> Scoring:
        queries, candidates = encode(task.queries), encode(task.candidates)
        names = encode(task.class_names) if task.class_names and "zero_shot" in self.settings.metrics else None
        cosine, device = self.config.method.similarity == "cosine", self.device

        def score(poll: Poll) -> Scores:
            retrieve = partial(ranking.pair_retrieval, excluded=task.excluded, device=device, poll=poll)
            scores = retrieve(queries, candidates, task.relevant, normalise=cosine)
            if task.both_ways:
                reverse = retrieve(candidates, queries, task.relevant[:, ::-1], normalise=cosine)
                scores |= {f"reverse_{name}": value for name, value in reverse.items()}
            if task.popularity is not None:
                anyone, counts = torch.ones(len(queries), 1), torch.from_numpy(task.popularity)[:, None]
                popular = retrieve(anyone, counts, task.relevant, normalise=False)
                scores |= {f"popular_{name}": popular[name] for name in ("recall_at_10", "ndcg_at_10")}
            if names is not None:
                predicted = classifiers.nearest_prototype(names, np.arange(len(names)), queries, device, poll)
                scores["zero_shot"] = classifiers.accuracy(predicted, np.asarray(task.queries.labels))
            return scores

        return score


def _similarity(task: Similarity, encode: Encode) -> Scores:
    from scipy.stats import spearmanr

    first, second = encode(task.first), encode(task.second)
    cosines = (unit(first) * unit(second)).sum(1).numpy()
    if rank() or np.ptp(cosines) == 0 or np.ptp(task.scores) == 0:  # undefined on constant input
        return {}
    return {"spearman": 100 * float(spearmanr(cosines, task.scores).statistic)}
