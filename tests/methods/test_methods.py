"""Each method's loss against the plain function on the same features."""

import math

import pytest
import torch
import torch.nn.functional as F

import moco
from moco.errors import MocoError
from moco.losses.logits import unit
from tests.helpers import ROOT, batch_at, take_steps, trainer
from tests.losses.test_infonce import textbook


def after_warm_up(*layers, steps=5):
    built = trainer("train.steps=20", *layers)
    take_steps(built, steps)
    method, batch = built.learner.method, batch_at(built, steps)
    return method, batch, [method.encode(batch, view) for view in (0, 1)]


def keys_of(method, batch, view):
    order, keys = batch.plan.shuffles[view], torch.empty(32, 128)
    for group in order.reshape(4, 8):
        keys[group] = method.key_encoder.encoder(batch.views[view][group], batch.seeds(view)[group], track=False)
    return keys


@pytest.mark.parametrize("symmetric", [False, True])
def test_moco_is_infonce_on_shuffled_keys_against_the_old_queue(symmetric):
    method, batch, queries = after_warm_up(f"method.symmetric={symmetric} method.age_decay=0.9")
    bucket = method.store.bucket
    options = {"ids": batch.tags.ids, "negative_ids": bucket.ids, "weights": 0.9 ** bucket.ages(5)}
    terms = [
        textbook(queries[v], keys_of(method, batch, 1 - v), bucket.negatives, 0.2, **options)
        for v in range(1 + symmetric)
    ]
    outcome = method(batch)
    torch.testing.assert_close(outcome.loss, sum(terms))
    added = bucket.added
    method.after_step(batch, outcome)
    method.note(batch.plan)
    assert any(torch.allclose(row, keys_of(method, batch, 1)[0], atol=0.05) for row in bucket.features)
    assert bucket.added - added == 32 * (1 + symmetric)


def test_shuffling_changes_the_statistics_behind_a_key():
    method, batch, _ = after_warm_up()
    unshuffled = method.key_encoder.encoder(batch.views[1], batch.seeds(1), track=False)
    assert not torch.allclose(keys_of(method, batch, 1), unshuffled, atol=1e-3)


@pytest.mark.parametrize("size", [80, 300])
def test_own_keys_appear_after_a_reshuffle_and_are_masked(size, caplog):
    masked, unmasked = (take_steps(trainer(f"queue.size={size} queue.mask_same_id={m}"), 5) for m in (True, False))
    assert [row["queue_fill"] for row in masked[:2]] == [0, 32 / size] and masked[0]["loss"] == 0
    assert (
        masked[3]["own_sample_share"] == 0 < masked[4]["own_sample_share"] == pytest.approx(masked[4]["removed_by_id"])
    )
    assert masked[4]["negatives"] < unmasked[4]["negatives"] and masked[4]["loss"] < unmasked[4]["loss"]
    assert unmasked[4]["chance"] == pytest.approx(math.log(1 + min(size, 128)))
    assert ("exceeds the 128 training samples" in caplog.text) == (size > 128)


def test_in_batch_methods_are_their_plain_functions():
    expected = {
        "simclr": lambda m, b, z: moco.nt_xent(*z, 0.2),
        "pairs": lambda m, b, z: moco.in_batch(*z, 0.2),
        "clip": lambda m, b, z: moco.clip_loss(*z, m.log_scale),
        "supcon method.momentum=0": lambda m, b, z: moco.supcon(torch.cat(z), b.tags.labels.repeat(2), 0.2),
        "supcon": lambda m, b, z: moco.supcon(z[0], b.tags.labels, 0.2, keys_of(m, b, 1), b.tags.labels),
        "moco": lambda m, b, z: moco.in_batch(z[0], keys_of(m, b, 1), 0.2),
        "moco_v3": lambda m, b, z: moco.moco_v3_loss(z, [m.key_encoder(b.views[v], b.seeds(v)) for v in (0, 1)], 0.2),
    }
    for name, plain in expected.items():
        method, batch, views = after_warm_up(f"method.name={name} negatives.strategy=batch", steps=2)
        torch.testing.assert_close(method(batch).loss, plain(method, batch, views), msg=name)


def test_the_loss_scale_multiplies_the_loss_and_its_chance_level():
    plain, scaled = (take_steps(trainer(f"train.lr=0 method.loss_scale={scale}"), 2)[1] for scale in (1, 2))
    assert [scaled["loss"], scaled["chance"]] == pytest.approx([2 * plain["loss"], 2 * plain["chance"]])


def test_bank_methods_are_their_plain_functions():
    def with_prototypes(queries, labels, bucket):
        prototypes = unit(torch.stack([bucket.negatives[bucket.labels == c].mean(0) for c in range(10)]))
        return moco.conpl(queries, labels, prototypes) + F.cross_entropy(queries @ prototypes.T, labels)

    expected = {
        "supcon": lambda q, labels, bucket: moco.supcon(q, labels, 0.2, bucket.negatives, bucket.labels),
        "cpl": lambda q, labels, bucket: moco.cpl(q, labels, bucket.negatives, bucket.labels, 0.2),
        "conpl": with_prototypes,
    }
    for name, plain in expected.items():
        method, batch, views = after_warm_up(f"method.name={name} queue.kind=bank queue.mask_same_id=false", steps=2)
        torch.testing.assert_close(
            method(batch).loss, plain(views[0], batch.tags.labels, method.store.bucket), msg=name
        )


def test_the_memory_bank_takes_its_own_row_as_the_positive():
    method, batch, views = after_warm_up("queue.kind=bank")
    bucket = method.store.bucket
    own = (batch.tags.ids[:, None] == bucket.ids).int().argmax(1)
    torch.testing.assert_close(method(batch).loss, F.cross_entropy(views[0] @ bucket.negatives.T / 0.2, own))


