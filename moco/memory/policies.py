"""Refresh policies: ways to bring stored features up to date within a budget of encodings."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moco.losses.logits import precise
from moco.losses.tiles import by_columns, column_blocks
from moco.memory.bucket import Entries, FeatureBucket
from moco.memory.staleness import Present
from moco.system.device import upload
from moco.system.private import dot_rows


class Policy(ABC):
    """Brings a bucket's features up to date. `refresh` returns the number of samples that it encoded."""

    @abstractmethod
    def refresh(self, bucket: FeatureBucket, present: Present) -> int:
        """Update stored features in place. Returns how many samples were encoded for it."""

    def state_dict(self) -> dict[str, Any]:
        """Its attributes that are numbers or tensors, unless a subclass says otherwise."""
        return {name: value for name, value in vars(self).items() if type(value) in (bool, int, float, Tensor)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """An empty state starts the policy afresh, where it can."""
        for name, value in state.items():
            if isinstance(value, Tensor):
                current = getattr(self, name, None)
                value = value.to(current.device if isinstance(current, Tensor) else "cpu", copy=True)
            setattr(self, name, value)


class Choice(NamedTuple):
    entries: Entries | None  # to encode again
    arrays: dict[str, np.ndarray]  # `update` gets them as tensors


class PlannedPolicy(Policy):
    """A policy that chooses on the host without looking at a feature, so that a captured step can hold the rest."""

    budget = 0

    @abstractmethod
    def choose(self, bucket: FeatureBucket, step: int) -> Choice | None:
        """None: there is nothing to do."""

    @abstractmethod
    def update(self, bucket: FeatureBucket, chosen: dict[str, Tensor], fresh: Any, keys: Tensor) -> None:
        """`fresh` are the chosen entries, encoded now. It must read nothing on the host that differs between steps."""

    def refresh(self, bucket: FeatureBucket, present: Present) -> int:
        choice = self.choose(bucket, present.step)
        if choice is None:
            return 0
        fresh = None if choice.entries is None else bucket.encode(choice.entries, present.encode)
        chosen = {name: upload(array, bucket.device) for name, array in choice.arrays.items()}
        self.update(bucket, chosen, fresh, present.keys.detach())
        return 0 if choice.entries is None else bucket.cost(choice.entries)


def _while_filling(bucket: FeatureBucket) -> dict[str, np.ndarray]:
    """For a `Choice`: how many rows hold a key, until all do."""
    return {"written": np.array(bucket.written)} if bucket.written < len(bucket.features) else {}


def _written_rows(bucket: FeatureBucket, chosen: dict[str, Tensor]) -> Tensor | None:
    """A mask (rows, 1) from the count of `_while_filling`. None: all."""
    if "written" not in chosen:
        return None
    return torch.arange(len(bucket.features), device=bucket.device)[:, None] < chosen["written"]


def no_policy() -> None:
    """What `refresh.policy=none` makes."""


class Full(Policy):
    """Every negative: the reference for no staleness."""

    def refresh(self, bucket: FeatureBucket, present: Present) -> int:
        return bucket.refresh(np.arange(bucket.counted.start, bucket.counted.stop), present.encode, present.step)


@dataclass
class Oldest(PlannedPolicy):
    """The groups encoded longest ago."""

    budget: int = 256

    def choose(self, bucket: FeatureBucket, step: int) -> Choice | None:
        entries = bucket.entries[bucket.counted]
        # Of equally old groups, the newest arrivals will stay longest.
        stalest = bucket.counted.start + np.lexsort((-entries.group_ids(), entries.columns.encoded))
        slots = bucket.first_groups(stalest, self.budget // bucket.group_size)
        if not len(slots):
            return None
        # Repeats stand in for the evicted members of a group, so that shapes stay the same.
        slots = np.resize(slots, bucket.cost(bucket.entries[slots]))
        choice = Choice(bucket.entries[slots], {"slots": slots, "step": np.array(step)})
        bucket.note_refresh(slots, step)
        return choice

    def update(self, bucket: FeatureBucket, chosen: dict[str, Tensor], fresh: Tensor, keys: Tensor) -> None:
        bucket.rewrite(chosen["slots"], fresh, chosen["step"])


@dataclass
class Hardest(Policy):
    """The groups with most softmax weight for this step's queries. Choosing them waits for the device."""

    budget: int = 256

    def refresh(self, bucket: FeatureBucket, present: Present) -> int:
        stored = bucket.features[bucket.counted]
        if not len(stored):
            return 0
        queries = precise(present.queries.detach()) / present.temperature
        log_sum = by_columns(queries, stored).log_sum[:, None]
        tiles = column_blocks(queries, len(stored))
        weight = torch.cat([dot_rows(queries, stored[tile]).sub_(log_sum).exp_().sum(0) for tile in tiles])
        _, member, group = np.unique(bucket.entries[bucket.counted].group_ids(), return_index=True, return_inverse=True)
        heaviest = np.argsort(-np.bincount(group, weight.cpu().numpy()), kind="stable")
        slots = bucket.first_groups(bucket.counted.start + member[heaviest], self.budget // bucket.group_size)
        return bucket.refresh(slots, present.encode, present.step)


class Moments(PlannedPolicy):
    """Give each dimension of the store the mean and standard deviation of this step's keys."""

    def choose(self, bucket: FeatureBucket, step: int) -> Choice | None:
        return Choice(None, _while_filling(bucket)) if bucket.written >= 2 else None

    def update(self, bucket: FeatureBucket, chosen: dict[str, Tensor], fresh: None, keys: Tensor) -> None:
        if len(keys) < 2:
            return
        written, keys = _written_rows(bucket, chosen), precise(keys)

        def average(values: Tensor) -> Tensor:
            return values.mean(0) if written is None else (values * written).sum(0) / chosen["written"]

        mean = average(bucket.features)
        deviation = average((bucket.features - mean).square_()).sqrt()
        scale = keys.std(0, correction=0) / deviation.clamp_min(1e-6)
        bucket.transform(torch.diag(scale), keys.mean(0) - mean * scale, written)


def fit_map(before: Tensor, after: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The matrix and offset that take rows `before` to `after`, shrunk towards the identity."""
    inputs = F.pad(before.double(), (0, 1), value=1.0)  # (N, D + 1)
    identity = torch.eye(inputs.shape[1], dtype=inputs.dtype, device=inputs.device)
    # torch's other solvers read a status or pivots back from the device, which a captured step cannot.
    factor = torch.linalg.cholesky_ex(inputs.T @ inputs + ridge * identity).L
    halfway = torch.linalg.solve_triangular(factor, inputs.T @ (after - before).double(), upper=False)
    residual = torch.linalg.solve_triangular(factor.T, halfway, upper=True)
    return (identity[:-1, :-1] + residual[:-1]).to(before), residual[-1].to(before)


class Transport(PlannedPolicy):
    """Follow a fixed set of anchor views, and move stored features by the affine map that moved them.

    The map spans the time since the anchors were last encoded. A key that was made within that time is left alone,
    since some of that change is already in it.
    """

    def __init__(self, budget: int = 256, ridge: float = 0.01) -> None:
        self.budget, self.ridge = budget, ridge
        self._anchors = Entries(np.empty((0, 7), dtype=np.int64))
        self._features = torch.empty(0, 0)  # starts with the anchors' last encodings; a graph keeps its address
        self._last_step: int | None = None  # of those encodings

    def _set_anchors(self, anchors: Entries, features: Tensor) -> None:
        self._anchors = anchors
        if not len(anchors):
            return
        if len(self._features) < len(anchors) or self._features.shape[1] != features.shape[1]:
            self._features = features.new_zeros(max(self.budget, len(anchors)), features.shape[1])
        self._features[: len(anchors)] = features

    def choose(self, bucket: FeatureBucket, step: int) -> Choice | None:
        if not bucket.written or self.budget < bucket.group_size:
            return None
        encoded, held = bucket.entries.columns.encoded, bucket.cost(self._anchors)
        since, arrays = self._last_step, _while_filling(bucket)
        # The freshest stored groups become the anchors, until the bucket has had enough to fill the budget.
        if held + bucket.group_size <= self.budget and held < bucket.cost(bucket.entries):
            slots = bucket.first_groups(np.argsort(-encoded, kind="stable"), self.budget // bucket.group_size)
            self._set_anchors(bucket.entries[slots], bucket.features[upload(slots, bucket.device)])
            since = int(encoded[slots].min()) if since is None else max(since, int(encoded[slots].min()))
            newer = np.flatnonzero(encoded[slots] > since)
            if len(newer):  # the map is not theirs, but as anchors they are being encoded anyway
                arrays |= {"newer_anchors": newer, "newer_slots": slots[newer]}
        if since is not None and encoded.max() > since:
            arrays["since"] = np.array(since)
        self._features, self._last_step = self._features.to(bucket.features), step
        return Choice(self._anchors, arrays)

    def update(self, bucket: FeatureBucket, chosen: dict[str, Tensor], fresh: Tensor, keys: Tensor) -> None:
        previous = self._features[: len(fresh)]
        moving = bucket.tags[2, :, None] <= chosen["since"] if "since" in chosen else _written_rows(bucket, chosen)
        bucket.transform(*fit_map(previous, fresh, self.ridge), moving)
        if "newer_slots" in chosen:
            bucket.features.index_copy_(0, chosen["newer_slots"], fresh.index_select(0, chosen["newer_anchors"]))
        previous.copy_(fresh)

    def state_dict(self) -> dict[str, Any]:
        return {
            "anchors": torch.from_numpy(self._anchors.table),
            "features": self._features[: len(self._anchors)].clone(),
            "last_step": self._last_step,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        anchors = Entries(state["anchors"].cpu().numpy()) if state else self._anchors[:0]
        self._set_anchors(anchors, state.get("features", self._features))
        self._last_step = state.get("last_step")
