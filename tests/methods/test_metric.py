"""Metric learning: its losses against pytorch-metric-learning, its batches by counting, and its stores by hand."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_metric_learning import distances, losses, reducers

import moco
from moco.data.order import Order
from moco.errors import MocoError
from tests.helpers import config, run, take_steps, trainer, untimed
from tests.methods.cases import MINING
from tests.methods.test_methods import after_warm_up, keys_of

XBM = "method.name=xbm method.momentum=0"


def points(count, seed):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(count, 3, generator=generator, dtype=torch.float64, requires_grad=True)
    return features, torch.randint(5, (count,), generator=generator)


@pytest.mark.parametrize("stored", [(), points(40, 1)], ids=["batch", "store"])
def test_the_contrastive_loss_has_the_gradient_of_the_hinge_and_xbms_value(stored):
    anchors, labels = points(12, 0)
    hinge = losses.ContrastiveLoss(1, 0.5, distance=distances.CosineSimilarity(), reducer=reducers.SumReducer())
    ours, theirs = moco.contrastive(anchors, labels, *stored), hinge(anchors, labels, None, *stored) / 12
    torch.testing.assert_close(*(torch.autograd.grad(loss, anchors)[0] for loss in (ours, theirs)))
    others, their_labels = stored or (anchors, labels)
    hard = (F.cosine_similarity(anchors[:, None], others, 2) > 0.5) & (labels[:, None] != their_labels)
    assert ours.item() == pytest.approx(theirs.item() + 0.5 * hard.sum().item() / 12) and hard.any()


def test_a_queue_that_is_never_read_and_steps_that_train_nothing_are_named(caplog):
    run("method.name=xbm model.head=none queue.from_step=2 train.head_steps=1 train.steps=2")
    assert "never read the queue" in caplog.text and "Nothing learns in the first 1 steps" in caplog.text
    caplog.clear()
    run("method.name=proxy model.head=none train.head_steps=1 train.steps=2")
    assert "Nothing learns" not in caplog.text


def test_cosface_is_the_librarys_and_leaves_out_unknown_labels():
    (anchors, labels), vectors = points(12, 0), points(5, 1)[0]
    reference = losses.CosFaceLoss(5, 3, margin=0.2, scale=10)
    reference.weight.data = vectors.detach().clone()
    ours, theirs = moco.cosface(anchors, labels, vectors, 0.1, 0.2), reference(anchors, labels)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, vectors)[0], torch.autograd.grad(theirs, reference.weight)[0])
    padded = torch.cat([anchors, anchors[:3]]), F.pad(labels, (0, 3), value=-1)
    torch.testing.assert_close(moco.cosface(*padded, vectors, 0.1, 0.2), ours)
    with pytest.raises(ValueError, match="Label 4 has no row"):
        moco.cosface(anchors, labels, vectors[:4], 0.1)


@pytest.mark.parametrize("seed", range(20))
def test_a_balanced_batch_has_equal_shares_of_distinct_classes_and_repeats_only_where_it_must(seed):
    random = np.random.default_rng(seed)
    per_class, classes_each = random.integers(1, 6), random.integers(2, 7)
    counts = random.integers(1, 12, classes_each + random.integers(0, 9))
    labels = random.permutation(np.repeat(3 * np.arange(len(counts)), counts))
    first, again = (
        Order([np.arange(len(labels))], per_class * classes_each, seed, 3, None, labels, per_class) for _ in "12"
    )
    batches = [first.ids(step) for step in range(first.steps)]
    for step, ids in reversed(list(enumerate(batches))):
        present, shares = np.unique(labels[ids], return_counts=True)
        assert shares.tolist() == [per_class] * classes_each and np.array_equal(ids, again.ids(step))
        assert len(set(ids)) == np.minimum(counts[present // 3], per_class).sum()


def test_equal_classes_are_covered_once_an_epoch_and_spread_over_batchnorm_groups():
    labels = np.arange(320) // 8
    order = Order([np.arange(320)], 16, 0, 2, None, labels, 4)
    first, second = (np.stack([order.ids(20 * epoch + step) for step in range(20)]) for epoch in (0, 1))
    assert sorted(first.ravel()) == sorted(second.ravel()) == list(range(320)) and (first != second).any()
    assert (np.diff(labels[first]) == 0).mean() == pytest.approx(3 / 15, abs=0.07)


def test_a_bank_is_filled_with_every_sample_and_takes_a_batch_with_repeats():
    built = trainer("method.name=supcon queue.kind=bank train.per_class=16")
    take_steps(built, 3)
    assert len(set(built.learner.planner.order.ids(0))) < 32
    assert sorted(built.learner.method.store.bucket.ids.tolist()) == list(range(128))


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_xbm_adds_the_loss_against_the_store_and_stores_its_own_view(momentum):
    method, batch, (queries, _) = after_warm_up(XBM, f"method.momentum={momentum}")
    labels, bucket, outcome = batch.tags.labels, method.store.bucket, method(batch)
    keys = keys_of(method, batch, 0) if momentum else queries
    features, classes, ids = (
        torch.cat(both) for both in ((keys, bucket.negatives), (labels, bucket.labels), (batch.ids, bucket.ids))
    )
    against_store = [
        moco.contrastive(query[None], label[None], features[ids != own], classes[ids != own], 0.3)
        for query, label, own in zip(queries, labels, batch.ids)
    ]
    expected = moco.contrastive(queries, labels, margin=0.3) + torch.stack(against_store).mean()
    torch.testing.assert_close((outcome.loss, outcome.stored), (expected, keys))


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_xbms_entries_can_be_encoded_again(momentum):
    assert take_steps(trainer(XBM, f"method.momentum={momentum} train.lr=0"), 6)[-1]["drift"] < 1e-9


@pytest.mark.parametrize("offers", ["positives", "negatives"])
@pytest.mark.parametrize("name", ["xbm", "supcon"])
def test_a_store_in_one_role_leaves_the_other_to_the_batch(name, offers):
    method, batch, (queries, _) = after_warm_up(
        f"method.name={name} method.loss=supcon queue.offers={offers} queue.size=200"
    )
    labels, bucket, keys, terms = batch.tags.labels, method.store.bucket, keys_of(method, batch, int(name != "xbm")), []
    for query, sample, label in zip(queries, batch.ids, labels):
        from_store = ((bucket.labels == label) == (offers == "positives")) & (bucket.ids != sample)
        from_batch = batch.ids != sample
        if name == "supcon":  # which has its own key, and otherwise nothing of the batch
            from_batch = ~from_batch | ((labels == label) != (offers == "positives"))
        features = torch.cat([bucket.negatives[from_store], keys[from_batch]])
        classes = torch.cat([bucket.labels[from_store], labels[from_batch]])
        if label in classes:
            terms.append(moco.supcon(query[None], label[None], 0.2, features, classes))
    in_batch = moco.supcon(queries, labels, 0.2) if name == "xbm" else 0
    torch.testing.assert_close(method(batch).loss, in_batch + torch.stack(terms).mean())


def test_xbm_draws_its_negatives_from_the_batch_and_the_store_together():
    assert take_steps(trainer(XBM, "negatives.strategy=random negatives.count=20"), 4)[-1]["negatives"] == 20


@pytest.mark.parametrize(
    "case",
    [
        "",
        XBM,
        "method.name=pairs method.momentum=0 queue.sides=second",
        f"method.name=pairs method.momentum=0 {MINING}",
    ],
)
def test_until_a_store_starts_the_run_is_one_without_a_store(case):
    late = untimed(take_steps(trainer(case, "queue.from_step=3"), 4))
    none = take_steps(trainer(case, "negatives.strategy=batch negatives.fresh=false negatives.count=null"), 4)
    assert [row["loss"] for row in late[:3]] == pytest.approx([row["loss"] for row in none[:3]], rel=1e-5)
    assert late[3]["negatives"] > none[3]["negatives"] and late[3]["queue_fill"] == 1


def test_class_vectors_are_learnt_from_a_loss_near_its_chance_level():
    built = trainer("method.name=proxy method.temperature=1 train.steps=30")
    before, rows = built.learner.method.vectors.clone(), take_steps(built, 30)
    assert rows[0]["loss"] == pytest.approx(rows[0]["chance"], abs=0.1) and built.learner.passes == 1
    assert rows[-1]["pair_accuracy"] > 40 and not torch.equal(before, built.learner.method.vectors)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("train.per_class=5", "must divide train.batch_size=32"),
        ("train.per_class=2", "takes 16 classes, and training has 10. Set train.per_class=4"),
        ("train.per_class=4 data.name=sentences data.root=.", "train.per_class needs labels"),
        ("method.name=xbm method.loss=info_nce", "finds its positives by label"),
        (f"method.name=xbm {MINING}", "reads its store as it is"),
        ("queue.offers=positives", "take positives from the store"),
        ("queue.from_step=3 negatives.strategy=batch", "queue.from_step acts on stored features"),
        ("queue.from_step=3 queue.kind=bank", "are for queue.kind=fifo"),
        ("method.name=xbm method.temperature=0.1", "method.temperature would be ignored"),
    ],
)
def test_what_cannot_work_is_refused(case, message):
    with pytest.raises(MocoError, match=message):
        trainer(case)


def test_balanced_batches_count_as_using_labels():
    assert config("train.per_class=4").uses_labels
