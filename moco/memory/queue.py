"""A circular queue of keys on the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.device import upload
from moco.losses.logits import unit


class Queue:
    """Holds the newest `size` keys with their sample ids, for any batch size.

    With `waiting`, the newest `waiting` keys are held back and the `size` before them count. Storage is the
    waiting ring followed by the main ring, so that both the written rows and the negatives are plain slices.
    It is no `nn.Module`, so DistributedDataParallel never broadcasts it.
    """

    def __init__(
        self,
        size: int,
        dim: int,
        *,
        init: str = "empty",
        waiting: int = 0,
        device: torch.device | str = "cpu",
        seed: int = 0,
    ) -> None:
        if size < 1 or dim < 1 or waiting < 0 or init not in ("empty", "random"):
            raise ValueError("size and dim must be at least 1, waiting at least 0, and init 'empty' or 'random'.")
        self.size, self.waiting = size, waiting
        self.features = torch.zeros(waiting + size, dim, device=device)
        self.device = self.features.device
        self._ids = torch.full((waiting + size,), -1, device=device)
        self._starts_full = init == "random"
        self.added = 0
        if self._starts_full:
            self.features[waiting:] = unit(torch.randn(size, dim, generator=torch.Generator().manual_seed(seed)))

    @property
    def written(self) -> int:
        """How many rows of `features`, from the first, hold real keys."""
        return min(self.added, len(self.features))

    @property
    def active(self) -> slice:
        """The rows that count as negatives."""
        return slice(self.waiting, len(self.features) if self._starts_full else max(self.waiting, self.written))

    @property
    def negatives(self) -> Tensor:
        return self.features[self.active]

    @property
    def ids(self) -> Tensor:
        return self._ids[self.active]

    def __len__(self) -> int:
        return self.active.stop - self.waiting

    def add(self, keys: Tensor, ids: Any = None) -> None:
        self._check(keys)
        known = torch.full((len(keys),), -1) if ids is None else torch.as_tensor(ids, dtype=torch.int64)
        self._push([keys.detach(), known])

    def _check(self, keys: Tensor) -> None:
        if keys.shape[1:] != self.features.shape[1:]:
            raise ValueError(f"Expected keys of shape (N, {self.features.shape[1]}); got {tuple(keys.shape)}.")

    def _columns(self) -> list[Tensor]:
        """Everything stored with a row."""
        return [self.features, self._ids]

    def _write(self, slots: np.ndarray, values: list[Tensor]) -> None:
        for column, value in zip(self._columns(), values):
            column.index_copy_(0, upload(slots, column.device), upload(value, column.device).to(column.dtype))

    def _read(self, slots: np.ndarray) -> list[Tensor]:
        return [column[upload(slots, column.device)] for column in self._columns()]

    def _push(self, values: list[Tensor]) -> None:
        count = len(values[0])
        if any(len(value) != count for value in values):
            raise ValueError("Keys, ids and labels must have the same length.")
        each = min(self.size, self.waiting or self.size)  # no slot is written twice in one go
        for start in range(0, count, each):
            serial = self.added + np.arange(min(each, count - start))
            part = [value[start : start + each] for value in values]
            if self.waiting:
                ready = serial[serial >= self.waiting] - self.waiting
                self._write(self.waiting + ready % self.size, self._read(ready % self.waiting))
            self._write(serial % (self.waiting or self.size), part)
            self.added += len(serial)

    def state_dict(self) -> dict[str, Any]:
        return {"added": self.added, "columns": [column.clone() for column in self._columns()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if [column.shape for column in state["columns"]] != [column.shape for column in self._columns()]:
            raise ValueError("The saved store has another size or width.")
        self.added = state["added"]
        for column, saved in zip(self._columns(), state["columns"]):
            column.copy_(saved)
