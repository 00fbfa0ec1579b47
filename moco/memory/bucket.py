"""A store of features that knows where each came from and when it was encoded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.device import upload
from moco.losses.logits import precise
from moco.memory.queue import Queue
from moco.private import dot_rows

_ID, _LABEL, _STEP, _VIEW, _GROUP, _POSITION, _ENCODED = range(7)
_MAP_ROWS = 4096


@dataclass(frozen=True)
class Entries:
    """What is known about some stored features. Each property is an int64 tensor on the CPU."""

    table: Tensor  # (N, 7)

    ids = property(lambda self: self.table[:, _ID])
    labels = property(lambda self: self.table[:, _LABEL])
    steps = property(lambda self: self.table[:, _STEP], doc="The step whose batch made the view.")
    views = property(lambda self: self.table[:, _VIEW])
    groups = property(lambda self: self.table[:, _GROUP], doc="Which group of that step's view.")
    positions = property(lambda self: self.table[:, _POSITION], doc="The place in that group.")
    encoded = property(lambda self: self.table[:, _ENCODED], doc="The step of the last encoding.")

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: slice | np.ndarray) -> "Entries":
        return Entries(self.table[rows if isinstance(rows, slice) else torch.from_numpy(rows)])

    def cohorts(self) -> np.ndarray:
        """One number for each entry, equal for those that were encoded together."""
        table = self.table.numpy()
        return (table[:, _STEP] << 28) + (table[:, _VIEW] << 20) + table[:, _GROUP]


Encode = Callable[[Entries], Tensor]  # gives (N, D): these entries as the present encoder sees them


class FeatureBucket(Queue):
    """A `Queue` with a history. `address` is "fifo" (the newest keys) or "id" (one row a sample).

    `group_size` consecutive keys of one `add` shared BatchNorm statistics, and are refreshed together.
    `normalised` says that features have unit length, which corrections then restore.
    """

    def __init__(
        self, size: int, dim: int, *, address: str = "fifo", group_size: int = 1, normalised: bool = True, **queue: Any
    ) -> None:
        super().__init__(size, dim, **queue)
        if address not in ("fifo", "id") or (address == "id" and (self.waiting or self._starts_full)):
            raise ValueError("address must be 'fifo' or 'id', and 'id' takes neither waiting nor a random start.")
        self.address, self.group_size, self.normalised = address, group_size, normalised
        self._labels = torch.full_like(self._ids, -1)
        self._table = torch.full((len(self.features), 7), -1)  # on the host, so that choices never wait for a GPU
        self._slot_of: dict[int, int] = {}

    @property
    def labels(self) -> Tensor:
        return self._labels[self.active]

    @property
    def entries(self) -> Entries:
        """Every real entry, waiting ones included. Entry i is row i of `features`."""
        return Entries(self._table[: self.written])

    @property
    def counted(self) -> slice:
        """The entries that are negatives now."""
        return slice(self.waiting, max(self.waiting, self.written))

    def ages(self, step: int) -> Tensor:
        """Steps since each of `negatives` was encoded, on the CPU. Random starting vectors have age 0."""
        ages = step - self._table[self.active, _ENCODED]
        ages[self.counted.stop - self.waiting :] = 0
        return ages

    def _columns(self) -> list[Tensor]:
        return [*super()._columns(), self._labels, self._table]

    def add(  # type: ignore[override]
        self, keys: Tensor, ids: Any, step: int, *, labels: Any = None, view: int = 0, encoded: int | None = None
    ) -> None:
        """Store the keys that `view` of the batch of `step` gave. `encoded` is the step they date from, if another."""
        self._check(keys)
        if len(ids) != len(keys):
            raise ValueError(f"Got {len(keys)} keys and {len(ids)} ids.")
        table = np.empty((len(keys), 7), dtype=np.int64)
        table[:, _ID] = torch.as_tensor(ids).cpu().numpy()
        table[:, _LABEL] = -1 if labels is None else torch.as_tensor(labels).cpu().numpy()
        table[:, _STEP], table[:, _VIEW], table[:, _ENCODED] = step, view, step if encoded is None else encoded
        table[:, _GROUP], table[:, _POSITION] = np.divmod(np.arange(len(keys)), self.group_size)
        known = torch.from_numpy(table)
        values = [keys.detach(), known[:, _ID], known[:, _LABEL], known]
        if self.address == "fifo":
            self._push(values)
            return
        last = {sample: row for row, sample in enumerate(table[:, _ID].tolist())}
        new = [sample for sample in last if sample not in self._slot_of]
        if self.added + len(new) > self.size:
            raise ValueError(f"The bucket has room for {self.size} different ids.")
        self._slot_of.update(zip(new, range(self.added, self.size)))
        self.added += len(new)
        rows = np.array(list(last.values()), dtype=np.int64)
        self._write(self._slots(list(last)), [value[upload(rows, value.device)] for value in values])

    def _slots(self, ids: list[int]) -> np.ndarray:
        return np.array([self._slot_of[sample] for sample in ids], dtype=np.int64)

    def lookup(self, ids: Any) -> Tensor:
        """The rows of these samples, in a bucket addressed by id."""
        return self.features[upload(self._slots(ids.tolist()), self.device)]

    def clear(self) -> None:
        self.added, self._slot_of = 0, {}

    def first_groups(self, slots: np.ndarray, count: int) -> np.ndarray:
        """All slots of the first `count` different groups that `slots` touch."""
        cohorts = self.entries.cohorts()
        # No group has more than group_size entries, so this many slots reach enough groups.
        touched, first = np.unique(cohorts[slots[: count * self.group_size]], return_index=True)
        return np.flatnonzero(np.isin(cohorts, touched[np.argsort(first)[:count]]))

    def cost(self, entries: Entries) -> int:
        """Samples to encode for these entries. A partly evicted group still costs the whole group."""
        return len(np.unique(entries.cohorts())) * self.group_size

    def encode(self, entries: Entries, encode: Encode) -> Tensor:
        with torch.no_grad():
            features = encode(entries)
        if features.shape != (len(entries), self.features.shape[1]):
            raise ValueError(f"The callback gave shape {tuple(features.shape)} for {len(entries)} entries.")
        return precise(features).to(self.features)

    def refresh(self, slots: np.ndarray, encode: Encode, step: int) -> int:
        """Encode these slots again. Only their features and encoding step change. Returns the samples encoded."""
        if not len(slots):
            return 0
        entries = self.entries[slots]
        self.features.index_copy_(0, upload(slots, self.device), self.encode(entries, encode))
        self._table.numpy()[slots, _ENCODED] = step
        return self.cost(entries)

    def transform(self, matrix: Tensor, offset: Tensor) -> None:
        """Replace each real feature x by x @ matrix + offset. Ages stay."""
        weight = matrix.T.contiguous()
        for rows in self.features[: self.written].split(_MAP_ROWS if self.features.is_cpu else 64 * _MAP_ROWS):
            moved = dot_rows(rows, weight).add_(offset)
            if self.normalised:
                torch.div(moved, moved.norm(dim=1, keepdim=True).clamp_min_(1e-12), out=rows)
            else:
                rows.copy_(moved)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.address == "id":
            self._slot_of = {sample: slot for slot, sample in enumerate(self.entries.ids.tolist())}
