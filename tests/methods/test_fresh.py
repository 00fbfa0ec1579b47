"""Fresh mining against a search by hand and plain cross-entropy."""

import itertools
import logging

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from moco.errors import MocoError
from moco.losses.candidates import Selection, Tags
from moco.runs.folder import RunFolder
from tests.fixtures import SPARING_MINER, WORDS, text_model, write_csv
from tests.helpers import batch_at, config, refused, take_steps, trainer, words
from tests.methods.cases import FRESH, MINING
from tests.methods.test_resume import assert_resumes_exactly
from tests.recording import take_gpu_path

PLAIN = "method.name=pairs method.momentum=0 method.temperature=0.2 train.steps=20 train.batch_size=8 train.lr=0.01"


def text(number):
    return " ".join(WORDS[int(digit)] for digit in str(number))


def passage_of(row):
    return 900 + row // 2 * 7


@pytest.fixture
def texts(tmp_path):
    """Two questions share each passage. With no dropout, a text has one feature however it is batched."""
    text_model(tmp_path / "plain", dropout=0.0)
    write_csv(tmp_path / "t.csv", [("text", "second"), *((text(i), text(passage_of(i))) for i in range(64))])
    return f"data.name=questions data.root=t.csv model.backbone=plain model.pretrained=true {PLAIN} {MINING}"


def encoded(built, rows, view):
    """One text at a time."""
    source, encoder = built.learner.planner.source, built.learner.method.encoder
    return torch.cat([encoder(source.views(torch.tensor([row]).numpy(), {view: None})[0], [0], view) for row in rows])


def search(built, batch, queries, features, count, skip=0):
    """For each query, the slots of its hardest passages that the batch lacks."""
    entries = built.learner.method.stores["1"].bucket.entries
    latest = {}
    for slot in sorted(range(len(entries)), key=lambda slot: -entries.encoded[slot]):
        latest.setdefault(passage_of(int(entries.ids[slot])), slot)
    slots = [slot for passage, slot in latest.items() if passage not in map(passage_of, batch.ids.tolist())]
    return [sorted(slots, key=lambda slot: -float(query @ features[slot]))[skip:][:count] for query in queries.detach()]


@pytest.mark.parametrize(("name", "count", "skip"), [("pairs", 1, 0), ("pairs", 3, 2), ("moco", 2, 0)])
def test_the_loss_and_its_gradient_are_those_of_the_batch_and_the_hardest_encoded_now(texts, name, count, skip):
    built = trainer(texts, f"method.name={name} negatives.count={count} negatives.skip={skip} staleness.every=0")
    take_steps(built, 5)
    method, batch = built.learner.method, batch_at(built, 5)
    if name == "moco":
        method.stores = {"1": method.store}
    bucket, rows = method.stores["1"].bucket, batch.ids.tolist()
    queries, keys, before = encoded(built, rows, 0), encoded(built, rows, 1), bucket.features.clone()
    slots = sorted({*itertools.chain(*search(built, batch, queries, before, count, skip))})
    negatives = encoded(built, bucket.entries.ids[slots].tolist(), 1)
    logits = queries @ torch.cat([keys.detach() if name == "moco" else keys, negatives]).T / 0.2
    twins = F.pad((batch.ids[:, None] // 2 == batch.ids // 2).fill_diagonal_(False), (0, len(slots)))
    expected = F.cross_entropy(logits.masked_fill(twins, -torch.inf), torch.arange(8))

    outcome, learnt = built.learner.forward(batch), [p for p in method.parameters() if p.requires_grad]
    torch.testing.assert_close(outcome.loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, learnt) for loss in (outcome.loss, expected)))
    assert not torch.allclose(before[slots], negatives, atol=1e-4)
    before[slots] = negatives.detach()
    torch.testing.assert_close(bucket.features, before)
    assert (bucket.entries.encoded == 5).nonzero().flatten().tolist() == slots and outcome.metrics["mined"] == len(
        slots
    )


