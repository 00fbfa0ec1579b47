"""Questions and passages: what is trained on, what is searched, and what stands before each text."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import ndcg_score

from moco.commands.main import main
from moco.data.sources.tokens import Tokens
from moco.evaluation.ranking import pair_retrieval
from moco.runs.opening import build_source
from tests.fixtures import WORDS, text_model, write_csv
from tests.helpers import CPU, batch_at, config, refused, run, take_steps, trainer, words
from tests.methods.test_resume import assert_resumes_exactly

PLAIN = "recipe=simcse data.name=questions eval.layer=head"


def text(number):
    return " ".join(WORDS[int(digit)] for digit in f"{number:03}")


def write_questions(data):
    """Questions 0 to 7 have two right passages each, which they share with their neighbours."""
    train = [(text(i), text(100 + i), text(200 + i) * (i % 2)) for i in range(40)]
    train += [(text(i), text(101 + i), "") for i in range(8)]
    test = [(text(300 + i // 2), text(400 + i), text(500) * (i == 3)) for i in range(24)]
    for split, rows in (("train", train), ("test", test)):
        write_csv(Path(f"d/{split}.csv"), [("text", "second", "negative"), *rows])
    return f"{PLAIN} data.root=d model.backbone={data}/bert eval.metrics=recall_at_10 train.batch_size=16"


@pytest.fixture
def recipe(data):
    return write_questions(data)


def same_tokens(found, texts, data):
    wanted = Tokens(texts, str(data / "bert"), 128, CPU)(np.arange(len(texts)))
    return torch.equal(found, wanted)


def test_the_recipe_resumes_exactly_and_is_scored(recipe, monkeypatch):
    assert_resumes_exactly(monkeypatch, f"{recipe} recipe=retrieval".removeprefix(PLAIN))
    summary = json.loads(Path("whole/summary.json").read_text())
    assert 0 < summary["recall_at_1"] + 1e-9 <= summary["mrr_at_10"] + 1e-9 <= summary["recall_at_10"] + 1e-9
    assert {"ndcg_at_10", "mrr_at_10_untrained"} <= summary.keys()


def test_no_right_passage_of_a_question_is_its_negative(data):
    """A chain: question i has passages i and i + 1. Rows that share no text may still hold each other's answers."""
    rows = [(text(i), text(100 + i + j)) for i in range(4) for j in (0, 1)]
    write_csv(Path("t.csv"), [("text", "second"), *rows])
    text_model(Path("plain"), dropout=0.0)
    built = trainer(PLAIN, "data.root=t.csv model.backbone=plain train.batch_size=8 method.temperature=0.5")
    batch, method = batch_at(built, 0), built.learner.method
    pairs = [rows[index] for index in batch.plan.ids]
    linked = torch.tensor([[(q, other) in rows or (asked, p) in rows for asked, other in pairs] for q, p in pairs])
    logits = (method.encode(batch, 0) @ method.encode(batch, 1).T / 0.5).detach()
    expected = F.cross_entropy(logits.masked_fill(linked & ~torch.eye(8, dtype=bool), -torch.inf), torch.arange(8))
    row = take_steps(built, 1)[0]
    assert row["loss"] == pytest.approx(float(expected), abs=1e-5) and row["negatives"] == (~linked).sum() / 8


