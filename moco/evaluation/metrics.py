"""The metrics that `eval.metrics` names. Each names what it needs of `Material`, and gives one score or several."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Eval
from moco.data.source import Retrieval, Similarity
from moco.evaluation import classifiers, ranking
from moco.evaluation import geometry as shape
from moco.evaluation.features import taken
from moco.evaluation.finetune import SHARES, FineTuning
from moco.evaluation.polling import Poll
from moco.losses.logits import unit

Scores = dict[str, float]
Judge = Callable[[str, np.ndarray], Scores]  # of predictions, under a name; the first also give the confused pairs


def knn(
    train_features: Tensor,
    train_labels: np.ndarray,
    features: Tensor,
    judge: Judge,
    settings: Eval,
    device: torch.device,
    poll: Poll,
) -> Scores:
    k, temperature = settings.knn_k, settings.knn_temperature
    return judge("knn", classifiers.knn(train_features, train_labels, features, device, k, temperature, poll))


def linear(
    train_features: Tensor,
    train_labels: np.ndarray,
    features: Tensor,
    judge: Judge,
    published_probe: Callable[[], np.ndarray] | None,
    device: torch.device,
    poll: Poll,
) -> Scores:
    if published_probe:
        return judge("linear", published_probe())
    return judge("linear", classifiers.linear_probe(train_features, train_labels, features, device, poll))


def few_labels(
    train_features: Tensor, train_labels: np.ndarray, features: Tensor, judge: Judge, device: torch.device, poll: Poll
) -> Scores:
    scores: Scores = {}
    for percent in (10, 1):
        rows = classifiers.labelled_share(train_labels, percent)
        predicted = classifiers.linear_probe(taken(train_features, rows), train_labels[rows], features, device, poll)
        scores |= judge(f"linear_{percent}_percent", predicted)
    return scores


def finetune(fine_tuning: FineTuning, judge: Judge, settings: Eval, details: dict[str, Any], poll: Poll) -> Scores:
    def scores(backbone: torch.nn.Module, rate: float, suffix: str = "") -> Scores:
        found: Scores = {}
        for name, percent in reversed(SHARES.items()):
            found |= judge(name + suffix, fine_tuning.predictions(backbone, percent, rate, poll))
        return found

    trained = scores(fine_tuning.encoder.tower(0).backbone, settings.finetune_lr)
    if "from_scratch" not in details:  # it is the same at each of a run's evaluations
        details["from_scratch"] = scores(fine_tuning.untrained(), settings.scratch_lr, "_scratch")
    return dict(sorted((trained | details["from_scratch"]).items()))


def prototype(
    train_features: Tensor, train_labels: np.ndarray, features: Tensor, judge: Judge, device: torch.device, poll: Poll
) -> Scores:
    return judge("prototype", classifiers.nearest_prototype(train_features, train_labels, features, device, poll))


def retrieval(features: Tensor, labels: np.ndarray, device: torch.device, poll: Poll) -> Scores:
    return ranking.class_retrieval(features, labels, device, poll)


def clustering(features: Tensor, labels: np.ndarray, poll: Poll) -> Scores:
    return shape.clustering(features, labels, poll)


def geometry(features: Tensor, views: list[Tensor]) -> Scores:
    scores = {"uniformity": shape.uniformity(features), "effective_rank": shape.effective_rank(features)}
    return scores | ({"alignment": shape.alignment(*views)} if views else {})


def spearman(features: Tensor, others: Tensor, task: Similarity) -> Scores:
    from scipy.stats import spearmanr

    cosines = (unit(features) * unit(others)).sum(1).numpy()
    if np.ptp(cosines) == 0 or np.ptp(task.scores) == 0:  # undefined on constant input
        return {}
    return {"spearman": 100 * float(spearmanr(cosines, task.scores).statistic)}


def recall_at_10(
    features: Tensor, others: Tensor, task: Retrieval, cosine: bool, device: torch.device, poll: Poll
) -> Scores:
    retrieve = partial(ranking.pair_retrieval, excluded=task.excluded, device=device, poll=poll)
    scores = retrieve(features, others, task.relevant, normalise=cosine, judged=task.judged)
    if task.both_ways:
        reverse = retrieve(others, features, task.relevant[:, ::-1], normalise=cosine)
        scores |= {f"reverse_{name}": value for name, value in reverse.items()}
    if task.popularity is not None:
        anyone, counts = torch.ones(len(features), 1), torch.from_numpy(task.popularity)[:, None]
        popular = retrieve(anyone, counts, task.relevant, normalise=False)
        scores |= {f"popular_{name}": popular[name] for name in ("recall_at_10", "ndcg_at_10")}
    return scores


def zero_shot(features: Tensor, labels: np.ndarray, prompts: Tensor, device: torch.device, poll: Poll) -> Scores:
    predicted = classifiers.nearest_prototype(prompts, np.arange(len(prompts)), features, device, poll)
    return classifiers.accuracies("zero_shot", predicted, labels)