def test_supcon_against_a_queue_adds_the_own_key_and_masks_older_own_entries():
    method, batch, views = after_warm_up("method.name=supcon")
    bucket, keys, losses = method.store.bucket, keys_of(method, batch, 1), []
    for query, key, sample, label in zip(views[0], keys, batch.tags.ids, batch.tags.labels):
        other = bucket.ids != sample
        stored = torch.cat([bucket.negatives[other], key[None]]), torch.cat([bucket.labels[other], label[None]])
        losses.append(moco.supcon(query[None], label[None], 0.2, *stored))
    torch.testing.assert_close(method(batch).loss, torch.stack(losses).mean())


@pytest.mark.parametrize("name", ["moco", "simclr"])
def test_strategies_use_an_equal_count_after_filtering(name):
    rows = {}
    for strategy in ("random", "batch", "mined"):
        case = f"method.name={name} negatives.strategy={strategy} negatives.count=12 negatives.mask_same_label=true"
        rows[strategy] = row = take_steps(trainer(case, "train.lr=0"), 4)[3]
        assert row["negatives"] == 12 and row["same_class_share"] == 0 and 0.03 < row["removed_by_label"] < 0.2
    assert rows["mined"]["loss"] > rows["random"]["loss"]


def test_similarity_filters_remove_what_they_log():
    method, batch, views = after_warm_up("negatives.max_similarity=0.5 negatives.positive_margin=0.1")
    similarity, positive = views[0] @ method.store.bucket.negatives.T, (views[0] * keys_of(method, batch, 1)).sum(1)
    method(batch)
    metrics = batch.stats.metrics(1)
    assert 0 < metrics["removed_by_similarity"] == pytest.approx((similarity > 0.5).float().mean())
    assert 0 < metrics["removed_by_margin"] == pytest.approx((similarity > positive[:, None] - 0.1).float().mean())


def test_the_fast_and_the_general_path_count_alike():
    fast, general = (take_steps(trainer(case, "train.lr=0"), 6)[5] for case in ("", "negatives.max_similarity=2"))
    for name in ("loss", "chance", "negatives", "pair_accuracy", "same_class_share", "removed_by_id"):
        assert fast[name] == pytest.approx(general[name], rel=1e-4)


def test_dot_similarity_leaves_features_unnormalised():
    method, _, views = after_warm_up("method.similarity=dot refresh.policy=transport", steps=2)
    assert all((features.norm(dim=1) - 1).abs().mean() > 0.05 for features in (views[0], method.store.bucket.negatives))


def test_clips_temperature_is_clamped_and_not_decayed():
    built = trainer("method.name=clip method.temperature=0.001 train.lr=1e-6")
    take_steps(built, 1)
    assert built.learner.method.log_scale.item() == pytest.approx(math.log(100))
    assert [(g["weight_decay"], len(g["params"])) for g in built.learner.optimizer.inner.param_groups][1] == (0, 1)


def test_moco_v3s_momentum_rises_to_one():
    method = trainer("method.name=moco_v3").learner.method
    assert [method.momentum(step) for step in (0, 3, 6)] == pytest.approx([0.99, 0.995, 1])


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_mixed_precision_stays_finite_at_a_low_temperature(precision):
    built = trainer(f"train.precision={precision} method.temperature=0.01")
    assert all(math.isfinite(row["loss"]) for row in take_steps(built, 4))
    assert all(p.dtype == torch.float32 and p.isfinite().all() for p in built.learner.method.parameters())


@pytest.mark.parametrize(
    ("case", "passes"),
    [
        ("", 2),
        ("method.symmetric=true refresh.policy=oldest", 4),
        ("queue.kind=bank", 1),
        ("method.name=moco_v3", 4),
        ("method.name=supcon negatives.strategy=batch method.momentum=0", 2),
        ("method.name=supcon negatives.strategy=batch method.symmetric=true", 4),
    ],
)
def test_passes_are_counted(case, passes):
    take_steps(built := trainer(case), 3)
    assert built.learner.passes == passes


@pytest.mark.parametrize("name", ["moco", "supcon", "cpl"])
def test_the_source_of_negatives_leaves_the_key_encoder_alone(name):
    method = trainer(f"method.name={name} negatives.strategy=batch").learner.method
    assert list(method.key_encoder.parameters())


@pytest.mark.parametrize(
    ("case", "named"),
    [
        ("method.name=simclr queue.kind=bank", "queue.kind"),
        ("negatives.strategy=batch queue.kind=bank", "queue.kind"),
        ("method.name=supcon negatives.strategy=batch method.momentum=0 method.symmetric=true", "method.symmetric"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(case, named):
    with pytest.raises(MocoError, match=named):
        trainer(case)


def test_candidates_say_what_a_query_may_be_contrasted_with():
    method, batch, _ = after_warm_up("queue.size=200 negatives.mask_same_label=true")
    candidates, bucket = method.store.candidates(batch, None), method.store.bucket
    assert candidates.features.shape == (200, 128) and torch.equal(candidates.ages[:160], bucket.ages(5))
    assert torch.equal(candidates.allowed[:, :160], batch.tags.labels[:, None] != bucket.labels)
    assert not candidates.allowed[:, 160:].any()


def test_the_trainer_names_no_method():
    source = "".join(path.read_text() for path in (ROOT / "moco/training").glob("*.py")).lower()
    assert not [name for name in ("simclr", "supcon", "cpl", "clip_loss", "bank", "queue", "image") if name in source]
