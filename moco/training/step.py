"""One optimisation step, and the state that it changes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.data.draws import Stream, hashed
from moco.data.plan import Plan, Planner
from moco.distributed.collectives import average_in_place, copy_from_leader, total, world_size
from moco.distributed.job import Job
from moco.errors import MocoError
from moco.methods.batch import Make, assemble, batch_inputs
from moco.methods.method import Method, Outcome
from moco.models.batchnorm import running_statistics
from moco.models.encoder import Encoder
from moco.system.seeding import not_repeating, seeded
from moco.training.capture import Capture
from moco.training.graphs import graphs_for
from moco.training.optimizer import Optimizer
from moco.training.states import disagreement, on_host


def divergence(step: int, what: str) -> MocoError:
    return MocoError(
        f"Training diverged at step {step}: {what} not finite. The last good checkpoint is kept. "
        "Try a lower train.lr, a higher method.temperature or train.precision=fp32."
    )


class Learner:
    """`rate` gives a step's rates: the head's and the backbone's. `graph` is auto, True or False, as `train.graph` is.

    `foreign` names parts of the step that are not known to be capturable. With any, each step is eager and seeded.
    """

    def __init__(
        self,
        method: Method,
        planner: Planner,
        optimizer: Optimizer,
        rate: Callable[[int], tuple[float, float]],
        job: Job,
        graph: str | bool = "auto",
        foreign: Sequence[str] = (),
    ) -> None:
        self.method, self.planner, self.optimizer, self.rate = method, planner, optimizer, rate
        self.device, self.foreign, self._taken = planner.device, foreign, 0
        self.make: Make = planner.source.make  # it may be replaced by a compiled one
        self.passes: float | None = None  # of an encoder for each sample, as counted in a step
        self._encoders = [module for module in method.modules() if isinstance(module, Encoder)]
        self._statistics = running_statistics(method)
        self._diverged_at = torch.zeros((), dtype=torch.int64, device=self.device)  # 0: not yet
        copy_from_leader(list(method.parameters()))
        self.capture = Capture(self, self.device, graphs_for(self.device) if graph else None, graph is True, job)
        if obstacle := self._obstacle():
            self.capture.give_up(obstacle)

    def _obstacle(self) -> str | None:
        if self.capture.graphs is None:
            return "graphs need a GPU"
        if any(spec.kind == "text" for spec in self.planner.source.inputs):
            return "text models read their masks on the host"
        return f"{self.foreign[0]} is not registered as capturable" if self.foreign else self.method.obstacle()

    def _step(self, plan: Plan, inputs: dict[str, Any]) -> Outcome:
        """The step itself: a function of `inputs` and of state that stays where it is. A graph replays it."""
        before = sum(encoder.encoded for encoder in self._encoders)
        batch = assemble(plan, inputs, self.make)
        outcome: Outcome = self.method(batch)
        if not isinstance(outcome, Outcome) or outcome.loss.ndim:
            raise MocoError(f"{type(self.method).__name__}.forward must return an Outcome whose loss is one number.")
        self.optimizer.step(outcome.loss, inputs["rate"])
        self.method.after_step(batch, outcome)
        average_in_place(self._statistics)
        loss = outcome.loss.detach()
        self._diverged_at += (batch.step + 1) * (~loss.isfinite() & (self._diverged_at == 0))
        self.passes = (sum(encoder.encoded for encoder in self._encoders) - before) * world_size() / len(plan.ids)
        return Outcome(loss, {name: v.detach() if isinstance(v, Tensor) else v for name, v in outcome.metrics.items()})

    def _foreign_step(self, plan: Plan, inputs: dict[str, Any]) -> Outcome:
        """The first is taken twice, and so is the third, by when a store has something to refresh."""

        def take() -> Outcome:
            with seeded(int(hashed(self.planner.seed, Stream.FOREIGN, plan.step)[0]), self.device):
                return self._step(plan, inputs)

        self._taken += 1
        if self._taken not in (1, 3):
            return take()
        before = on_host(self.state_dict())
        take()
        first = on_host(self.state_dict())
        self.load_state_dict(before)
        outcome = take()
        self.check()
        if disagreement(before, on_host(self.state_dict()), first, exactly=self.device.type == "cpu"):
            raise not_repeating(" or ".join(self.foreign))
        return outcome

    def step(self, plan: Plan) -> Outcome:
        """The host's work around a step. The outcome holds until the next."""
        stage = self.planner.order.stage(plan.step)
        if plan.step == stage.steps.start:
            self.method.begin(plan.step, self.planner.first_views(stage.cover))
        rate = self.rate(plan.step)
        inputs = batch_inputs(plan, self.method.plan(plan)) | {"rate": np.array(rate, dtype=np.float32)}
        outcome = self.capture(partial(self._foreign_step if self.foreign else self._step, plan), inputs, plan.eager)
        if self.device.type == "cpu":  # a GPU is asked only at logged steps, and before each checkpoint
            self.check()
        return Outcome(outcome.loss, outcome.metrics | self.method.note(plan) | {"lr": rate[0]})

    def plans(self, steps: range) -> Iterator[Plan]:
        return self.planner.plans(steps, self.method.views, self.method.key_views)

    def check(self) -> None:
        if step := int(self._diverged_at):
            raise divergence(step, "the loss is")

    def read(self, outcome: Outcome) -> dict[str, float]:
        """A logged step's metrics. Tensors are averaged over ranks; plain numbers are the same on all."""
        self.check()
        metrics: dict[str, Any] = {"loss": outcome.loss, **outcome.metrics}
        shared = {name: value.to(self.device).float() for name, value in metrics.items() if isinstance(value, Tensor)}
        means = total(torch.stack(list(shared.values()))) / world_size()
        return metrics | dict(zip(shared, means.tolist()))

    def state_dict(self) -> dict[str, Any]:
        return {"method": self.method.state_dict(), "optimizer": self.optimizer.state_dict(), "passes": self.passes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.method.load_state_dict(state["method"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.passes = state["passes"]
