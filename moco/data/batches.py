"""The batch of a step, and any group of an earlier batch again."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moco.data.draws import Stream, hashed, permutation
from moco.data.order import Order
from moco.data.source import Source
from moco.device import upload
from moco.distributed.collectives import my_share
from moco.losses.selection import Tags

_PREFETCHED = 2


@dataclass
class Batch:
    step: int  # from 0
    ids: np.ndarray  # of the global batch, as are labels, seeds and tags
    labels: np.ndarray
    seeds: list[np.ndarray]  # for each view
    tags: Tags  # ids and labels on the device
    mine: slice  # this rank's positions in the global batch
    views: list[Tensor]  # of those positions
    logged: bool = True  # whether anyone will read this step's metrics


class Batches:
    def __init__(self, source: Source, order: Order, device: torch.device) -> None:
        self.source, self.order, self.device = source, order, device
        self.seed, self.size = order.seed, order.batch_size
        self.class_count = 0 if source.labels is None else int(source.labels.max()) + 1

    def seeds(self, step: int, view: int) -> np.ndarray:
        return hashed(self.seed, Stream.VIEW, step, view, np.arange(self.size))

    def shuffle(self, step: int, view: int) -> np.ndarray:
        """The order in which the key encoder meets the global batch."""
        return permutation(self.size, self.seed, Stream.SHUFFLE, step, view)

    def request(self, step: int, view_count: int) -> Callable[[], Batch]:
        ids, mine = self.order.ids(step), my_share(self.size)
        labels = np.full_like(ids, -1) if self.source.labels is None else self.source.labels[ids]
        seeds = [self.seeds(step, view) for view in range(view_count)]
        views = partial(self.source.views, ids[mine], {view: row[mine] for view, row in enumerate(seeds)})
        return lambda: Batch(
            step, ids, labels, seeds, Tags(*upload(np.stack([ids, labels]), self.device)), mine, views()
        )

    def stream(self, steps: range, view_count: int) -> Iterator[Batch]:
        ahead: deque[Callable[[], Batch]] = deque()
        for step in steps:
            ahead.append(self.request(step, view_count))
            if len(ahead) > _PREFETCHED:
                yield ahead.popleft()()
        while ahead:
            yield ahead.popleft()()

    def groups(self, origins: np.ndarray, view: int, size: int, shuffled: bool) -> tuple[Tensor, np.ndarray]:
        """The inputs and seeds that made these groups, given as rows (step, group)."""
        ids, seeds = [], []
        for step, group in origins.tolist():
            positions = (self.shuffle(step, view) if shuffled else np.arange(self.size))[group * size :][:size]
            ids.append(self.order.ids(step)[positions])
            seeds.append(self.seeds(step, view)[positions])
        joined = np.concatenate(seeds)
        return self.source.views(np.concatenate(ids), {view: joined})[0], joined
