"""A circular queue of keys on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from moco.losses.logits import unit
from moco.system.device import upload


@dataclass
class Placement:
    """Where arriving keys go. The host plans it in NumPy, and the device gets the same as tensors."""

    slots: Any  # the rows of the queue to write
    rows: Any = None  # the arriving key for each slot; None: each in turn
    moved: Any = None  # (2, M) slots from and to, for keys that have finished waiting

    def to(self, device: torch.device) -> "Placement":
        return Placement(*(None if array is None else upload(array, device) for array in vars(self).values()))

    def write(self, table: Tensor, values: Tensor, dim: int = 0) -> None:
        if self.moved is not None:
            origins, targets = self.moved.unbind()
            table.index_copy_(dim, targets, table.index_select(dim, origins))
        table.index_copy_(dim, self.slots, values if self.rows is None else values.index_select(dim, self.rows))


class Queue(nn.Module):
    """Holds the newest `size` keys with their sample ids, for any batch size.

    With `waiting`, the newest `waiting` keys are held back and the `size` before them count. Storage is the
    waiting ring followed by the main ring, so that both the written rows and the negatives are plain slices.
    It moves and is saved with its owner, but has no buffers for DistributedDataParallel to broadcast.

    `add` is `place` on the host and then `write` on the device, so that a captured step needs only the `write`.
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
        super().__init__()
        if size < 1 or dim < 1 or waiting < 0 or init not in ("empty", "random"):
            raise ValueError("size and dim must be at least 1, waiting at least 0, and init 'empty' or 'random'.")
        self.size, self.waiting = size, waiting
        self.features = torch.zeros(waiting + size, dim, device=device)
        self.tags = torch.full((1, waiting + size), -1, device=device)  # the first row holds the ids
        self._starts_full = init == "random"
        self.added = 0
        if self._starts_full:
            self.features[waiting:] = unit(torch.randn(size, dim, generator=torch.Generator().manual_seed(seed)))

    @property
    def device(self) -> torch.device:
        return self.features.device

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
        return self.tags[0, self.active]

    def __len__(self) -> int:
        return self.active.stop - self.waiting

    def extra_repr(self) -> str:
        return f"size={self.size}, dim={self.features.shape[1]}"

    def add(self, keys: Tensor, ids: Any = None) -> None:
        known = torch.full((len(keys),), -1) if ids is None else torch.as_tensor(ids, dtype=torch.int64)
        self._check(keys, known)
        self.write(keys, upload(known, self.device)[None], self.place(len(keys)).to(self.device))
        self.added += len(keys)

    def _check(self, keys: Tensor, ids: Any) -> None:
        if keys.shape[1:] != self.features.shape[1:]:
            raise ValueError(f"Expected keys of shape (N, {self.features.shape[1]}); got {tuple(keys.shape)}.")
        if len(ids) != len(keys):
            raise ValueError(f"Keys and ids must have the same length; got {len(keys)} and {len(ids)}.")

    def place(self, count: int) -> Placement:
        """Plan where the next `count` keys go: over the oldest, once the queue is full."""
        ready = self.added + count - self.waiting  # keys with a lower serial number have waited
        oldest = max(0, ready - self.size)

        def slots(serial: np.ndarray) -> np.ndarray:
            return np.where(serial < ready, self.waiting + serial % self.size, serial % (self.waiting or 1))

        new = np.arange(max(self.added, oldest), self.added + count)
        moving = np.arange(max(oldest, self.added - self.waiting), min(self.added, ready))
        placement = Placement(slots(new))
        if len(new) < count:
            placement.rows = new - self.added
        if len(moving):
            placement.moved = np.stack([moving % self.waiting, slots(moving)])
        return placement

    def write(self, keys: Tensor, tags: Tensor, placement: Placement) -> None:
        placement.write(self.features, keys.detach().to(self.features))
        placement.write(self.tags, tags, dim=1)

    def _state(self) -> dict[str, Tensor]:
        return {"features": self.features, "tags": self.tags}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.features, self.tags = fn(self.features), fn(self.tags)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, tensor in self._state().items():
            destination[prefix + name] = tensor.clone(memory_format=torch.contiguous_format)
        destination[prefix + "added"] = torch.tensor(self.added)

    def _load_from_state_dict(  # type: ignore[override]
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        own = self._state()
        absent = [prefix + name for name in (*own, "added") if prefix + name not in state]
        if absent:
            missing += absent
            return
        if any(state[prefix + name].shape != tensor.shape for name, tensor in own.items()):
            raise ValueError("The saved store has another size or width.")
        for name, tensor in own.items():
            tensor.copy_(state[prefix + name])
        self.added = int(state[prefix + "added"])
