"""Steps, rows, evaluations and checkpoints, in an order that can be cut anywhere and continued."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from moco.distributed.job import Job
from moco.errors import Stopped
from moco.evaluation.evaluator import Evaluator
from moco.signals import StopRequest
from moco.tracking.folder import Row
from moco.trainer.learner import Learner
from moco.trainer.pace import Pace


class Trainer:
    def __init__(self, learner: Learner, evaluator: Evaluator, job: Job) -> None:
        self.learner, self.evaluator, self.job = learner, evaluator, job
        self.order, self.train = learner.batches.order, learner.train
        self._evaluated = evaluator.steps(self.order)
        self.step, self.pace = 0, Pace()
        self.scores: Row = {}
        # A row waits here for its evaluation, which a signal may cut short.
        self._pending: Row | None = {"step": 0} if self._evaluated else None

    def run(self, record: Callable[[Row, Row], None], save: Callable[[], None]) -> None:
        """`record` takes a row and its scores, and `save` writes `state_dict()`."""
        with StopRequest() as request:

            def poll() -> None:
                if number := self.job.largest(request.signal):  # every rank stops at the same point
                    self.learner.check()
                    save()
                    raise Stopped(f"Stopped and saved at step {self.step}. The same command continues.", number)

            if self.step == 0:
                save()
            self._flush(record, poll)
            batches = self.learner.batches.stream(range(self.step, self.order.steps), self.learner.method.view_count)
            while self.step < self.order.steps:
                poll()
                self._advance(batches)
                self._flush(record, poll)
                if self.step % self.train.checkpoint_every == 0 and self.step < self.order.steps:
                    self.learner.check()
                    save()
            save()

    def _advance(self, batches: Any) -> None:
        began = time.perf_counter()
        batch = next(batches)
        waited = time.perf_counter() - began
        done = self.step + 1
        batch.logged = (
            done % self.train.log_every == 0
            or done == self.order.steps
            or done in self._evaluated
            or self.learner.method.measures(batch.step)
        )
        outcome = self.learner.step(batch)
        metrics = self.learner.read(outcome) if batch.logged else {}
        self.pace.add(len(batch.ids), time.perf_counter() - began, waited)
        self.step = done
        if batch.logged:
            self._pending = {"step": done, **metrics, **self.pace.since_last_row()}

    def _flush(self, record: Callable[[Row, Row], None], poll: Callable[[], None]) -> None:
        if self._pending is None:
            return
        evaluated = self.step in self._evaluated
        if evaluated:
            self.scores = self.evaluator(self.learner.method.encoder, self.step, poll)
        record(self._pending, self.scores if evaluated else {})
        self._pending = None

    def state_dict(self) -> dict[str, Any]:
        progress = {"step": self.step, "pending": self._pending, "scores": self.scores, "pace": asdict(self.pace)}
        return {**self.learner.state_dict(), **progress, "evaluator": self.evaluator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state)
        self.step, self._pending, self.scores = state["step"], state["pending"], state["scores"]
        self.pace, self.evaluator.state = Pace(**state["pace"]), state["evaluator"]