def test_hard_negatives_on_some_rows_are_kept_and_the_rest_get_a_passage(recipe, data):
    source = build_source(config(recipe), CPU)
    assert source.view_count == 3
    assert same_tokens(source.views(np.arange(1, 40, 2), {2: None})[0], [text(200 + i) for i in range(1, 40, 2)], data)
    assert set(source.content[:40:2, 2]) <= set(source.content[:, 1])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.txt", "{}\n{}\n"),
        ("c.csv", "id,second\n1,{}\n2,{}\n"),
        ("c.tsv", "text\tid\n{}\t1\n{}\t2\n"),
        ("c.jsonl", '{{"_id": 1, "text": "{}"}}\n{{"_id": 2, "text": "{}"}}\n'),
    ],
)
def test_the_corpus_is_every_held_out_passage_and_the_files(name, content, recipe, data):
    Path(name).write_text(content.format(text(400), text(600)))
    task = build_source(config(recipe, f"data.corpus={name}"), CPU).benchmark
    passages = sorted(map(text, [*range(400, 424), 500, 600]))
    assert task.queries.count == 12 and same_tokens(task.candidates.read(np.arange(26)), passages, data)
    questions = sorted(map(text, range(300, 312)))
    found = {(questions[question], passages[passage]) for question, passage in task.relevant}
    assert found == {(text(300 + i // 2), text(400 + i)) for i in range(24)}


def test_a_changed_or_missing_corpus_is_refused(recipe, capsys):
    layers = recipe, "data.corpus=c.txt out=run train.steps=1"
    assert "data.corpus" in refused(capsys, "train", *words(*layers))
    Path("c.txt").write_text("a cat")
    run(*layers)
    Path("c.txt").write_text("a cat\na dog")
    assert "1 added (c.txt line 2)" in refused(capsys, "train", *words(*layers))
    assert "needs data.name=questions" in refused(capsys, "train", "digits", "data.corpus=c.txt")


def test_scores_say_which_passages_are_right(recipe, capsys):
    write_csv(Path("t.csv"), [("text", "second", "score"), *((text(i), text(100 + i), i % 2) for i in range(40))])
    assert "data.min_score" in refused(capsys, "train", *words(recipe, "data.root=t.csv"))
    assert build_source(config(recipe, "data.root=t.csv data.min_score=1"), CPU).size == 20


def test_prefixes_come_from_the_user_or_else_the_weights(recipe, data):
    shutil.copytree(data / "bert", "model")
    modules = [{"path": path, "type": kind} for path, kind in (("", "Transformer"), ("pool", "Pooling"))]
    Path("model/modules.json").write_text(json.dumps(modules))
    Path("model/pool").mkdir()
    Path("model/pool/config.json").write_text("{}")
    Path("model/config_sentence_transformers.json").write_text('{"prompts": {"query": "@ ", "passage": "# "}}')
    run(recipe, "model.backbone=model data.query_prefix=a# out=run train.steps=1 eval.metrics=[]")
    for layer, query, passage in (
        ("", "@ ", "# "),
        ("data.passage_prefix=a@", "@ ", "a@"),
        ("data.prompted=true", "", ""),
        ("model.weights=run", "a#", "# "),
    ):
        source = build_source(config(recipe, "model.backbone=model", layer), CPU)
        views = source.views(np.array([1]), dict.fromkeys(range(3)))
        for view, wanted in zip(views, (query + text(1), passage + text(101), passage + text(201))):
            assert same_tokens(view, [wanted], data), layer


def test_the_scores_equal_their_definitions():
    random = np.random.default_rng(0)
    queries, passages = (F.normalize(torch.from_numpy(random.normal(size=(n, 4))).float(), dim=1) for n in (50, 40))
    right = random.random((50, 40)) < 0.05
    right[np.arange(50), random.integers(40, size=50)] = True
    scores = pair_retrieval(queries, passages, np.argwhere(right), np.empty((0, 2), dtype=np.int64), CPU)
    similarity = (queries @ passages.T).numpy()
    first = np.take_along_axis(right, np.argsort(-similarity, 1), 1).argmax(1) + 1
    wanted = [np.mean(first == 1), np.mean(first <= 10), np.mean((first <= 10) / first)]
    found = [scores[name] / 100 for name in ("recall_at_1", "recall_at_10", "mrr_at_10", "ndcg_at_10")]
    assert found == pytest.approx([*wanted, ndcg_score(right, similarity, k=10)], abs=1e-5)


def test_a_column_of_negatives_that_is_named_must_be_there(recipe, capsys):
    assert "columns.negative=negativ, but no" in refused(capsys, "train", *words(recipe, "columns.negative=negativ"))


def test_a_corpus_without_questions_can_be_searched(recipe):
    run(recipe, "train.steps=1 eval.metrics=[] out=run")
    write_csv(Path("corpus.csv"), [("id", "second"), *((number, text(number)) for number in range(5))])
    Path("asked.txt").write_text(text(3))
    assert main(["search", "run", "corpus.csv", "asked.txt", "found.csv", "--top=1"]) == 0
    assert Path("found.csv").read_text().splitlines()[1].startswith(f"{text(3)},1,{text(3)},")
