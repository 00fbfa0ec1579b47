from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moco.device import upload
from moco.memory.bucket import Entries, FeatureBucket
from moco.memory.policies.policy import Policy
from moco.memory.staleness import Present


def fit_map(before: Tensor, after: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The matrix and offset that take rows `before` to `after`, shrunk towards the identity."""
    inputs = F.pad(before.double(), (0, 1), value=1.0)  # (N, D + 1)
    identity = torch.eye(inputs.shape[1], dtype=inputs.dtype, device=inputs.device)
    residual = torch.linalg.solve_ex(inputs.T @ inputs + ridge * identity, inputs.T @ (after - before).double()).result
    return (identity[:-1, :-1] + residual[:-1]).to(before), residual[-1].to(before)


class Transport(Policy):
    """Follow a fixed set of anchor views, and move the whole store by the affine map that moved them."""

    def __init__(self, budget: int = 256, ridge: float = 0.01) -> None:
        self.budget, self.ridge = budget, ridge
        self.load_state_dict({})

    def _adopt_anchors(self, bucket: FeatureBucket) -> None:
        """Take the freshest stored groups as anchors, until the bucket has had enough to fill the budget."""
        groups = self.budget // bucket.group_size
        slots = bucket.first_groups(np.argsort(-bucket.entries.encoded.numpy(), kind="stable"), groups)
        self._anchors, self._features = bucket.entries[slots].table, bucket.features[upload(slots, bucket.device)]

    def refresh(self, bucket: FeatureBucket, present: Present) -> int:
        if not bucket.written or self.budget < bucket.group_size:
            return 0
        held = bucket.cost(Entries(self._anchors))
        if held + bucket.group_size <= self.budget and held < bucket.cost(bucket.entries):
            self._adopt_anchors(bucket)
        anchors = Entries(self._anchors)
        previous, self._features = self._features.to(bucket.device), bucket.encode(anchors, present.encode)
        bucket.transform(*fit_map(previous, self._features, self.ridge))
        return bucket.cost(anchors)

    def state_dict(self) -> dict[str, Any]:
        return {"anchors": self._anchors, "features": self._features}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._anchors = state.get("anchors", torch.empty(0, 7, dtype=torch.int64)).cpu()
        self._features = state.get("features", torch.empty(0))
