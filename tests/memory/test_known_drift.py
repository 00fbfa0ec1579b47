"""Every measure and policy on encoders whose drift is known by construction."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from moco import FeatureBucket, Full, Hardest, Oldest, Present, Transport, info_nce, keeping_buffers, measure_drift
from tests.helpers import assert_identical


@pytest.mark.parametrize("policy", [Oldest(16), Hardest(16), Full(), Transport(16)], ids=lambda p: type(p).__name__)
@pytest.mark.parametrize("options", [{"size": 64}, {"size": 50}, {"size": 90, "address": "id"}], ids=str)
def test_a_frozen_encoder_with_batchnorm_has_no_drift_and_keeps_its_statistics(options, policy):
    """Also where some of a group has left the bucket, and where a batch ends in a short group."""
    data, encoder = torch.randn(90, 12), nn.Sequential(nn.Linear(12, 6), nn.BatchNorm1d(6))
    bucket, policy = FeatureBucket(dim=6, group_size=8, **options), deepcopy(policy)

    def encode(entries):
        with keeping_buffers(encoder):
            return F.normalize(encoder(data[entries.ids]))

    for step in range(8):
        ids = torch.randperm(90)[:20]
        queries = F.normalize(torch.cat([encoder(group) for group in data[ids].split(8)]))
        present, before = Present(step, encode, queries, queries.detach(), 0.2), deepcopy(encoder.state_dict())
        policy.refresh(bucket, present)
        measures = measure_drift(bucket, present)
        assert_identical(before, encoder.state_dict())
        info_nce(queries, queries.detach(), bucket.negatives, 0.2).backward()
        bucket.add(queries, ids, step)
        bucket.load_state_dict(bucket.state_dict())
    assert measures["drift"] < 1e-9 and measures["gradient_cosine"] == pytest.approx(1)


def test_a_bucket_saved_without_its_groups_loads():
    saved, bucket = FeatureBucket(8, 2, group_size=4, regroups=True), FeatureBucket(8, 2, group_size=4)
    saved.add(torch.zeros(6, 2), np.arange(6), 0)
    bucket.load_state_dict(saved.state_dict())
    found = bucket.encode(bucket.entries[1:], lambda entries: entries.ids[:, None].expand(-1, 2))
    assert found[:, 0].tolist() == [1, 2, 3, 4, 5]
