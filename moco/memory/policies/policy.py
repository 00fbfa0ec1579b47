from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moco.memory.bucket import Entries, FeatureBucket
from moco.memory.staleness import Present
from moco.system.device import upload


class Policy(ABC):
    @abstractmethod
    def refresh(self, bucket: FeatureBucket, present: Present) -> int:
        """Update stored features in place. Returns how many samples were encoded for it."""

    def state_dict(self) -> dict[str, Any]:
        """Its attributes that are numbers or tensors, unless a subclass says otherwise."""
        return {name: value for name, value in vars(self).items() if type(value) in (bool, int, float, Tensor)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """An empty state starts the policy afresh, where it can."""
        for name, value in state.items():
            now = getattr(self, name, None)
            setattr(
                self,
                name,
                value.to(now.device if isinstance(now, Tensor) else "cpu", copy=True)
                if isinstance(value, Tensor)
                else value,
            )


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
        if (choice := self.choose(bucket, present.step)) is None:
            return 0
        fresh = None if choice.entries is None else bucket.encode(choice.entries, present.encode)
        chosen = {name: upload(array, bucket.device) for name, array in choice.arrays.items()}
        self.update(bucket, chosen, fresh, present.keys.detach())
        return 0 if choice.entries is None else bucket.cost(choice.entries)


def while_filling(bucket: FeatureBucket) -> dict[str, np.ndarray]:
    """For a `Choice`: how many rows are real, until all are."""
    return {"written": np.array(bucket.written)} if bucket.written < len(bucket.features) else {}


def real_rows(bucket: FeatureBucket, chosen: dict[str, Tensor]) -> Tensor | None:
    """(rows, 1), from `while_filling`. None: all."""
    if "written" not in chosen:
        return None
    return torch.arange(len(bucket.features), device=bucket.device)[:, None] < chosen["written"]
