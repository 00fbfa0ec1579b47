"""One training step: plan it on the host, make the batch, take the loss, update the weights and then the store."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.data.draws import Stream, hashed
from moco.data.plan import Plan, Planner
from moco.distributed.collectives import average_in_place, broadcast, gather, same_on_all_ranks, total, world_size
from moco.distributed.job import Job
from moco.errors import MocoError
from moco.losses.logits import spread
from moco.methods.batch import Array, Batch, BatchInputs, MakeView
from moco.methods.method import Method, Outcome
from moco.methods.store import merge_metrics
from moco.models.batchnorm import running_statistics
from moco.models.encoder import Encoder
from moco.system.seeding import seeded
from moco.training import checks
from moco.training.capture import Capture, graphs_for
from moco.training.optimizer import Optimizer

log = logging.getLogger("moco")


@dataclass
class StepInputs:
    batch: BatchInputs
    learning_rates: Array


class Learner:
    """A method with its optimiser. `rate` gives a step's learning rates, and `graph` is `train.graph`.

    `foreign` names a user's parts that are not known to be capturable. With any, each step is eager and seeded.
    `objective` names a user's method or loss, which must give the same result with any number of processes.
    """

    def __init__(
        self,
        method: Method,
        planner: Planner,
        optimizer: Optimizer,
        rate: Callable[[int], Sequence[float]],
        job: Job,
        graph: str | bool = "auto",
        foreign: Sequence[str] = (),
        objective: str = "",
    ) -> None:
        self.method, self.planner, self.optimizer, self.rate = method, planner, optimizer, rate
        self.device, self.foreign, self.objective = planner.device, foreign, objective
        self.make: MakeView = planner.source.make  # it may be replaced by a compiled one
        self.passes: float | None = None  # through an encoder for each sample, as counted in a step
        self._taken = 0  # steps of this launch
        self._ranks_differed = False
        self.encoders = [module for module in method.modules() if isinstance(module, Encoder)]
        self._statistics = running_statistics(method)
        self._diverged_at = torch.zeros((), dtype=torch.int64, device=self.device)  # 0: not yet
        broadcast(list(method.parameters()))
        self.capture = Capture(self, self.device, graphs_for(self.device) if graph else None, graph is True, job)
        reason = self._why_eager()
        if reason:
            self.capture.give_up(reason)

    def plans(self, steps: range) -> Iterator[Plan]:
        """Each step's samples, shuffles and augmentations."""
        return self.planner.plans(steps, self.method.views, self.method.key_views)

    def step(self, plan: Plan) -> Outcome:
        """The host's part of a step. The outcome holds until the next."""
        stage = self.planner.order.stage(plan.step)
        if plan.step == stage.steps.start:  # a stage is the whole run, or one task of a continual run
            self.method.begin_stage(plan.step, self.planner.first_views(stage.cover))
        compared = self.objective and world_size() > 1 and self._taken in checks.CHECKED_STEPS
        expected = checks.loss_in_one_process(self, plan.step) if compared else None
        rates = self.rate(plan.step)
        inputs = StepInputs(self.method.batch_inputs(plan), np.array(rates, dtype=np.float32))
        device_step = self._seeded_step if self.foreign else self._device_step
        outcome = self.capture(partial(device_step, plan), inputs, plan.eager)  # uploads, then runs or replays
        self._taken += 1
        if compared:
            checks.require_as_one_process(self, outcome, expected)
        if self.device.type == "cpu":  # a GPU is asked only at logged steps, and before each checkpoint
            self.check()
        return Outcome(outcome.loss, outcome.metrics | self.method.note(plan) | {"lr": rates[0]})

    def _device_step(self, plan: Plan, inputs: StepInputs) -> Outcome:
        """The device's part. It reads nothing back and updates all state in place, so a CUDA graph can replay it."""
        encoded = self._encoded()
        batch = Batch.assemble(plan, inputs.batch, self.make)
        outcome = self.forward(batch)
        self.optimizer.step(outcome.loss, inputs.learning_rates)  # backward, mean over ranks, update
        self.method.after_step(batch, outcome)
        if plan.step == 0:
            checks.require_settings_used(self.method, batch)
        average_in_place(self._statistics)
        loss = outcome.loss.detach()
        diverges_now = ~loss.isfinite() & (self._diverged_at == 0)
        self._diverged_at += (batch.step + 1) * diverges_now  # an `if` would wait for the device
        self.passes = (self._encoded() - encoded) * world_size() / len(plan.ids)
        return Outcome(loss, {name: v.detach() if isinstance(v, Tensor) else v for name, v in outcome.metrics.items()})

    def forward(self, batch: Batch) -> Outcome:
        """The method's outcome, with its loss scaled and with the metrics that every method gets."""
        method, scale = self.method, self.method.contrast.scale
        outcome = method(batch)
        if not isinstance(outcome, Outcome) or outcome.loss.ndim:
            raise MocoError(f"{type(method).__name__}.forward must return an Outcome whose loss is one number.")
        metrics = {}
        if batch.stats is not None:  # the step is logged
            ours = str(type(method).forward.__module__).startswith("moco.")
            metrics = batch.stats.metrics(scale, summed=ours) | {"spread": self._spread(batch)}
            metrics |= merge_metrics(batch.store_metrics) | outcome.metrics
        return replace(outcome, loss=outcome.loss if scale == 1 else scale * outcome.loss, metrics=metrics)

    def _spread(self, batch: Batch) -> Tensor:
        queries = batch.queries
        if queries is None:  # the method has not used `encode`
            view = next(iter(batch.views))
            queries = self.method.encoder.reencode(batch.views[view], batch.seeds(view), view)
        return spread(gather(queries.detach()))

    def _encoded(self) -> int:
        return sum(encoder.encoded for encoder in self.encoders)

    def seed(self, step: int) -> int:
        return int(hashed(self.planner.seed, Stream.FOREIGN, step)[0])

    def _seeded_step(self, plan: Plan, inputs: StepInputs) -> Outcome:
        """For parts that may draw at random. An early step is taken twice from one state, to see that it repeats."""

        def take() -> Outcome:
            with seeded(self.seed(plan.step), self.device):
                return self._device_step(plan, inputs)

        return checks.take_twice(self, take) if self._taken in checks.CHECKED_STEPS else take()

    def _why_eager(self) -> str | None:
        if self.capture.graphs is None:
            return "graphs need a GPU"
        if any(spec.kind == "text" for spec in self.planner.source.inputs):
            return "text models read their masks on the host"
        return f"{self.foreign[0]} is not registered as capturable" if self.foreign else self.method.why_eager()

    def check(self) -> None:
        """Raises if a loss so far was not finite. This waits for the device."""
        step = int(self._diverged_at)
        if step:
            raise divergence(step, "the loss is")

    def keep_ranks_equal(self) -> None:
        """Each rank computes its own update from the mean gradient, and unlike cards may round it differently."""
        weights = list(self.method.parameters())
        if same_on_all_ranks(weights):
            return
        broadcast(weights)
        if not self._ranks_differed:
            log.warning(
                "The ranks' weights have drifted apart, as they can on unlike cards. All take rank 0's at each "
                "checkpoint, which train.checkpoint_every can make more frequent."
            )
        self._ranks_differed = True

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


def divergence(step: int, what: str) -> MocoError:
    return MocoError(
        f"Training diverged at step {step}: {what} not finite. The last good checkpoint is kept. "
        "Try a lower train.lr (with Muon, train.muon_lr), a higher method.temperature or train.precision=fp32."
    )
