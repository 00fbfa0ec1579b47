"""How long a run will take, from a few of its steps."""

import time
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any

from torch import Tensor

from moco.memory.staleness import MeasuringSchedule
from moco.training.loop import Trainer

_CAPTURED_BY = 16  # steps of one size
_DISK_BYTES_A_SECOND = 3e8  # assumed, since a run that is only being timed writes nothing
_MOST_STEPS = 1 << 30


@dataclass(frozen=True)
class Costs:
    """In seconds. Evaluation is not among them."""

    step: float  # the mean over a run whose queries may grow
    first_step: float  # what it takes beyond another, as when it fills a store
    measurement: float  # what a measurement of drift adds to a step
    checkpoint: float
    measure_every: int
    checkpoint_every: int
    early_steps: int = 0  # that come before a store is read
    early_step: float = 0.0
    dense_start: bool = True  # of the measurements

    def of_run(self, steps: int) -> float:
        measuring = MeasuringSchedule(self.measure_every, steps, dense_start=self.dense_start).count * self.measurement
        saving = (2 + steps // self.checkpoint_every) * self.checkpoint
        early = min(steps, self.early_steps)
        return self.first_step + early * self.early_step + (steps - early) * self.step + measuring + saving

    def steps_in(self, seconds: float) -> int:
        """The most that fit, and at least one."""
        low, high = 1, _MOST_STEPS
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.of_run(middle) <= seconds else (low, middle - 1)
        return low


class _Timer:
    """Every rank takes the same steps, and sees the times of the slowest."""

    def __init__(self, trainer: Trainer, measure_every: int) -> None:
        self.learner, self.job, self.log_every = trainer.learner, trainer.job, trainer.log_every
        # After the first step it skips the dense early measurements, to one step before a later one.
        later = range(max(1, 2 * measure_every - 2), _MOST_STEPS)
        self.plans = chain(self.learner.plans(range(1)), self.learner.plans(later))
        self.measuring: list[float] = []  # the seconds of each step that measured drift
        self._measurable = measure_every > 1  # or else a measurement is part of every step
        self._began = time.perf_counter()

    def _lap(self) -> float:
        self.learner.check()  # which waits for a GPU
        before, self._began = self._began, time.perf_counter()
        return self.job.largest(round(1e6 * (self._began - before))) / 1e6

    def take(self, count: int, side: int | None) -> float:
        """The seconds of `count` steps that measure no drift, with queries of this side."""
        seconds = 0.0
        self._lap()
        while count:
            plan = next(self.plans)
            due = self.learner.method.measures(plan.step)
            measures = due and self._measurable and plan.step > 0
            plan.side, plan.logged = side, due or (plan.step + 1) % self.log_every == 0
            if measures:
                seconds += self._lap()
            outcome = self.learner.step(plan)
            if plan.logged:
                self.learner.read(outcome)
            if measures:
                self.measuring.append(self._lap())
            else:
                count -= 1
        return seconds + self._lap()

    def steady(self, side: int | None, seconds: float) -> float:
        """The seconds of one step, from the last of ever longer rounds. The earlier ones warm up."""
        if self.learner.capture.graphs:
            self.take(_CAPTURED_BY, side)
        count = 1
        while (spent := self.take(count, side)) < seconds / 3:
            count *= 2
        return spent / count


def _bytes(state: Any) -> int:
    if isinstance(state, dict):
        return sum(map(_bytes, state.values()))
    return state.nbytes if isinstance(state, Tensor) else 0


def time_steps(trainer: Trainer, seconds: float, measure_every: int) -> Costs:
    """Takes steps for about this long, which spoils the trainer. `measure_every` is `staleness.every`."""
    learner, sides = trainer.learner, trainer.learner.planner.sides
    still = [0.0] * len(learner.rate(0))
    learner.rate = lambda step: still  # the work is the same, and nothing can diverge
    timer = _Timer(trainer, measure_every)
    try:
        first = timer.take(1, sides[0])
        timer.take(min(1, measure_every), sides[0])
        steps = [timer.steady(sides[0], seconds / len(sides))]
        measurement = min(timer.measuring, default=0.0) - steps[0]
        for side in sides[1:]:
            timer.take(1, side)  # the first at each size is slower
            steps.append(timer.steady(side, seconds / len(sides)))
    finally:
        learner.capture.release()
    checkpoint = _bytes(learner.state_dict()) / _DISK_BYTES_A_SECOND
    extras = max(0.0, first - steps[0]), max(0.0, measurement)
    return Costs(fmean(steps), *extras, checkpoint, measure_every, trainer.checkpoint_every)
