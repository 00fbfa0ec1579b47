"""CSV recordings of 4 channels and 4,096 rows, beside pandas, a DataLoader and scikit-learn."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from tools.benchmarks.commands import plain

SMALL, UNIT, EMBEDDED, METRICS = 16, "recordings", "train", "knn,linear"
SETTINGS = "eeg queue.size=128 train.batch_size=64"
_ROWS, _WINDOW = 4096, 256


def make(data: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for split, size in (("train", count), ("test", count // 4)):
        for index in range(size):
            wave = np.sin(np.arange(_ROWS)[:, None] / (4 + index % 4) + random.uniform(0, 6, 4))
            path = data / f"{split}/{index % 4}/{index:04}.csv"
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savetxt(path, wave + random.normal(0, 2, wave.shape), "%.4f", ",", header="c3,c4,p3,p4", comments="")


def _read(folder: Path, like: dict[str, list[float]] | None = None) -> tuple[Tensor, Tensor]:
    """Standardised recordings (N, T, C), and their classes."""
    paths = sorted(folder.glob("*/*.csv"))
    signal = torch.from_numpy(np.stack([pd.read_csv(path, dtype=np.float32).to_numpy() for path in paths]))
    std, mean = (torch.tensor(like["std"]), torch.tensor(like["mean"])) if like else torch.std_mean(signal, (0, 1))
    return (signal - mean) / std, torch.tensor([int(path.parent.name) for path in paths])


class _Pairs(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, signal: Tensor) -> None:
        self.signal = signal

    def __len__(self) -> int:
        return len(self.signal) * (_ROWS // _WINDOW)

    def _view(self, index: int) -> Tensor:
        recording, start = divmod(index * _WINDOW, _ROWS)
        start = min(max(start + np.random.randint(-_WINDOW, _WINDOW), 0), _ROWS - _WINDOW)
        view = self.signal[recording, start : start + _WINDOW].T + 0.05 * torch.randn(4, _WINDOW)
        length = np.random.randint(_WINDOW // 5)
        view[:, (place := np.random.randint(_WINDOW - length)) : place + length] = 0
        return view

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self._view(index), self._view(index)


def _windows(folder: Path, like: dict[str, list[float]]) -> TensorDataset:
    signal, labels = _read(folder, like)
    return TensorDataset(signal.reshape(-1, _WINDOW, 4).mT, labels.repeat_interleave(_ROWS // _WINDOW))


def train(data: Path, out: Path) -> None:
    plain.train_moco(plain.convnet(4, 1), _Pairs(_read(data / "train")[0]), 256, 128, out)


def evaluate(data: Path, run: Path) -> dict[str, float]:
    model = plain.loaded(plain.convnet(4, 1), state := plain.saved(run))
    return plain.accuracies(model, *(_windows(data / split, state["inputs"][0]) for split in ("train", "test")))


def embed(data: Path, run: Path, out: Path) -> None:
    model = plain.loaded(plain.convnet(4, 1), state := plain.saved(run))
    np.savez(out, features=plain.features(model, _windows(data / "train", state["inputs"][0]))[0])
