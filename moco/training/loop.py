"""Steps, rows, evaluations and checkpoints, in an order that can be cut anywhere and continued."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from moco.data.plan import Plan
from moco.distributed.collectives import world_size
from moco.distributed.job import Job
from moco.errors import MocoError, Stopped
from moco.evaluation.evaluator import Evaluator
from moco.system.device import Stopwatch
from moco.system.processes import StopRequest
from moco.training.step import Learner

Row = dict[str, Any]
_WARM_UP_STEPS = 5  # of each launch


@dataclass
class Pace:
    """Throughput of training steps alone: evaluation, checkpoints and warm-up are left out."""

    seconds: float = 0.0
    warm_seconds: float = 0.0
    warm_samples: int = 0
    samples: int = 0

    def __post_init__(self) -> None:
        self._steps = 0
        self._window, self._waited = (0, 0.0), 0.0  # samples and seconds since the last row, and the wait until then

    def add(self, samples: int, seconds: float) -> None:
        self._steps += 1
        self.samples, self.seconds = self.samples + samples, self.seconds + seconds
        if self._steps > _WARM_UP_STEPS:
            self.warm_samples, self.warm_seconds = self.warm_samples + samples, self.warm_seconds + seconds
        self._window = (self._window[0] + samples, self._window[1] + seconds)

    def since_last_row(self, waited_in_all: float) -> dict[str, float]:
        (samples, seconds), self._window = self._window, (0, 0.0)
        waited, self._waited = waited_in_all - self._waited, waited_in_all
        return {"samples_per_second": samples / seconds, "data_wait": waited / seconds, "train_seconds": self.seconds}

    def overall(self) -> dict[str, float]:
        rate = self.warm_samples / self.warm_seconds if self.warm_samples else self.samples / self.seconds
        return {"samples_per_second": rate, "train_seconds": self.seconds}


class Trainer:
    def __init__(self, learner: Learner, evaluator: Evaluator, job: Job, log_every: int, checkpoint_every: int) -> None:
        self.learner, self.evaluator, self.job = learner, evaluator, job
        self.order, self.log_every, self.checkpoint_every = learner.planner.order, log_every, checkpoint_every
        self._evaluated = evaluator.steps(self.order)
        self.step, self.pace = 0, Pace()
        self._waiting = Stopwatch(learner.device)
        self.scores: Row = {}
        self._captured = False  # before this launch
        # A row waits here for its evaluation, which a signal may cut short.
        self._pending: Row | None = {"step": 0} if self._evaluated else None

    @property
    def captured(self) -> bool:
        """Whether steps were replayed as a graph, and none has been given up."""
        capture = self.learner.capture
        return capture.graphs is not None and (capture.replays > 0 or self._captured)

    def run(
        self,
        record: Callable[[Row, Row], None],
        save: Callable[[], None],
        keep: Callable[[], None] | None = None,
        unsaved: bool = False,
    ) -> None:
        """`record` takes a row and its scores, and `save` writes `state_dict()`. `keep` does so after each evaluation.

        A state that is `unsaved`, as one from another run is, is saved first.
        """
        with StopRequest() as request:

            def poll() -> None:
                number = self.job.largest(request.signal)  # every rank stops at the same point
                if number:
                    self.learner.check()
                    save()
                    raise Stopped(f"Stopped and saved at step {self.step}. The same command continues.", number)

            def flush() -> None:
                if self._flush(record, poll) and keep:
                    self.learner.check()
                    keep()

            if self.step == 0 or unsaved:
                if keep and self._pending is None:
                    keep()
                else:
                    save()
            flush()
            plans = self.learner.plans(range(self.step, self.order.steps))
            while self.step < self.order.steps:
                self.job.doing(f"taking step {self.step + 1}", in_step=True)
                poll()
                self._advance(plans, save)
                flush()
                if self.step % self.checkpoint_every == 0 and self.step < self.order.steps:
                    self._prepare_checkpoint()
                    save()
            self._prepare_checkpoint()
            save()

    def _prepare_checkpoint(self) -> None:
        self.learner.check()
        self.learner.keep_ranks_equal()
        self.job.doing(f"saving step {self.step}")

    def _advance(self, plans: Iterator[Plan], save: Callable[[], None]) -> None:
        began = time.perf_counter()
        try:
            with self._waiting.running():  # the device's wait: a host that is steps ahead of it may wait freely
                plan = next(plans)
        except MocoError:  # such as a file that has gone; the steps so far are sound
            if world_size() == 1:  # other ranks would not come to the checkpoint
                self.learner.check()
                save()
            raise
        done = self.step + 1
        plan.logged = (
            done % self.log_every == 0
            or done == self.order.steps
            or done in self._evaluated
            or self.learner.method.measures(plan.step)
        )
        outcome = self.learner.step(plan)
        metrics = self.learner.read(outcome) if plan.logged else {}
        self.pace.add(len(plan.ids), time.perf_counter() - began)
        self.step = done
        if plan.logged:
            self._pending = {"step": done, **metrics, **self.pace.since_last_row(self._waiting.seconds)}

    def _flush(self, record: Callable[[Row, Row], None], poll: Callable[[], None]) -> bool:
        """Record the pending row, after an evaluation if one is due. Returns whether it was."""
        if self._pending is None:
            return False
        evaluated = self.step in self._evaluated
        if evaluated:
            self.job.doing(f"evaluating step {self.step}")
            self.scores = self.evaluator(self.learner.method.encoder, self.step, poll)
        record(self._pending, self.scores if evaluated else {})
        self._pending = None
        return evaluated

    def state_dict(self) -> dict[str, Any]:
        progress = {"step": self.step, "pending": self._pending, "scores": self.scores, "pace": asdict(self.pace)}
        progress["captured"] = self.captured
        return {**self.learner.state_dict(), **progress, "evaluator": self.evaluator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state)
        self.step, self._pending, self.scores = state["step"], state["pending"], state["scores"]
        self.pace, self.evaluator.state, self._captured = Pace(**state["pace"]), state["evaluator"], state["captured"]
