import torch

from moco.losses.logits import precise
from moco.memory.bucket import FeatureBucket
from moco.memory.policies.policy import Policy
from moco.memory.staleness import Present


class Moments(Policy):
    """Give each dimension of the store the mean and standard deviation of this step's keys."""

    def refresh(self, bucket: FeatureBucket, present: Present) -> int:
        if min(bucket.written, len(present.keys)) >= 2:
            stored, keys = bucket.features[: bucket.written], precise(present.keys.detach())
            mean = stored.mean(0)
            deviation = (stored - mean).square_().mean(0).sqrt()
            scale = keys.std(0, correction=0) / deviation.clamp_min(1e-6)
            bucket.transform(torch.diag(scale), keys.mean(0) - mean * scale)
        return 0
