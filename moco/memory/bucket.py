"""A queue of features that knows where each came from and when it was encoded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moco.losses.logits import precise
from moco.memory.queue import Placement, Queue
from moco.system.device import on_gpu_path, upload
from moco.system.private import dot_rows

_ID, _LABEL, _STEP, _VIEW, _GROUP, _POSITION, _ENCODED = range(7)
_COLUMNS = 7
_MAP_ROWS = 4096
NEVER = 2**62  # the step of encoding of a row that holds no key


class Columns(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    steps: np.ndarray  # the step whose batch made the view
    views: np.ndarray
    groups: np.ndarray  # which group of that step's view
    positions: np.ndarray  # the place in that group
    encoded: np.ndarray  # the step of the last encoding


@dataclass(frozen=True)
class Entries:
    """What is known about some stored features. `entries[rows]` takes some.

    `ids`, `labels`, `steps`, `views`, `groups`, `positions` and `encoded` are int64 tensors on the CPU.
    """

    table: np.ndarray  # (N, 7), and where a bucket keeps them, the ids of each entry's whole group

    ids, labels, steps, views, groups, positions, encoded = (
        property(lambda self, column=column: torch.from_numpy(self.table[:, column]))  # type: ignore[misc]
        for column in range(_COLUMNS)
    )

    @property
    def columns(self) -> Columns:
        return Columns(*self.table.T[:_COLUMNS])

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: slice | np.ndarray) -> "Entries":
        return Entries(self.table[rows])

    def tags(self) -> np.ndarray:
        """(3, N): the part that a bucket keeps on its device too."""
        return self.table.T[[_ID, _LABEL, _ENCODED]]

    def group_ids(self) -> np.ndarray:
        """A number for each entry, equal within a BatchNorm group, and larger for later steps."""
        return (self.table[:, _STEP] << 28) + (self.table[:, _VIEW] << 20) + self.table[:, _GROUP]


Encode = Callable[[Entries], Tensor]  # gives (N, D): these entries as the present encoder sees them


class FeatureBucket(Queue):
    """A `Queue` with a history. `address` is "fifo" (the newest keys) or "id" (one row a sample).

    `group_size` consecutive keys of one `add` shared BatchNorm statistics, and are refreshed together. A callback then
    gets one whole group a call, unless `regroups` says that it forms the groups by itself.
    `normalised` says that features have unit length, which corrections then restore.

    The history is on the host, so that choices never wait for a GPU. `tags` has what a loss needs of it on the
    device: ids, labels and steps of encoding.
    """

    def __init__(
        self,
        size: int,
        dim: int,
        *,
        address: str = "fifo",
        group_size: int = 1,
        normalised: bool = True,
        regroups: bool = False,
        **queue: Any,
    ) -> None:
        super().__init__(size, dim, **queue)
        if address not in ("fifo", "id") or (address == "id" and (self.waiting or self._starts_full)):
            raise ValueError("address must be 'fifo' or 'id', and 'id' takes neither waiting nor a random start.")
        self.address, self.group_size, self.normalised = address, group_size, normalised
        self.tags = self.tags.repeat(3, 1)
        self._keeps_groups = group_size > 1 and not regroups
        width = _COLUMNS + (group_size if self._keeps_groups else 0)
        self._table = np.full((width, len(self.features)), -1).T  # a column is read far more than a row
        self.clear()

    @property
    def labels(self) -> Tensor:
        return self.tags[1, self.active]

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
        return torch.from_numpy(ages)

    def add(  # type: ignore[override]
        self, keys: Tensor, ids: Any, step: int, *, labels: Any = None, view: int = 0, encoded: int | None = None
    ) -> None:
        """Store the keys that `view` of the batch of `step` gave. `encoded` is the step they date from, if another."""
        self._check(keys, ids)
        on_host = [column if column is None else torch.as_tensor(column).cpu().numpy() for column in (ids, labels)]
        entries = self.describe(on_host[0], on_host[1], step, view, encoded)
        placement = self.place_entries(entries)
        self.write(keys, upload(entries.tags(), self.device), placement.to(self.device))
        self.note(entries, placement)

    def describe(self, ids: Any, labels: Any, step: int, view: int = 0, encoded: int | None = None) -> Entries:
        table = np.empty((len(ids), self._table.shape[1]), dtype=np.int64)
        table[:, _ID], table[:, _LABEL] = ids, -1 if labels is None else labels
        table[:, _STEP], table[:, _VIEW], table[:, _ENCODED] = step, view, step if encoded is None else encoded
        table[:, _GROUP], table[:, _POSITION] = np.divmod(np.arange(len(ids)), self.group_size)
        if self._keeps_groups:
            members = np.pad(table[:, _ID], (0, -len(ids) % self.group_size), constant_values=-1)
            table[:, _COLUMNS:] = members.reshape(-1, self.group_size)[table[:, _GROUP]]
        return Entries(table)

    def place_entries(self, entries: Entries) -> Placement:
        if self.address == "fifo":
            return self.place(len(entries))
        ids = entries.columns.ids.tolist()
        last = {sample: row for row, sample in enumerate(ids)}
        new = {sample: slot for slot, sample in enumerate((s for s in last if s not in self._slot_of), self.added)}
        if self.added + len(new) > self.size:
            raise ValueError(f"The bucket has room for {self.size} different ids.")
        # A repeated id writes its last key each time, so that shapes do not depend on the repeats.
        rows, slots = [last[s] for s in ids], [new[s] if s in new else self._slot_of[s] for s in ids]
        return Placement(np.array(slots, dtype=np.int64), np.array(rows, dtype=np.int64))

    def note(self, entries: Entries, placement: Placement) -> None:
        """The host's half of `add`, once the keys are written."""
        table = self._table
        if placement.moved is not None:
            table[placement.moved[1]] = table[placement.moved[0]]
        table[placement.slots] = entries.table if placement.rows is None else entries.table[placement.rows]
        if self.address == "id":
            self._slot_of.update(zip(entries.columns.ids.tolist(), placement.slots.tolist()))
        self.added = len(self._slot_of) if self.address == "id" else self.added + len(entries)

    def lookup(self, ids: Any) -> Tensor:
        """The features of these samples, in a bucket addressed by id."""
        slots = np.array([self._slot_of[sample] for sample in ids.tolist()], dtype=np.int64)
        return self.features[upload(slots, self.device)]

    def clear(self) -> None:
        self.added, self._slot_of = 0, dict[int, int]()
        self.tags[:2], self.tags[2] = -1, NEVER

    def first_groups(self, slots: np.ndarray, count: int) -> np.ndarray:
        """All slots of the first `count` different groups that `slots` touch."""
        group_ids = self.entries.group_ids()
        # No group has more than group_size entries, so this many slots reach enough groups.
        touched, first = np.unique(group_ids[slots[: count * self.group_size]], return_index=True)
        return np.flatnonzero(np.isin(group_ids, touched[np.argsort(first)[:count]]))

    def cost(self, entries: Entries) -> int:
        """Samples to encode for these entries. A partly evicted group still costs the whole group."""
        return len(np.unique(entries.group_ids())) * self.group_size

    def encode(self, entries: Entries, encode: Encode) -> Tensor:
        """These entries as the encoder sees them now, each among the samples that it was first encoded with."""
        if not self._keeps_groups:
            return self._call(encode, entries)
        features = self.features.new_empty(len(entries), self.features.shape[1])
        origins = np.column_stack([entries.group_ids(), entries.table[:, _COLUMNS:]])
        groups = np.unique(origins, axis=0, return_inverse=True)[1].ravel()
        for group in np.unique(groups):
            rows = np.flatnonzero(groups == group)
            whole, positions = _whole_group(entries[rows]), entries.columns.positions[rows]
            places = np.searchsorted(whole.columns.positions, positions)
            features[rows.tolist()] = self._call(encode, whole)[places.tolist()]
        return features

    def _call(self, encode: Encode, entries: Entries) -> Tensor:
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
        self.rewrite(upload(slots, self.device), self.encode(entries, encode), step)
        self.note_refresh(slots, step)
        return self.cost(entries)

    def rewrite(self, slots: Tensor, features: Tensor, step: Tensor | int) -> None:
        """The device's half of `refresh`."""
        self.features.index_copy_(0, slots, features)
        self.tags[2].index_copy_(0, slots, torch.zeros_like(slots) + step)

    def note_refresh(self, slots: np.ndarray, step: int) -> None:
        self._table[slots, _ENCODED] = step

    def transform(self, matrix: Tensor, offset: Tensor, where: Tensor | None = None) -> None:
        """Replace each stored feature x by x @ matrix + offset, or only those in the mask `where` (rows, 1). Ages stay.

        A captured step needs the mask while the bucket fills, since it cannot ask the host how many rows are written.
        """
        weight = matrix.T.contiguous()
        block = _MAP_ROWS * (64 if on_gpu_path(self.device) else 1)
        features = self.features[: self.written] if where is None else self.features
        for start in range(0, len(features), block):
            rows = features[start : start + block]
            moved = dot_rows(rows, weight).add_(offset)
            if self.normalised:
                norms = moved.norm(dim=1, keepdim=True).clamp_min_(1e-12)
                moved = torch.div(moved, norms, out=rows if where is None else moved)
            rows.copy_(moved if where is None else torch.where(where[start : start + block], moved, rows))

    def _state(self) -> dict[str, Tensor]:
        return super()._state() | {"table": torch.from_numpy(self._table)}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        table = state.get(prefix + "table")
        if self._keeps_groups and table is not None and table.shape[1] == _COLUMNS:  # saved without its groups
            state = state | {prefix + "table": F.pad(table, (0, self.group_size), value=-1)}
        super()._load_from_state_dict(state, prefix, *rest)
        if self.address == "id":
            self._slot_of = {sample: slot for slot, sample in enumerate(self.entries.columns.ids.tolist())}


def _whole_group(entries: Entries) -> Entries:
    """Some entries of one group, with its other members, in their first order. The others' labels are unknown."""
    members = entries.table[0, _COLUMNS:]
    table = np.tile(entries.table[0], (len(members), 1))
    table[:, _ID], table[:, _LABEL], table[:, _POSITION] = members, -1, np.arange(len(members))
    table[entries.columns.positions] = entries.table
    present = table[:, _ID] >= 0  # the last group of a batch may be short
    present[entries.columns.positions] = True
    return Entries(table[present])


def tags_from(table: Tensor, written: int) -> Tensor:
    """A bucket's `tags`, from its history."""
    tags = torch.from_numpy(Entries(table.numpy()).tags())
    tags[:2, written:], tags[2, written:] = -1, NEVER
    return tags
