"""Every measure and policy on encoders whose drift is known by construction."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from moco import (
    FeatureBucket,
    Full,
    Hardest,
    Moments,
    Oldest,
    Present,
    Transport,
    info_nce,
    keeping_buffers,
    measure_age,
    measure_drift,
)
from tests.helpers import assert_identical
from tests.losses.test_infonce import textbook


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


class Turning:
    """An encoder that turns all features through the angle `angle(step)`, so that drift is 1 − cos of a difference."""

    BATCH, SAMPLES = 8, 512

    def __init__(self, angle, size=512):
        self.angle, self.bucket = angle, FeatureBucket(size, 4, group_size=self.BATCH)
        self.truth = F.normalize(torch.randn(self.SAMPLES, 4, generator=torch.Generator().manual_seed(1)))

    def features(self, ids, step):
        cos, sin = math.cos(self.angle(step)), math.sin(self.angle(step))
        return self.truth[ids] @ torch.block_diag(*[torch.tensor([[cos, sin], [-sin, cos]])] * 2)

    def ids(self, step):
        return (torch.arange(self.BATCH) + self.BATCH * step) % self.SAMPLES

    def present(self, step):
        keys = self.features(self.ids(step), step)
        return Present(step, lambda entries: self.features(entries.ids, step), keys, keys, 0.2)

    def run(self, steps, policy=None, every=1):
        """Each step's drift of every entry, as its loss would meet them."""
        drifts = []
        for step in range(steps):
            if policy and step % every == 0:
                policy.refresh(self.bucket, self.present(step))
                policy.load_state_dict(policy.state_dict())
            drifts.append(1 - (self.bucket.negatives * self.features(self.bucket.ids, step)).sum(1))
            self.bucket.add(self.features(self.ids(step), step), self.ids(step), step)
        return drifts

    def expected(self, step, since):
        return 1 - torch.tensor([math.cos(self.angle(step) - self.angle(int(made))) for made in since])


def slowing(step):
    """0.03 a step at first, and 0 at step 100."""
    return 0.03 * (step - step**2 / 200)


def mean_drift(policy=None, every=1):
    return float(torch.cat(Turning(slowing).run(100, policy, every)).mean())


def test_drift_by_age_and_age_are_those_of_the_angle():
    world = Turning(slowing)
    world.run(80)
    found = measure_drift(world.bucket, world.present(80), groups=64) | measure_age(world.bucket, 80)
    assert found["drift"] == pytest.approx(float(world.expected(80, range(16, 80)).mean()), rel=1e-4)
    for age in (1, 2, 4, 8, 16, 32, 64):
        made = range(80 - age, 80 - age // 2)
        assert found[f"drift_at_age/{age}"] == pytest.approx(float(world.expected(80, made).mean()), rel=5e-3)
        assert found[f"age_share/{age}"] == len(made) / 64
    assert found["stored_spread"] == pytest.approx(float(torch.pdist(world.truth).square().mean() / 2), rel=1e-4)
    assert (found["age"], found["age_max"]) == (32.5, 64)
    assert measure_drift(world.bucket, world.present(80))["drift"] == pytest.approx(found["drift"], rel=0.1)


def test_harm_is_that_of_the_textbook_loss_and_of_a_search_by_hand():
    world = Turning(slowing)
    world.run(64)
    present, gradients, hardest = world.present(64), [], []
    for negatives in (world.bucket.negatives, world.features(world.bucket.ids, 64)):
        queries = present.queries.clone().requires_grad_()
        gradients += torch.autograd.grad(textbook(queries, present.keys, negatives, 0.2), queries)
        hardest.append([{*row.argsort()[-10:].tolist()} for row in present.queries @ negatives.T])
    found = measure_drift(world.bucket, present, groups=64)
    assert found["gradient_cosine"] == pytest.approx(
        float(F.cosine_similarity(*map(torch.flatten, gradients), 0)), 1e-3
    )
    assert 1 > found["hard_negative_recall"] == pytest.approx(sum(len(a & b) for a, b in zip(*hardest)) / 80)


@pytest.mark.parametrize("every", [1, 7])
@pytest.mark.parametrize("policy", [Oldest(32), Hardest(32), Full()], ids=lambda policy: type(policy).__name__)
def test_after_encoding_again_an_entry_drifts_from_the_step_that_the_bucket_records(policy, every):
    world = Turning(slowing)
    world.run(30, policy, every)
    bucket = world.bucket
    drift = 1 - (bucket.negatives * world.features(bucket.ids, 30)).sum(1)
    torch.testing.assert_close(drift, world.expected(30, bucket.entries.encoded), atol=1e-5, rtol=0)
    assert (bucket.entries.encoded > bucket.entries.steps).sum() >= 32


def test_transport_at_every_step_leaves_no_drift_and_at_any_period_less_than_none():
    drifts = [mean_drift(Transport(32), every) for every in (1, 4, 32)]
    assert drifts[0] < 1e-5 < drifts[1] < drifts[2] < 0.7 * mean_drift()


@pytest.mark.parametrize("jump", [3, 14, 17, 30])
def test_transport_moves_no_key_by_what_happened_before_it_was_made(jump):
    world = Turning(lambda step: float(step >= jump))
    drift = world.run(49, Transport(32), every=16)[-1]
    made = world.bucket.entries.steps[: len(drift)]
    assert drift[made >= jump].max() < 1e-4
    if jump > 16:  # a whole period's map has reached the keys that were there before it
        assert drift[made <= 16].max() < 1e-4


def test_moments_undoes_a_drift_of_shift_and_scale():
    truth, bucket = torch.randn(64, 4), FeatureBucket(64, 4, normalised=False)
    bucket.add(truth, np.arange(64), 0)
    now = truth * torch.tensor([0.5, 1, 2, 3]) + 1
    present = Present(1, lambda entries: now[entries.ids], now, now, 0.2)
    assert measure_drift(bucket, present)["drift"] > 0.05
    Moments().refresh(bucket, present)
    assert measure_drift(bucket, present)["drift"] < 1e-9
