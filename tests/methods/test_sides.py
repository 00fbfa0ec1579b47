"""Stores for `pairs` and `clip`, against plain cross-entropy."""

import pytest
import torch
import torch.nn.functional as F

from moco.errors import MocoError
from tests.fixtures import recipe_words
from tests.helpers import batch_at, config, take_steps, trainer
from tests.methods.cases import MINING
from tests.methods.test_methods import keys_of


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize(
    ("case", "stored", "weights"),
    [
        ("method.name=pairs queue.sides=second", [1], {1: 1}),
        ("method.name=pairs queue.sides=both method.symmetric=true", [0, 1], {0: 1, 1: 1}),
        ("method.name=pairs method.symmetric=true", [], {0: 1, 1: 1}),
        ("method.name=clip queue.sides=first", [0], {0: 0.5, 1: 0.5}),
    ],
)
def test_each_side_is_picked_from_the_batch_and_its_store(case, stored, weights, momentum):
    built = trainer(case, f"method.momentum={momentum} queue.size=200 train.steps=20")
    take_steps(built, 5)
    method, batch = built.learner.method, batch_at(built, 5)
    own, expected = [method.encode(batch, view) for view in (0, 1)], 0
    temperature = (-method.log_scale).exp() if "clip" in case else 0.2
    for side, weight in weights.items():
        keys = keys_of(method, batch, side) if momentum and side in stored else own[side]
        logits = own[1 - side] @ keys.T
        if side in stored:
            bucket = method.stores[str(side)].bucket
            assert len(bucket) == 160 and bucket.entries.views.unique().tolist() == [side]
            old = (own[1 - side] @ bucket.negatives.T).masked_fill(batch.ids[:, None] == bucket.ids, -1e9)
            logits = torch.cat([logits, old], 1)
        expected = expected + weight * F.cross_entropy(logits / temperature, torch.arange(32))
    loss, learnt = method(batch).loss, [p for p in method.parameters() if p.requires_grad]
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one, learnt) for one in (loss, expected)), atol=1e-4, rtol=1e-3)
    assert (method.key_encoder is not None) == bool(momentum and stored)


@pytest.mark.parametrize("name", ["clip", "movielens"])
@pytest.mark.parametrize("frozen", ["method.momentum=1", "method.momentum=0 train.lr=0"])
def test_each_tower_replays_its_own_store(name, frozen, data):
    both = "queue.sides=both negatives.strategy=all refresh.policy=oldest train.batch_size=16"
    built = trainer(recipe_words(name, data), both, f"method.symmetric={name != 'clip'}", frozen)
    row = take_steps(built, 3)[2]
    assert row["drift"] < 1e-6 < row["stored_spread"] and row["refresh_samples"] == 2 * 2 * 16


def test_mined_images_and_captions_go_through_their_own_towers(data):
    built = trainer(recipe_words("clip", data), MINING, "queue.sides=both method.momentum=0 train.batch_size=16")
    rows = take_steps(built, 3)
    assert rows[0]["negatives"] <= 15 < rows[2]["negatives"] and rows[2]["mined"] > 0


@pytest.mark.parametrize("name", ["pairs", "clip"])
def test_nothing_is_stored_unless_asked(name):
    for case in ("", "queue.sides=second negatives.strategy=batch"):
        state = trainer(f"method.name={name}", case).learner.method.state_dict()
        assert {key.partition(".")[0] for key in state} <= {"encoder", "log_scale"}


@pytest.mark.parametrize(
    ("case", "advice"),
    [
        ("queue.sides=both", "pairs or clip"),
        ("method.name=pairs queue.sides=first", "method.symmetric=true"),
        ("method.name=pairs queue.sides=second data.name=interactions data.root=x", "second tower"),
        ("method.name=pairs queue.sides=second negatives.strategy=given", "own negatives"),
        ("method.name=clip queue.sides=both method.age_decay=0.9", "age_decay"),
        ("method.name=clip method.symmetric=true", "method.symmetric"),
    ],
)
def test_a_store_that_would_be_idle_or_harmful_is_refused(case, advice):
    with pytest.raises(MocoError, match=advice):
        config(case)
