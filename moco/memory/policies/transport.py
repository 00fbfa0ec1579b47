from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moco.memory.bucket import Entries, FeatureBucket
from moco.memory.policies.policy import Choice, PlannedPolicy, real_rows, while_filling
from moco.system.device import upload


def fit_map(before: Tensor, after: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The matrix and offset that take rows `before` to `after`, shrunk towards the identity."""
    inputs = F.pad(before.double(), (0, 1), value=1.0)  # (N, D + 1)
    identity = torch.eye(inputs.shape[1], dtype=inputs.dtype, device=inputs.device)
    # The other solvers ask the device whether they succeeded, or which rows they exchanged.
    factor = torch.linalg.cholesky_ex(inputs.T @ inputs + ridge * identity).L
    halfway = torch.linalg.solve_triangular(factor, inputs.T @ (after - before).double(), upper=False)
    residual = torch.linalg.solve_triangular(factor.T, halfway, upper=True)
    return (identity[:-1, :-1] + residual[:-1]).to(before), residual[-1].to(before)


class Transport(PlannedPolicy):
    """Follow a fixed set of anchor views, and move the whole store by the affine map that moved them."""

    def __init__(self, budget: int = 256, ridge: float = 0.01) -> None:
        self.budget, self.ridge = budget, ridge
        self._anchors = Entries(np.empty((0, 7), dtype=np.int64))
        self._features = torch.empty(0, 0)  # the anchors' last encodings come first; a graph holds on to its address

    def _hold(self, anchors: Entries, features: Tensor) -> None:
        self._anchors = anchors
        if not len(anchors):
            return
        if len(self._features) < len(anchors) or self._features.shape[1] != features.shape[1]:
            self._features = features.new_zeros(max(self.budget, len(anchors)), features.shape[1])
        self._features[: len(anchors)] = features

    def choose(self, bucket: FeatureBucket, step: int) -> Choice | None:
        if not bucket.written or self.budget < bucket.group_size:
            return None
        held = bucket.cost(self._anchors)
        # The freshest stored groups become the anchors, until the bucket has had enough to fill the budget.
        if held + bucket.group_size <= self.budget and held < bucket.cost(bucket.entries):
            freshest = np.argsort(-bucket.entries.columns.encoded, kind="stable")
            slots = bucket.first_groups(freshest, self.budget // bucket.group_size)
            self._hold(bucket.entries[slots], bucket.features[upload(slots, bucket.device)])
        self._features = self._features.to(bucket.features)
        return Choice(self._anchors, while_filling(bucket))

    def update(self, bucket: FeatureBucket, chosen: dict[str, Tensor], fresh: Tensor, keys: Tensor) -> None:
        previous = self._features[: len(fresh)]
        bucket.transform(*fit_map(previous, fresh, self.ridge), real_rows(bucket, chosen))
        previous.copy_(fresh)

    def state_dict(self) -> dict[str, Any]:
        return {
            "anchors": torch.from_numpy(self._anchors.table),
            "features": self._features[: len(self._anchors)].clone(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        anchors = Entries(state["anchors"].cpu().numpy()) if state else self._anchors[:0]
        self._hold(anchors, state.get("features", self._features))
