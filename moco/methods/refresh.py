"""Refreshing a store during training: encoding its entries again, and running a policy on schedule."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moco.data.plan import Plan
from moco.distributed.collectives import gather, my_share, world_size
from moco.losses.stats import Metrics
from moco.memory.bucket import Entries, FeatureBucket
from moco.memory.policies import PlannedPolicy, Policy
from moco.memory.staleness import Present
from moco.methods.batch import Array, Batch
from moco.models.encoder import Encoder
from moco.system.device import Stopwatch, on_gpu_path, upload

Remake = Callable[[np.ndarray], tuple[Tensor, np.ndarray]]  # groups as rows (view, step, group) -> inputs and seeds
_PLANNED_BATCHES = 4  # at most, since a planned refresh holds all its inputs at once


class StoredViews(NamedTuple):
    """This rank's share of the inputs that once made some entries, in whole BatchNorm groups."""

    inputs: Tensor
    seeds: np.ndarray
    view: int


class Reencoder:
    """A bucket's `Encode` callback: it encodes entries again from the very views and groups that made them.

    Ranks share the groups, and each gets all the results. BatchNorm's running statistics stay as they are.
    """

    def __init__(self, encoder: Encoder, remake: Remake, batch_size: int, device: torch.device) -> None:
        self.encoder, self.remake, self.batch_size, self.device = encoder, remake, batch_size, device
        self._groups_at_once = max(1, batch_size // world_size() // encoder.group_size)  # on one rank
        self._recent: dict[bytes, tuple[Tensor, np.ndarray]] = {}

    def __call__(self, entries: Entries) -> Tensor:
        groups, rows = self._groups(entries)
        count = self._groups_at_once * world_size()
        parts = [
            gather(self.encode(self._views(groups[start : start + count]))) for start in range(0, len(groups), count)
        ]
        return torch.cat(parts)[upload(rows, self.device)]

    def prepare(self, entries: Entries) -> tuple[StoredViews, np.ndarray]:
        """What to `encode`, and the rows of all ranks' results that are these entries."""
        groups, rows = self._groups(entries)
        return self._views(groups), rows

    def encode(self, stored: StoredViews) -> Tensor:
        count = self._groups_at_once * self.encoder.group_size
        parts = [slice(start, start + count) for start in range(0, len(stored.inputs), count)]
        return torch.cat([self.encoder.reencode(stored.inputs[p], stored.seeds[p], stored.view) for p in parts])

    def _groups(self, entries: Entries) -> tuple[np.ndarray, np.ndarray]:
        """The entries' groups as (view, step, group), sorted by view, and each entry's row among all their members."""
        columns = entries.columns
        _, first, group = np.unique(entries.group_ids() + (columns.views << 60), return_index=True, return_inverse=True)
        groups = np.stack([columns.views, columns.steps, columns.groups], 1)[first]
        return groups, group * self.encoder.group_size + columns.positions

    def _views(self, groups: np.ndarray) -> StoredViews:
        """The last group is repeated until all ranks have as many."""
        padded = np.pad(groups, ((0, -len(groups) % world_size()), (0, 0)), mode="edge")
        mine = padded[my_share(len(padded))]
        name = mine.tobytes()
        made = self._recent.pop(name, None) or self.remake(mine)
        # The last two are kept, since transport asks for the same anchors at every step.
        self._recent = dict([*self._recent.items(), (name, made)][-2:])
        return StoredViews(*made, view=int(groups[-1, 0]))  # the views of one store all go through one tower


@dataclass
class RefreshPlan:
    """A `PlannedPolicy`'s choice. For any other policy it is empty, and only says that a refresh is due."""

    chosen: dict[str, Array] | None = None  # for the policy's `update`
    inputs: Tensor | None = None  # to encode again
    view: int = 0
    rows: Array = None  # of all ranks' results


class Refresher:
    """Runs `policy` every `every` steps, and counts what it costs."""

    def __init__(self, policy: Policy | None, every: int, reencoder: Reencoder, temperature: float) -> None:
        self.policy, self.every, self.reencoder, self.temperature = policy, every, reencoder, temperature
        self.planned_policy: PlannedPolicy | None = None
        if isinstance(policy, PlannedPolicy) and policy.budget <= max(256, _PLANNED_BATCHES * reencoder.batch_size):
            self.planned_policy = policy
        # On a GPU a planned refresh is part of the graph, and has no time of its own.
        self._in_graph = self.planned_policy is not None and on_gpu_path(reencoder.device)
        self.samples, self.clock = 0, Stopwatch(reencoder.device)

    def plan(self, bucket: FeatureBucket, plan: Plan) -> RefreshPlan | None:
        """None where this step has nothing to refresh."""
        if self.policy is None or plan.step % self.every:
            return None
        if self.planned_policy is None:
            plan.eager = True
            return RefreshPlan()
        with self._timing():
            choice = self.planned_policy.choose(bucket, plan.step)
            if choice is None:
                return None
            if choice.entries is None:
                return RefreshPlan(choice.arrays)
            self.samples += bucket.cost(choice.entries)
            stored, rows = self.reencoder.prepare(choice.entries)
        self._seeds = stored.seeds  # they stay on the host
        return RefreshPlan(choice.arrays, stored.inputs, stored.view, rows)

    def _stored_views(self, planned: RefreshPlan | None) -> StoredViews | None:
        if planned is None or planned.inputs is None:
            return None
        return StoredViews(planned.inputs, self._seeds, planned.view)

    def views_for_key_pass(self, planned: RefreshPlan | None) -> StoredViews | None:
        """One larger pass is faster on a GPU, and slower in a CPU's cache. It needs whole groups on each rank."""
        whole_groups = self.reencoder.batch_size // world_size() >= self.reencoder.encoder.group_size
        return self._stored_views(planned) if whole_groups and self._in_graph else None

    def present(self, batch: Batch, queries: Tensor, keys: Tensor | None) -> Present:
        """From this rank's queries and all ranks' keys. In a bank the queries stand for the keys."""
        queries = gather(queries.detach())
        return Present(batch.plan.step, self.reencoder, queries, queries if keys is None else keys, self.temperature)

    def refresh(
        self, bucket: FeatureBucket, planned: RefreshPlan | None, batch: Batch, queries: Tensor, keys: Tensor | None
    ) -> None:
        if self.policy is None or planned is None:
            return
        with self._timing():
            if self.planned_policy is None:
                self.samples += self.policy.refresh(bucket, self.present(batch, queries, keys))
                return
            keys = gather(queries.detach()) if keys is None else keys
            stored, fresh = self._stored_views(planned), None
            with torch.no_grad():
                if stored is not None:
                    own = self.reencoder.encode(stored) if batch.refreshed is None else batch.refreshed
                    fresh = gather(own)[planned.rows]
                self.planned_policy.update(bucket, planned.chosen or {}, fresh, keys)

    def _timing(self) -> AbstractContextManager[None]:
        return nullcontext() if self._in_graph else self.clock.running()

    def restart(self) -> None:
        if self.policy:
            self.policy.load_state_dict({})

    def why_eager(self) -> str | None:
        if self.policy is None or self.planned_policy:
            return None
        if isinstance(self.policy, PlannedPolicy):
            return "refresh.budget is too large to plan"
        return f"the refresh policy {type(self.policy).__name__} is not planned on the host"

    def costs(self) -> Metrics:
        return {"refresh_samples": self.samples} | ({} if self._in_graph else {"refresh_seconds": self.clock.seconds})

    def state_dict(self) -> dict[str, Any]:
        policy = self.policy.state_dict() if self.policy else {}
        return {"policy": policy, "refresh_samples": self.samples, "refresh_seconds": self.clock.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.samples, self.clock = state["refresh_samples"], Stopwatch(self.reencoder.device, state["refresh_seconds"])
        if self.policy:
            self.policy.load_state_dict(state["policy"])
