"""One optimisation step, and the state that it changes."""

from typing import Any

import torch
from torch import Tensor

from moco.config.schema import Train
from moco.data.batches import Batch, Batches
from moco.distributed.collectives import average_in_place, data_parallel, total, world_size
from moco.errors import MocoError
from moco.methods.method import Method, Outcome
from moco.models.batchnorm import running_statistics
from moco.trainer.optimizer import learning_rate, make_optimizer


def divergence(step: int, what: str) -> MocoError:
    return MocoError(
        f"Training diverged at step {step}: {what} not finite. The last good checkpoint is kept. "
        "Try a lower train.lr, a higher method.temperature or train.precision=fp32."
    )


class Learner:
    def __init__(self, method: Method, batches: Batches, train: Train) -> None:
        self.method, self.batches, self.train, self.device = method, batches, train, batches.device
        self.optimizer = make_optimizer(method, train)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=train.precision == "fp16")
        self._parallel = data_parallel(method, self.device)
        self._diverged_at = torch.zeros((), dtype=torch.int64, device=self.device)  # 0: not yet

    def step(self, batch: Batch) -> Outcome:
        rate = learning_rate(self.train, self.batches.order.stage(batch.step), batch.step)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        outcome: Outcome = self._parallel(batch)
        self._diverged_at.masked_fill_(~outcome.loss.isfinite() & (self._diverged_at == 0), batch.step + 1)
        if self.device.type == "cpu":  # a GPU is asked only at logged steps, and before each checkpoint
            self.check()
        self.optimizer.zero_grad()
        self.scaler.scale(outcome.loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.method.after_step(batch, outcome)
        if world_size() > 1:
            average_in_place(running_statistics(self.method))
        return outcome

    def check(self) -> None:
        if step := int(self._diverged_at):
            raise divergence(step, "the loss is")

    def read(self, outcome: Outcome) -> dict[str, float]:
        """A logged step's metrics. Tensors are averaged over ranks; plain numbers are the same on all."""
        self.check()
        metrics = {"loss": outcome.loss, **outcome.metrics, "lr": self.optimizer.param_groups[0]["lr"]}
        shared = {
            name: value.detach().to(self.device).float() for name, value in metrics.items() if isinstance(value, Tensor)
        }
        means = total(torch.stack(list(shared.values()))) / world_size()
        return {**metrics, **dict(zip(shared, means.tolist()))}

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name).state_dict() for name in ("method", "optimizer", "scaler")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("method", "optimizer", "scaler"):
            getattr(self, name).load_state_dict(state[name])
