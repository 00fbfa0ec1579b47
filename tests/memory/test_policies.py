import pytest
import torch

from moco import FeatureBucket, Full, Hardest, Moments, Oldest, Present, Transport, measure_drift
from moco.losses.logits import unit


class World:
    """160 samples in groups of 8, under an encoder that can be rotated."""

    def __init__(self, **options):
        self.truth, self.rotation = unit(torch.randn(160, 8)), torch.eye(8)
        self.bucket = FeatureBucket(120, 8, group_size=8, **options)
        for step, ids in enumerate(torch.arange(160).chunk(10)):
            self.bucket.add(self.truth[ids], ids, step)

    def rotate(self):
        self.rotation = self.rotation @ torch.linalg.qr(torch.randn(8, 8)).Q

    def present(self, queries=None):
        queries = self.truth[:32] @ self.rotation if queries is None else queries
        return Present(10, lambda entries: self.truth[entries.ids] @ self.rotation, queries, unit(queries + 0.1), 0.05)

    def refreshed(self):
        return sorted(self.bucket.ids[self.bucket.ages(10) == 0].tolist())


def test_transport_undoes_planted_rotations_and_leaves_ages():
    world, policy = World(), Transport(budget=64)
    ages = world.bucket.ages(10)
    for _ in range(3):
        world.rotate()
        assert measure_drift(world.bucket, world.present())["drift"] > 0.3
        assert policy.refresh(world.bucket, world.present()) == 64
        assert measure_drift(world.bucket, world.present())["drift"] < 1e-5
    assert torch.equal(world.bucket.ages(10), ages)


def test_transport_also_moves_keys_that_are_waiting():
    world = World(waiting=16)
    world.rotate()
    Transport(64).refresh(world.bucket, world.present())
    torch.testing.assert_close(
        world.bucket.features, world.truth[world.bucket.entries.ids] @ world.rotation, atol=5e-3, rtol=0
    )


def test_harm_is_seen_and_full_removes_it():
    world = World()
    world.rotate()
    stale = measure_drift(world.bucket, world.present())
    assert stale["gradient_cosine"] < 0.9 and stale["hard_negative_recall"] < 0.6
    assert Full().refresh(world.bucket, world.present()) == 120
    fresh = measure_drift(world.bucket, world.present())
    assert (
        fresh["drift"] < 1e-10 and fresh["gradient_cosine"] == pytest.approx(1) and fresh["hard_negative_recall"] == 1
    )


def test_oldest_takes_the_stalest_groups_within_its_budget():
    world = World()
    assert Oldest(budget=30).refresh(world.bucket, world.present()) == 24
    assert world.refreshed() == list(range(40, 64))


def test_hardest_takes_the_group_with_most_softmax_weight():
    world = World()
    assert Hardest(budget=8).refresh(world.bucket, world.present(world.truth[98:101])) == 8
    assert world.refreshed() == list(range(96, 104))


def test_moments_matches_the_keys_mean_and_deviation():
    world = World(normalised=False)
    present = world.present(torch.randn(32, 8) * torch.arange(1, 9) + 3)
    assert Moments().refresh(world.bucket, present) == 0
    torch.testing.assert_close(*(torch.std_mean(x, 0, correction=0) for x in (world.bucket.negatives, present.keys)))


@pytest.mark.parametrize("policy", [Full(), Oldest(), Hardest(), Moments(), Transport()])
def test_an_empty_bucket_needs_no_refresh(policy):
    assert policy.refresh(FeatureBucket(4, 8), World().present()) == 0


def test_measuring_encodes_a_fixed_number_of_groups_of_all_ages():
    world, asked = World(), []
    present = world.present()
    counting = Present(
        10, lambda entries: present.encode(asked.append(entries) or entries), present.queries, present.keys, 1
    )
    measure_drift(world.bucket, counting, groups=3)
    assert [entries.steps.tolist() for entries in asked] == [[3] * 8, [6] * 8, [8] * 8]
