"""A refresh policy at work in training: when it runs, what of it is planned, and what it has cost."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from moco.data.plan import Plan
from moco.distributed.collectives import gather, world_size
from moco.losses.tally import Metrics
from moco.memory.bucket import FeatureBucket
from moco.memory.policies import PlannedPolicy, Policy
from moco.memory.staleness import Present
from moco.methods.batch import Batch
from moco.methods.keys import Riders
from moco.methods.replay import Replay
from moco.system.device import Stopwatch, on_gpu_path

_PLANNED_BATCHES = 4  # a planned refresh holds all its inputs at once


class Refresher:
    def __init__(self, policy: Policy | None, every: int, replay: Replay, temperature: float) -> None:
        self.policy, self.every, self.replay, self.temperature = policy, every, replay, temperature
        fits = isinstance(policy, PlannedPolicy) and policy.budget <= max(256, _PLANNED_BATCHES * replay.batch_size)
        self.planned: PlannedPolicy | None = policy if fits else None  # type: ignore[assignment]
        # On a GPU a planned refresh is part of the graph, and has no time of its own.
        self.timed = self.planned is None or not on_gpu_path(replay.device)
        self.samples, self.clock = 0, Stopwatch(replay.device)

    def _timing(self) -> AbstractContextManager[None]:
        return self.clock.running() if self.timed else nullcontext()

    def restart(self) -> None:
        if self.policy:
            self.policy.load_state_dict({})

    def obstacle(self) -> str | None:
        if self.policy is None or self.planned:
            return None
        large = isinstance(self.policy, PlannedPolicy)
        return (
            "refresh.budget is too large to plan"
            if large
            else f"the refresh policy {type(self.policy).__name__} is not planned on the host"
        )

    def plan(self, bucket: FeatureBucket, plan: Plan) -> dict[str, Any] | None:
        """None where this step has nothing to refresh."""
        if self.policy is None or plan.step % self.every:
            return None
        if self.planned is None:
            plan.eager = True
            return {}
        with self._timing():
            if (choice := self.planned.choose(bucket, plan.step)) is None:
                return None
            if choice.entries is None:
                return {"chosen": choice.arrays}
            self.samples += bucket.cost(choice.entries)
            inputs, self._seeds, view, pick = self.replay.prepare(choice.entries)
        return {"chosen": choice.arrays, "inputs": inputs, "view": view, "pick": pick}

    def riders(self, batch: Batch) -> Riders | None:
        """One larger pass is faster on a GPU, and slower in a CPU's cache. A group that spans ranks can take none."""
        planned = batch.planned["refresh"] or {}
        whole_groups = self.replay.batch_size // world_size() >= self.replay.encoder.group_size
        return (planned["inputs"], self._seeds) if "inputs" in planned and whole_groups and not self.timed else None

    def refresh(
        self, bucket: FeatureBucket, batch: Batch, queries: Tensor, keys: Tensor | None, riders: Tensor | None
    ) -> None:
        if self.policy is None or (planned := batch.planned["refresh"]) is None:
            return
        with self._timing():
            everyone = gather(queries.detach()) if keys is None or self.planned is None else keys
            keys = everyone if keys is None else keys
            if self.planned is None:
                present = Present(batch.plan.step, self.replay, everyone, keys, self.temperature)
                self.samples += self.policy.refresh(bucket, present)
                return
            if riders is None and "inputs" in planned:
                riders = self.replay.encode(planned["inputs"], self._seeds, planned["view"])
            with torch.no_grad():
                fresh = None if riders is None else gather(riders)[planned["pick"]]
                self.planned.update(bucket, planned["chosen"], fresh, keys)

    def costs(self) -> Metrics:
        return {"refresh_samples": self.samples} | ({"refresh_seconds": self.clock.seconds} if self.timed else {})

    def state_dict(self) -> dict[str, Any]:
        policy = self.policy.state_dict() if self.policy else {}
        return {"policy": policy, "refresh_samples": self.samples, "refresh_seconds": self.clock.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.samples, self.clock = state["refresh_samples"], Stopwatch(self.replay.device, state["refresh_seconds"])
        if self.policy:
            self.policy.load_state_dict(state["policy"])
