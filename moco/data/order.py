"""Which samples make the batch of a step."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from moco.data.draws import Stream, permutation


@dataclass(frozen=True)
class Stage:
    """A stretch of training over one pool of samples. Plain training has one; continual learning, one a task."""

    pool: np.ndarray
    steps: range
    steps_per_epoch: int
    cover: range  # steps below 0 whose batches hold the whole pool: a bank is first filled from them


class Order:
    def __init__(
        self, pools: list[np.ndarray], batch_size: int, seed: int, epochs: int, steps: int | None = None
    ) -> None:
        self.batch_size, self.seed = batch_size, seed
        self.stages: list[Stage] = []
        start = below = 0
        for pool in pools:
            per_epoch, covering = max(1, len(pool) // batch_size), math.ceil(len(pool) / batch_size)
            stop = start + (steps or epochs * per_epoch)
            self.stages.append(Stage(pool, range(start, stop), per_epoch, range(below - covering, below)))
            start, below = stop, below - covering
        self.steps = start
        self._shuffled = lru_cache(maxsize=64)(self._shuffle)

    def stage_index(self, step: int) -> int:
        if step < 0:
            return next(index for index, stage in enumerate(self.stages) if step in stage.cover)
        return bisect_right([stage.steps.start for stage in self.stages], step) - 1

    def stage(self, step: int) -> Stage:
        return self.stages[self.stage_index(step)]

    def _shuffle(self, index: int, epoch: int) -> np.ndarray:
        pool = self.stages[index].pool
        return pool[permutation(len(pool), self.seed, Stream.ORDER, index, epoch)].astype(np.int32)

    def ids(self, step: int) -> np.ndarray:
        index = self.stage_index(step)
        stage = self.stages[index]
        epoch, batch = (
            (-1, step - stage.cover.start) if step < 0 else divmod(step - stage.steps.start, stage.steps_per_epoch)
        )
        places = batch * self.batch_size + np.arange(self.batch_size)
        return self._shuffled(index, epoch).take(places, mode="wrap").astype(np.int64)
