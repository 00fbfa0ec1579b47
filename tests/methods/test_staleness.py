from copy import deepcopy

import pytest
import torch

from moco.memory.staleness import Present
from tests.helpers import assert_identical, take_steps, trainer, untimed
from tests.methods.cases import POLICIES


@pytest.mark.parametrize("case", ["", "method.symmetric=true queue.delay=1", "queue.size=77 queue.init=random"])
def test_a_frozen_key_encoder_gives_zero_drift_with_batchnorm_and_augmentation(case):
    rows = take_steps(trainer("method.momentum=1 augment.blur=0.5", case), 6)
    assert rows[5]["drift"] < 1e-9 and rows[5]["stored_spread"] > 0.01


def test_a_frozen_bank_has_zero_drift_and_a_moving_one_does_not():
    assert take_steps(trainer("queue.kind=bank train.lr=0"), 3)[2]["drift"] < 1e-9
    assert take_steps(trainer("queue.kind=bank"), 3)[2]["drift"] > 1e-3


@pytest.mark.parametrize("case", ["method.momentum=0", "queue.kind=bank"])
def test_full_leaves_zero_drift(case):
    stale, fresh = (take_steps(trainer(case, f"refresh.policy={policy}"), 6)[5] for policy in ("none", "full"))
    assert stale["drift"] > 1e-3 and fresh["drift"] < 1e-9
    assert fresh["age"] == 0 and fresh["residence"] == stale["residence"]
    assert fresh["refresh_samples"] > stale["refresh_samples"] == 0 and fresh["refresh_seconds"] > 0


@pytest.mark.parametrize("case", ["", "method.momentum=0 refresh.policy=transport", "queue.kind=bank"])
def test_measuring_leaves_training_bit_for_bit_the_same(case):
    states = []
    for every in (0, 1):
        built = trainer(case, f"staleness.every={every}")
        assert ("drift" in take_steps(built, 5)[-1]) == bool(every)
        states.append(untimed(built.learner.state_dict()))
    assert_identical(*states)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("momentum", [0, 0.5])
def test_a_refresh_touches_no_statistic_random_stream_id_or_eviction_order(policy, momentum):
    built = trainer(f"refresh.policy={policy} method.momentum={momentum}")
    take_steps(built, 4)
    method = built.learner.method
    bucket, keys = method.store.bucket, torch.randn(32, 128)

    def untouchable():
        origins = bucket.entries.table[:, :-1].tolist()
        return deepcopy([dict(method.named_buffers()), torch.get_rng_state(), bucket.ids, origins, bucket.added])

    before, features = untouchable(), bucket.features.clone()
    encoded = method.store.refresher.policy.refresh(
        bucket, Present(4, method.store.refresher.reencoder, keys, keys, 0.2)
    )
    assert_identical(before, untouchable())
    changed = (bucket.features != features).any(1)
    assert changed.any() and encoded == {"full": 80, "moments": 0}.get(policy, 16)
    if policy in ("oldest", "hardest"):
        assert torch.equal(changed, bucket.ages(4) == 0)


def test_the_period_of_a_refresh():
    rows = take_steps(trainer("refresh.policy=oldest refresh.every=3"), 7)
    assert [row["refresh_samples"] for row in rows] == [0, 0, 0, 16, 16, 16, 32]


def test_delay_moves_age_alone_and_sample_moves_count_alone():
    base, delayed, sampled = (
        take_steps(trainer("queue.size=64 queue.mask_same_id=false", case), 6)[5]
        for case in ("", "queue.delay=3", "queue.sample=10")
    )
    assert [(row["negatives"], row["age"]) for row in (base, delayed, sampled)] == [(64, 1.5), (64, 4.5), (10, 1.5)]


def test_momentum_zero_keeps_no_second_encoder_and_trains_as_if_it_did():
    shared, copied = trainer("method.momentum=0"), trainer("method.momentum=1e-12")
    assert not list(shared.learner.method.key_encoder.parameters())
    for a, b in zip(take_steps(shared, 4), take_steps(copied, 4)):
        assert a["loss"] == pytest.approx(b["loss"], rel=1e-4)


@pytest.mark.parametrize("policy", POLICIES)
def test_cpls_bank_takes_every_measure_and_policy(policy):
    stale, row = (
        take_steps(trainer(f"method.name=cpl queue.kind=bank refresh.policy={p}"), 3)[2] for p in ("none", policy)
    )
    assert {"age_max", "gradient_cosine", "hard_negative_recall", "own_sample_share", "same_class_share"} <= row.keys()
    assert row["drift"] < stale["drift"]


def test_drift_is_measured_densely_until_the_first_period_ends_and_at_the_last_step():
    method, early = trainer("staleness.every=50 train.steps=160").learner.method, [2, 3, 4, 6, 8, 12, 16, 24, 32, 48]
    assert [step + 1 for step in range(160) if method.measures(step)] == [*early, 50, 100, 150, 160]


@pytest.mark.parametrize(("every", "period"), [(50, 5), (32, 32), (10, 40)])
def test_measurements_meet_every_phase_of_a_periodic_refresh(every, period):
    case = f"staleness.every={every} refresh.policy=full refresh.every={period} train.steps=99999"
    method = trainer(case).learner.method
    phases = [step % period for step in range(every, 81 * every) if method.measures(step)]
    assert len(phases) == 80 and sum(phases) / 80 == pytest.approx((period - 1) / 2, rel=0.05)
