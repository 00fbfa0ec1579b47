"""What the scripts share. Nothing here or in them imports the product, though they read its checkpoints."""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader

BATCH = 64
ENCODED_AT_ONCE = 256


def convnet(channels: int, axes: int) -> nn.Sequential:
    """`convnet1d` or `convnet16`."""
    conv, norm, pool, kernel = {
        1: (nn.Conv1d, nn.BatchNorm1d, nn.AdaptiveAvgPool1d, 7),
        2: (nn.Conv2d, nn.BatchNorm2d, nn.AdaptiveAvgPool2d, 3),
    }[axes]
    layers: list[nn.Module] = []
    for width, stride in ((16, 1), (32, 2), (64, 2), (128, 2)):
        layers += [conv(channels, width, kernel, stride, kernel // 2, bias=False), norm(width), nn.ReLU(inplace=True)]
        channels = width
    return nn.Sequential(*layers, pool(1), nn.Flatten())


def saved(run: Path) -> dict[str, Any]:
    return torch.load(run / "checkpoint.pt")


def weights(state: dict[str, Any], part: str = "0.backbone") -> dict[str, Tensor]:
    prefix = f"encoder.towers.{part}."
    return {key.removeprefix(prefix): value for key, value in state["method"].items() if key.startswith(prefix)}


def loaded(model: nn.Module, state: dict[str, Any], part: str = "0.backbone") -> nn.Module:
    model.load_state_dict(weights(state, part))
    return model.eval()


def epoch(
    dataset: Any, loss: Callable[..., Tensor], model: nn.Module, optimizer: Any, out: Path, size: int = BATCH
) -> None:
    for batch in DataLoader(dataset, size, shuffle=True, drop_last=True):
        loss(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, out)


def train_moco(backbone: nn.Module, dataset: Any, hidden: int, keys: int, out: Path) -> None:
    """`dataset` gives two views."""
    query = nn.Sequential(backbone, nn.Linear(128, hidden), nn.ReLU(), nn.Linear(hidden, 128))
    key, queue = copy.deepcopy(query).requires_grad_(False), F.normalize(torch.randn(keys, 128))

    def loss(first: Tensor, second: Tensor) -> Tensor:
        nonlocal queue
        for own, leader in zip(key.parameters(), query.parameters()):
            own.lerp_(leader.detach(), 0.01)
        queries, positives = F.normalize(query(first)), F.normalize(key(second))
        logits = torch.cat([(queries * positives).sum(1, keepdim=True), queries @ queue.T], 1) / 0.2
        queue = torch.cat([positives, queue[: -len(positives)]])
        return F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))

    optimizer = torch.optim.SGD(query.parameters(), 0.06, momentum=0.9, weight_decay=5e-4)
    epoch(dataset, loss, nn.ModuleList([query, key]), optimizer, out)


def picked(queries: Tensor, keys: Tensor, temperature: float | Tensor) -> Tensor:
    """The loss of query i picking key i."""
    return F.cross_entropy(F.normalize(queries) @ F.normalize(keys).T / temperature, torch.arange(len(queries)))


@torch.inference_mode()
def features(model: Callable[[Any], Tensor], dataset: Any) -> tuple[np.ndarray, np.ndarray]:
    """`dataset` gives an input and a label."""
    encoded, labels = zip(*((model(inputs), labels) for inputs, labels in DataLoader(dataset, ENCODED_AT_ONCE)))
    return torch.cat(encoded).numpy(), torch.cat(labels).numpy()


def classifiers() -> dict[str, Any]:
    from sklearn.linear_model import LogisticRegression
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return {
        "knn": KNeighborsClassifier(20, weights=lambda distance: np.exp((1 - distance) / 0.1), metric="cosine"),
        "linear": make_pipeline(StandardScaler(), LogisticRegression(max_iter=300)),
    }


def accuracies(model: nn.Module, train: Any, test: Any) -> dict[str, float]:
    known, unseen = features(model, train), features(model, test)
    return {name: 100 * classifier.fit(*known).score(*unseen) for name, classifier in classifiers().items()}


def recall_at_10(similarity: Tensor, relevant: Iterable[set[int]]) -> float:
    found = zip(similarity.topk(10).indices.tolist(), relevant)
    return 100 * float(np.mean([not wanted.isdisjoint(best) for best, wanted in found if wanted]))


def export(run: Path, out: Path) -> None:
    towers = {key: value.contiguous() for key, value in saved(run)["method"].items() if key.startswith("encoder.")}
    save_file(towers, out)