def test_only_queries_whose_positive_would_lose_enough_probability_mine(texts):
    built = trainer(texts, "negatives.count=1 staleness.every=0 train.lr=0.3")
    take_steps(built, 5)
    store, batch = built.learner.method.stores["1"], batch_at(built, 5)
    queries, keys = (encoded(built, batch.ids.tolist(), view).detach() for view in (0, 1))
    slots = torch.tensor(search(built, batch, queries, store.bucket.features, 1))[:, 0]
    twins = (batch.ids[:, None] // 2 == batch.ids // 2).fill_diagonal_(False)
    weights = (queries.double() @ keys.double().T / 0.2).exp().masked_fill(twins, 0)
    mined = ((queries * store.bucket.features[slots]).sum(1).double() / 0.2).exp()
    effects = weights.diag() / weights.sum(1) - weights.diag() / (weights.sum(1) + mined)
    store.min_effect, rows = float(effects.sort().values[5:7].mean()), []
    built.learner.method.encoder.register_forward_pre_hook(lambda encoder, given: rows.append(len(given[0])))
    wanted = slots[effects > store.min_effect].unique().tolist()

    assert built.learner.forward(batch).metrics["mined"] == len(wanted) < len(slots.unique())
    assert (store.bucket.entries.encoded == 5).nonzero().flatten().tolist() == wanted
    assert rows == [8, 8, len(wanted)]


@pytest.mark.parametrize("size", [16, 100])
def test_the_corpus_is_mined_by_the_features_of_its_newest_passages(texts, tmp_path, size):
    """The encoder stands still, so the index can be made by hand. The corpus also has texts of training rows."""
    own = [f"{text(number)} big" for number in range(30, 80, 2)]
    (tmp_path / "c.txt").write_text("\n".join([text(passage_of(3)), *own, own[0], text(5)]))
    built = trainer(
        texts,
        f"data.corpus=c.txt data.shared_columns=second negatives.from_corpus=6 queue.size={size} train.lr=1e-30",
        "negatives.count=1 staleness.every=0",
    )
    take_steps(built, 5)
    method, batch = built.learner.method, batch_at(built, 5)
    store, passages = method.stores["1"], built.learner.planner.source.corpus
    assert passages.count == len(own)
    newest = np.unique(np.tile(store.corpus.order, 2)[:36][-size:])
    corpus = method.encoder(passages.read(newest), [0] * len(newest), 1).detach()
    queries = encoded(built, batch.ids.tolist(), 0).detach()
    stored = store.bucket.features[[slot for (slot,) in search(built, batch, queries, store.bucket.features, 1)]]
    best, rows = (queries @ corpus.T).max(1)
    wanted = corpus[rows[best > (queries * stored).sum(1)].unique()]

    assert built.learner.forward(batch).metrics["mined_from_corpus"] == len(wanted) > 0
    found = batch.held[store].features[-len(wanted) :]
    assert found.requires_grad and torch.cdist(wanted, found).amin(1).max() < 1e-3


def test_sparing_mining_from_a_corpus_resumes_exactly(data, monkeypatch):
    assert_resumes_exactly(monkeypatch, SPARING_MINER.format(root=data))
    mined = [row["mined"] for row in RunFolder("whole").rows()[1:]]
    summary = RunFolder("whole").summary()
    assert summary["encodings_per_sample"] == pytest.approx(2 + (5 * 12 / 6 + summary["mined"]) / 32)
    assert 0 < max(mined) < 32 and any(row.get("mined_from_corpus") for row in RunFolder("whole").rows())


def test_a_corpus_that_would_favour_held_out_answers_is_refused(texts, tmp_path, capsys):
    write_csv(tmp_path / "d/train.csv", [("text", "second"), *((text(i), text(100 + i)) for i in range(16))])
    write_csv(tmp_path / "d/test.csv", [("text", "second"), (text(50), text(100)), (text(51), text(151))])
    (tmp_path / "c.txt").write_text("\n".join(map(text, range(152, 160))))
    layers = [texts, "data.root=d negatives.from_corpus=4 train.steps=1 eval.metrics=recall_at_10"]
    for advice, cure in (
        ("data.shared_columns=second", "data.shared_columns=second"),
        ("needs data.corpus", "data.corpus=c.txt"),
        ("lacks this held-out answer", ""),
    ):
        assert advice in refused(capsys, "train", *words(*layers))
        layers.append(cure)
    (tmp_path / "c.txt").write_text("\n".join(map(text, range(151, 160))))
    assert trainer(*layers).learner.planner.source.corpus.count == 9


def test_the_share_of_the_truly_hardest_is_that_of_a_search_by_hand(texts):
    built = trainer(texts, "staleness.every=6 staleness.groups=100 train.lr=0.3")
    take_steps(built, 5)
    method, batch = built.learner.method, batch_at(built, 5)
    bucket, queries = method.stores["1"].bucket, encoded(built, batch.ids.tolist(), 0)
    fresh = encoded(built, bucket.entries.ids.tolist(), 1).detach()
    found, wanted = (search(built, batch, queries, features, 2) for features in (bucket.features, fresh))
    share = sum(len({*one} & {*other}) for one, other in zip(found, wanted)) / 16
    assert 0 < share < 1 and built.learner.forward(batch).metrics["index_recall"] == pytest.approx(share)


def test_an_index_without_staleness_finds_them_all(texts):
    assert take_steps(trainer(texts, "refresh.policy=full train.lr=0.3"), 6)[5]["index_recall"] == 1


def test_a_momentum_encoders_index_holds_only_its_own_features(texts):
    row = take_steps(trainer(texts, "method.momentum=1 train.lr=0.3"), 6)[5]
    assert row["mined"] > 0 and row["drift"] < 1e-6


def test_images_are_mined_in_the_view_that_was_stored_and_never_from_the_own_class():
    built = trainer(MINING, "method.name=supcon method.symmetric=true model.bn_group=32 train.steps=20")
    take_steps(built, 3)
    store, batch, asked = built.learner.method.store, batch_at(built, 3), []
    remake, store.remake = store.remake, lambda origins: asked.append(remake(origins)) or asked[-1]
    built.learner.method(batch)
    again = store.bucket.entries[(store.bucket.entries.encoded == 3).numpy()]
    (inputs, _, _), pick = store.refresher.reencoder.prepare(again)
    assert {view.numpy().tobytes() for part, _ in asked for view in part} == {v.numpy().tobytes() for v in inputs[pick]}
    assert store.mining.same_label and len(again) > 8


@pytest.mark.parametrize("margin", [None, 0.5, 9.0])
def test_the_shortlist_gives_what_filtering_everything_does(margin):
    selection = Selection(True, True, max_similarity=2.0, positive_margin=margin, count=3, mined=True, skip=2)
    similarity, positive = (torch.randn(9, 700) * 20).round() / 20, torch.randn(9)  # with ties
    anchors, tags = (Tags(torch.randint(5, (rows,)), torch.randint(3, (rows,))) for rows in (9, 700))
    filters = selection.filters(similarity, positive, anchors, tags)
    expected = selection.choose(similarity, torch.ones(9, 700, dtype=torch.bool), filters, None)
    assert torch.equal(selection.hardest(similarity, positive, anchors, tags), expected)


def test_text_with_dropout_resumes_exactly(texts, data, monkeypatch):
    assert_resumes_exactly(monkeypatch, texts, f"model.backbone={data}/bert train.steps=6 refresh.policy=oldest")


def test_a_step_goes_on_where_the_filters_leave_nothing_to_mine():
    for case in FRESH.values():
        row = take_steps(trainer(case, "negatives.max_similarity=-2"), 3)[2]
        assert row["mined"] == row["negatives"] == row["loss"] == 0


def test_the_log_says_why_the_step_is_eager(monkeypatch, caplog):
    take_gpu_path(monkeypatch.setattr)
    with caplog.at_level(logging.WARNING):
        assert trainer(FRESH["fresh_pairs"]).learner.capture.graphs is None
    assert "fresh negatives" in caplog.text


@pytest.mark.parametrize(
    ("case", "advice"),
    [
        ("negatives.strategy=random", "strategy=mined"),
        ("method.name=simclr", "needs a store"),
        ("negatives.from_corpus=4", "data.name=questions"),
        ("queue.init=random", "queue.init=empty"),
        ("method.age_decay=0.9", "age_decay"),
        ("method.name=pairs queue.kind=bank", "queue.kind=fifo"),
    ],
)
def test_what_cannot_be_mined_is_refused(case, advice):
    with pytest.raises(MocoError, match=advice):
        config(MINING, case)
