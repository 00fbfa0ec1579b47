"""Predicting classes from frozen features. Each returns a label for every query."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moco.data.draws import Stream, permutation
from moco.evaluation.features import blocks
from moco.evaluation.neighbours import nearest
from moco.evaluation.polling import Poll, never
from moco.losses.logits import unit
from moco.system.private import dot_rows

_KEPT_ELEMENTS = 1 << 25  # the probe standardises so many features once, and more at every pass
_UNEVEN = 1.5  # the largest class over the smallest


def accuracy(predicted: np.ndarray, labels: np.ndarray) -> float:
    return 100 * float((predicted == labels).mean())


def accuracies(name: str, predicted: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Where the classes are uneven, also the mean of each class's own accuracy."""
    _, index, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    scores = {name: accuracy(predicted, labels)}
    if sizes.max() > _UNEVEN * sizes.min():
        scores[f"{name}_balanced"] = 100 * float((np.bincount(index, predicted == labels) / sizes).mean())
    return scores


def labelled_share(labels: np.ndarray, percent: int) -> np.ndarray:
    """That share of each class's rows, rounded up. The draw is fixed, and a smaller share lies within a larger."""
    shuffled = permutation(len(labels), Stream.SUBSET, len(labels))
    rows, sizes = shuffled[np.argsort(labels[shuffled], kind="stable")], np.bincount(labels)
    place = np.arange(len(rows)) - (sizes.cumsum() - sizes)[labels[rows]]
    return np.sort(rows[100 * place < percent * sizes[labels[rows]]])


def knn(
    train: Tensor,
    labels: np.ndarray,
    queries: Tensor,
    device: torch.device,
    k: int = 200,
    temperature: float = 0.1,
    poll: Poll = never,
) -> np.ndarray:
    known, classes, predicted = torch.from_numpy(labels), int(labels.max()) + 1, []
    for _, similarity, indices in nearest(queries, train, k, device, poll=poll):
        votes = ((similarity - similarity[:, :1]) / temperature).exp()
        predicted.append(votes.new_zeros(len(votes), classes).scatter_add_(1, known[indices], votes).argmax(1))
    return torch.cat(predicted).numpy()


def nearest_prototype(
    train: Tensor, labels: np.ndarray, queries: Tensor, device: torch.device, poll: Poll = never
) -> np.ndarray:
    classes, index = np.unique(labels, return_inverse=True)
    sums = torch.zeros(len(classes), train.shape[1])
    for rows, block in blocks(train, sums.device, poll):
        sums.index_add_(0, torch.from_numpy(index[rows]), unit(block))
    found = nearest(queries, sums, 1, device, poll=poll)
    return classes[torch.cat([indices[:, 0] for _, _, indices in found]).numpy()]


def linear_probe(
    train: Tensor, labels: np.ndarray, queries: Tensor, device: torch.device, poll: Poll = never
) -> np.ndarray:
    """Logistic regression on standardised features, with scikit-learn's default penalty and tolerance.

    L-BFGS needs no rate.
    """
    count, classes = len(train), int(labels.max()) + 1
    mean = torch.stack([block.sum(0) for _, block in blocks(train, device, poll)]).sum(0) / count
    squares = [(block - mean).square().sum(0) for _, block in blocks(train, device, poll)]
    variance = torch.stack(squares).sum(0) / count
    scale = torch.where(variance > 1e-12, variance.rsqrt(), 0)

    def standardised(features: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """With a last column of ones, for the bias."""
        return (
            (rows, F.pad((block - mean) * scale, (0, 1), value=1.0)) for rows, block in blocks(features, device, poll)
        )

    kept = list(standardised(train)) if train.numel() <= _KEPT_ELEMENTS else None
    targets, weight = torch.from_numpy(labels).to(device)[None], torch.zeros(classes, len(mean) + 1, device=device)
    penalised = F.pad(torch.ones_like(mean), (0, 1))

    def objective() -> Tensor:
        gradient = weight * penalised
        total = gradient.square().sum(dtype=torch.float64) / 2
        for rows, block in kept or standardised(train):
            poll()
            chances, true = dot_rows(weight, block).log_softmax(0), targets[:, rows]  # (classes, rows)
            total -= chances.gather(0, true).sum(dtype=torch.float64)
            errors = chances.exp_().scatter_add_(0, true, chances.new_full(true.shape, -1))
            gradient.addmm_(errors, block)
        weight.grad = gradient / count
        return total / count

    search = torch.optim.LBFGS(
        [weight], max_iter=300, tolerance_grad=1e-4, history_size=10, line_search_fn="strong_wolfe"
    )
    search.step(objective)
    return torch.cat([dot_rows(block, weight).argmax(1).cpu() for _, block in standardised(queries)]).numpy()


def confused_pairs(predicted: np.ndarray, labels: np.ndarray, classes: list[str]) -> list[tuple[str, str, int]]:
    """The five pairs of classes most often taken for each other, either way round."""
    wrong = np.sort(np.stack([predicted, labels], 1)[predicted != labels], 1)
    return [(classes[a], classes[b], count) for (a, b), count in Counter(map(tuple, wrong.tolist())).most_common(5)]
