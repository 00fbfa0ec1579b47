"""Which samples make the batch of a step."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from moco.data.draws import Stream, hashed, permutation
from moco.errors import MocoError


def fitting_per_class(batch_size: int, classes: float, least: int = 1) -> int:
    """The fewest samples of a class, from `least` up, with which so many classes fill a batch exactly."""
    counts = range(max(least, math.ceil(batch_size / classes)), batch_size)
    return next((count for count in counts if not batch_size % count), batch_size)


def _require_classes(classes: int, batch_size: int, per_class: int) -> None:
    if classes * per_class < batch_size:
        fitting = fitting_per_class(batch_size, classes)
        raise MocoError(
            f"A batch of {batch_size} with train.per_class={per_class} takes {batch_size // per_class} classes, and "
            f"training has {classes}. Set train.per_class={fitting}, or lower train.batch_size."
        )


def _balanced(samples: np.ndarray, labels: np.ndarray, shape: tuple[int, int, int], seed: np.ndarray) -> np.ndarray:
    """An epoch's samples in order, for a `shape` of batches, classes in each, and samples of each class.

    Batches go through the classes in rounds, each in a new order. A class gives its next `samples` in each round, and
    starts again when it runs out.
    """
    batches, classes_each, per_class = shape
    by_class = np.argsort(labels, kind="stable")
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    per_round = len(counts) // classes_each
    rounds = np.arange(math.ceil(batches / per_round))[:, None]
    classes = np.argsort(hashed(seed, 0, rounds, np.arange(len(counts))))[:, : per_round * classes_each, None]
    places = starts[classes] + (rounds[..., None] * per_class + np.arange(per_class)) % counts[classes]
    rows = samples[by_class[places]].reshape(-1, classes_each * per_class)[:batches]
    # Were a class's samples side by side, they would share a BatchNorm group, whose statistics would give them away.
    mixed = np.argsort(hashed(seed, 1, np.arange(batches)[:, None], np.arange(rows.shape[1])))
    return np.take_along_axis(rows, mixed, 1).ravel()


@dataclass(frozen=True)
class Stage:
    """A stretch of training over one pool of samples. Plain training has one; continual learning, one a task."""

    pool: np.ndarray
    steps: range
    steps_per_epoch: int
    cover: range  # steps below 0 whose batches hold the whole pool: a bank is first filled from them


class Order:
    """Each epoch is a shuffle of its stage's pool. With `per_class`, it is as many class-balanced batches instead."""

    def __init__(
        self,
        pools: list[np.ndarray],
        batch_size: int,
        seed: int,
        epochs: int,
        steps: int | None = None,
        labels: np.ndarray | None = None,
        per_class: int | None = None,
    ) -> None:
        self.batch_size, self.seed, self.labels, self.per_class = batch_size, seed, labels, per_class
        if per_class and labels is not None:
            _require_classes(min(len(np.unique(labels[pool])) for pool in pools), batch_size, per_class)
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
        shuffled = pool[permutation(len(pool), self.seed, Stream.ORDER, index, epoch)].astype(np.int32)
        if not self.per_class or self.labels is None or epoch < 0:
            return shuffled
        shape = self.stages[index].steps_per_epoch, self.batch_size // self.per_class, self.per_class
        return _balanced(shuffled, self.labels[shuffled], shape, hashed(self.seed, Stream.CLASSES, index, epoch))

    def ids(self, step: int) -> np.ndarray:
        index = self.stage_index(step)
        stage = self.stages[index]
        epoch, batch = (
            (-1, step - stage.cover.start) if step < 0 else divmod(step - stage.steps.start, stage.steps_per_epoch)
        )
        places = batch * self.batch_size + np.arange(self.batch_size)
        return self._shuffled(index, epoch).take(places, mode="wrap").astype(np.int64)
