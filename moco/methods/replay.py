"""Encoding stored entries again, from the very views and groups that made them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from moco.distributed.collectives import gather, my_share, world_size
from moco.memory.bucket import Entries
from moco.models.encoder import Encoder
from moco.system.device import upload

Remake = Callable[[np.ndarray], tuple[Tensor, np.ndarray]]  # groups as rows (view, step, group) -> inputs and seeds


class Replay:
    """A bucket's `Encode` callback. Groups are shared out among ranks, and every rank gets all the results.

    BatchNorm runs in training mode on each group's own statistics, and its running statistics stay as they are.
    """

    def __init__(self, encoder: Encoder, remake: Remake, batch_size: int, device: torch.device) -> None:
        self.encoder, self.remake, self.batch_size, self.device = encoder, remake, batch_size, device
        self._at_once = max(1, batch_size // world_size() // encoder.group_size)  # groups, on one rank
        self._recent: dict[bytes, tuple[Tensor, np.ndarray]] = {}

    def _groups(self, entries: Entries) -> tuple[np.ndarray, np.ndarray]:
        """The entries' groups, sorted by view, and each entry's row among all their members."""
        views = entries.columns.views
        _, member, group = np.unique(entries.cohorts() + (views << 60), return_index=True, return_inverse=True)
        origins = np.stack([views, entries.columns.steps, entries.columns.groups], 1)[member]
        return origins, group * self.encoder.group_size + entries.columns.positions

    def _share(self, origins: np.ndarray) -> tuple[Tensor, np.ndarray, int]:
        """This rank's inputs, seeds and view. The last group is repeated until all ranks have as many."""
        padded = np.pad(origins, ((0, -len(origins) % world_size()), (0, 0)), mode="edge")
        mine = padded[my_share(len(padded))]
        name = mine.tobytes()
        found = self._recent.pop(name, None) or self.remake(mine)
        # The last two are kept, since transport asks for the same anchors at every step.
        self._recent = dict([*self._recent.items(), (name, found)][-2:])
        return *found, int(origins[-1, 0])  # stored views that differ share a tower

    def prepare(self, entries: Entries) -> tuple[Tensor, np.ndarray, int, np.ndarray]:
        """The arguments of `encode`, and the rows of all ranks' results that are these entries."""
        origins, pick = self._groups(entries)
        return *self._share(origins), pick

    def encode(self, inputs: Tensor, seeds: np.ndarray, view: int) -> Tensor:
        each = self._at_once * self.encoder.group_size
        parts = [slice(start, start + each) for start in range(0, len(inputs), each)]
        return torch.cat([self.encoder.again(inputs[part], seeds[part], view) for part in parts])

    def __call__(self, entries: Entries) -> Tensor:
        (origins, pick), each = self._groups(entries), self._at_once * world_size()
        parts = [
            gather(self.encode(*self._share(origins[start : start + each]))) for start in range(0, len(origins), each)
        ]
        return torch.cat(parts)[upload(pick, self.device)]
