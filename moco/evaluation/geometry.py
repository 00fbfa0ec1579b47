"""The shape of a set of features. Each measure takes a fixed draw of bounded size."""

import numpy as np
import torch
from torch import Tensor

from moco.data.draws import subset
from moco.evaluation.polling import Poll, never
from moco.losses.logits import unit

_SAMPLE = 25_600
_PAIRWISE_SAMPLE = 4096
_PICTURE_SAMPLE = 1500
_KMEANS_STARTS = 3


def alignment(first: Tensor, second: Tensor) -> float:
    return float((unit(first) - unit(second)).square().sum(1).mean())


def uniformity(features: Tensor) -> float:
    return float(
        torch.pdist(unit(features[subset(len(features), _PAIRWISE_SAMPLE)])).square().mul(-2).exp().mean().log()
    )


def effective_rank(features: Tensor) -> float:
    """RankMe."""
    singular = torch.linalg.svdvals(features[subset(len(features), _SAMPLE)])
    shares = singular / singular.sum().clamp_min(1e-12) + 1e-7
    return float((-shares * shares.log()).sum().exp())


def clustering(features: Tensor, labels: np.ndarray, poll: Poll = never) -> dict[str, float]:
    from sklearn.cluster import KMeans
    from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

    rows = subset(len(features), _SAMPLE)
    points, random, fits = unit(features[rows]).numpy(), np.random.RandomState(0), []
    for _ in range(_KMEANS_STARTS):  # what n_init does, with a chance to stop between starts
        poll()
        fits.append(KMeans(len(np.unique(labels[rows])), n_init=1, random_state=random).fit(points))
    found = min(fits, key=lambda fit: fit.inertia_).labels_
    return {
        "nmi": 100 * float(normalized_mutual_info_score(labels[rows], found)),
        "ari": 100 * float(adjusted_rand_score(labels[rows], found)),
    }


def tsne(features: Tensor, labels: np.ndarray) -> list[tuple[float, float, int]]:
    from sklearn.manifold import TSNE

    rows = subset(len(features), _PICTURE_SAMPLE)
    if len(rows) < 4 or features.shape[1] < 2:
        return []
    points = TSNE(perplexity=min(30, (len(rows) - 1) / 3), random_state=0).fit_transform(unit(features[rows]).numpy())
    return [(round(x, 2), round(y, 2), label) for (x, y), label in zip(points.tolist(), labels[rows].tolist())]
