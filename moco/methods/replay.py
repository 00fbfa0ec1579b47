"""Encoding stored entries again, from the very views and groups that made them."""

import numpy as np
import torch
from torch import Tensor

from moco.data.batches import Batches
from moco.device import upload
from moco.distributed.collectives import gather_shares, my_share
from moco.memory.bucket import Entries
from moco.models.encoder import Encoder


class Replay:
    """A bucket's `Encode` callback. Groups are shared out among ranks, and every rank gets all the results.

    BatchNorm runs in training mode on each group's own statistics, and its running statistics stay as they are.
    """

    def __init__(self, encoder: Encoder, batches: Batches, shuffled: bool) -> None:
        self.encoder, self.batches, self.shuffled = encoder, batches, shuffled
        self._recent: dict[bytes, tuple[Tensor, np.ndarray]] = {}

    def _inputs(self, origins: np.ndarray, view: int) -> tuple[Tensor, np.ndarray]:
        """The last two requests are kept, since transport asks for the same anchors at every step."""
        name = origins.tobytes() + bytes([view])
        found = self._recent.pop(name, None) or self.batches.groups(
            origins, view, self.encoder.group_size, self.shuffled
        )
        self._recent = dict([*self._recent.items(), (name, found)][-2:])
        return found

    @torch.no_grad()
    def __call__(self, entries: Entries) -> Tensor:
        size, device = self.encoder.group_size, self.batches.device
        # Sorted by view, so that a view's groups are encoded together.
        _, member, group = np.unique(
            entries.cohorts() + (entries.views.numpy() << 60), return_index=True, return_inverse=True
        )
        mine = entries[member[my_share(len(member))]]
        origins, views = torch.stack([mine.steps, mine.groups], 1).numpy(), mine.views.numpy()
        at_once = max(1, len(range(self.batches.size)[my_share(self.batches.size)]) // size)
        parts = [torch.empty(0, self.encoder.dim, device=device)]
        for view in np.unique(views).tolist():
            own = origins[views == view]
            for start in range(0, len(own), at_once):
                parts.append(self.encoder(*self._inputs(own[start : start + at_once], view), view, track=False))
        features = gather_shares(torch.cat(parts).view(len(mine), size, self.encoder.dim), len(member))
        return features.flatten(0, 1)[upload(group * size + entries.positions.numpy(), device)]
