import torch
from torch import Tensor

from moco.losses.logits import precise
from moco.memory.bucket import FeatureBucket
from moco.memory.policies.policy import Choice, PlannedPolicy, real_rows, while_filling


class Moments(PlannedPolicy):
    """Give each dimension of the store the mean and standard deviation of this step's keys."""

    def choose(self, bucket: FeatureBucket, step: int) -> Choice | None:
        return Choice(None, while_filling(bucket)) if bucket.written >= 2 else None

    def update(self, bucket: FeatureBucket, chosen: dict[str, Tensor], fresh: None, keys: Tensor) -> None:
        if len(keys) < 2:
            return
        real, keys = real_rows(bucket, chosen), precise(keys)

        def average(values: Tensor) -> Tensor:
            return values.mean(0) if real is None else (values * real).sum(0) / chosen["written"]

        mean = average(bucket.features)
        deviation = average((bucket.features - mean).square_()).sqrt()
        scale = keys.std(0, correction=0) / deviation.clamp_min(1e-6)
        bucket.transform(torch.diag(scale), keys.mean(0) - mean * scale, real)
