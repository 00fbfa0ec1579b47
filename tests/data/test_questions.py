"""Questions and passages: what is trained on, what is searched, and what stands before each text."""

import json
import re
import shutil
from pathlib import Path
from zlib import crc32

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import ndcg_score

from moco.commands.main import main
from moco.data.known import Known
from moco.errors import MocoError
from moco.evaluation.metrics import recall_at_10
from moco.evaluation.ranking import pair_retrieval
from moco.runs.opening import build_source
from tests.data.cases import at, write_lines
from tests.fixtures import WORDS, text_model, tokens_of, write_csv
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
    wanted = tokens_of(texts, str(data / "bert"), 128)(np.arange(len(texts)))
    return torch.equal(found, wanted)


def texts_of(items, numbers, data):
    """The text of each item. They must be those of these numbers, in any order."""
    wanted = tokens_of(list(map(text, numbers)), data / "bert", 128)(np.arange(len(numbers)))
    text_of = {str(tokens.tolist()): text(number) for tokens, number in zip(wanted, numbers)}
    found = [text_of[str(tokens.tolist())] for tokens in items.read(np.arange(items.count))]
    assert sorted(found) == sorted(text_of.values())
    return found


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
    passages = texts_of(task.candidates, [*range(400, 424), 500, 600], data)
    questions = texts_of(task.queries, range(300, 312), data)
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


def source_of(data, *layers):
    return build_source(config(PLAIN, f"data.root=d model.backbone={data}/bert", *layers), CPU)


def trained_texts(source):
    return [tokens.texts.take(np.arange(source.size)) for tokens in source.columns]


def test_a_held_out_passage_is_never_a_negative_in_training(data):
    train = [{"text": text(i), "second": text(100 + i), "negative": text((400, 500, 200)[i % 3])} for i in range(9)]
    write_lines("train.jsonl", train)
    write_lines("test.jsonl", [{"text": text(300), "second": text(400), "negative": text(500)}])
    _, passages, negatives = trained_texts(source_of(data))
    assert len(negatives) == 9 and negatives[2::3] == [text(200)] * 3 and set(negatives) <= {*passages, text(200)}
    assert text(400) in trained_texts(source_of(data, "data.shared_columns=second"))[2]


def test_passages_that_are_judged_wrong_are_searched_and_a_question_does_not_find_itself(data):
    write_lines("train.jsonl", [{"text": text(i), "second": text(100 + i), "score": i % 2} for i in range(8)])
    judged = [(300, 400, 2), (300, 401, 0), (301, 402, 1), (301, 300, 0)]
    write_lines("test.jsonl", [{"text": text(q), "second": text(p), "score": score} for q, p, score in judged])
    task = source_of(data, "data.min_score=1").benchmark
    questions, passages = (
        texts_of(task.queries, (300, 301), data),
        texts_of(task.candidates, (400, 401, 402, 300), data),
    )
    assert {(questions[q], passages[p]) for q, p in task.relevant} == {(text(300), text(400)), (text(301), text(402))}
    assert [(questions[q], passages[p]) for q, p in task.excluded] == [(text(300), text(300))]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_lists_of_passages_give_a_row_for_each(kind, data):
    rows = [
        {"query": text(1), "pos": [text(2)], "neg": [text(3), text(4)]},
        {"query": text(5), "pos": [text(6), text(7)], "neg": []},
    ]
    if kind == "jsonl":
        write_lines("train.jsonl", rows)
    else:
        pq.write_table(pa.Table.from_pylist(rows), at("train.parquet"))
    questions, passages, negatives = trained_texts(source_of(data))
    assert (questions, passages) == (list(map(text, (1, 1, 5, 5))), list(map(text, (2, 2, 6, 7))))
    assert negatives[:2] == [text(3), text(4)] and set(negatives[2:]) <= set(passages)


def test_a_list_that_was_saved_as_text_is_refused(data):
    write_csv(Path("d/train.csv"), [("text", "second"), (text(1), [text(2), text(3)])])
    with pytest.raises(MocoError, match="line 2: second holds a list"):
        source_of(data)


def test_sentence_pairs_may_lack_a_negative(data):
    write_csv(
        Path("d/train.csv"), [("text", "second", "negative"), (text(1), text(2), text(3)), (text(4), text(5), "")]
    )
    _, passages, negatives = trained_texts(source_of(data, "data.name=sentence-pairs"))
    assert negatives[0] == text(3) and negatives[1] in passages


@pytest.mark.parametrize(("seed", "least"), [(0, None), (1, None), (2, 2), (3, 3)])
def test_a_beir_folder_is_scored_as_trec_eval_scores_it(seed, least, data):
    """Some questions share their id with a passage, some passages are copies, and one is missing from the corpus."""
    pytrec_eval, random = pytest.importorskip("pytrec_eval"), np.random.default_rng(seed)
    corpus = {f"d{n}": (text(600 + n % 2) if n % 5 else "", text(100 + n % 30)) for n in range(40)}
    queries = {f"{'qd'[n % 2]}{n}": text(n) for n in range(30)}
    grades = {
        name: {str(passage): int(random.integers(4)) for passage in random.choice([*corpus, "gone"], 14, replace=False)}
        for name in list(queries)[10:]
    }
    grades["q10"] = dict.fromkeys(grades["q10"], 0)
    write_lines("corpus.jsonl", [{"_id": name, "title": title, "text": body} for name, (title, body) in corpus.items()])
    write_lines("queries.jsonl", [{"_id": name, "text": body, "metadata": {}} for name, body in queries.items()])
    rows = [f"{query}\t{passage}\t{grade}\n" for query, own in grades.items() for passage, grade in own.items()]
    at("qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(rows))
    settings = config(PLAIN, f"data.root=d model.backbone={data}/bert data.min_score={least or 'null'}")
    task = build_source(settings, CPU, Known()).benchmark

    def features(texts):
        return torch.stack(
            [torch.randn(6, generator=torch.Generator().manual_seed(crc32(one.encode()))) for one in texts]
        )

    asked, searched = (
        features(items.read.texts.take(np.arange(items.count))) for items in (task.queries, task.candidates)
    )
    found = recall_at_10(asked, searched, task, True, CPU, lambda: None)
    passages = F.normalize(features([f"{title} {body}".strip() for title, body in corpus.values()]))
    ranking = {
        query: {
            name: float(own @ F.normalize(features([queries[query]]))[0])
            for name, own in zip(corpus, passages)
            if name != query
        }
        for query in grades
    }
    measures = {"ndcg_cut.10", "success.1,5,10", "recall.10", "recip_rank"}
    theirs = list(
        pytrec_eval.RelevanceEvaluator(grades, measures, relevance_level=least or 1).evaluate(ranking).values()
    )
    names = {"ndcg_at_10": "ndcg_cut_10", "share_at_10": "recall_10"} | {
        f"recall_at_{k}": f"success_{k}" for k in (1, 5, 10)
    }
    wanted = {ours: 100 * np.mean([one[name] for one in theirs]) for ours, name in names.items()}
    wanted["mrr_at_10"] = 100 * np.mean([one["recip_rank"] * (one["recip_rank"] >= 0.1) for one in theirs])
    assert len(theirs) == 20 and {name: found[name] for name in wanted} == pytest.approx(wanted, abs=1e-4)


def test_a_beir_folder_trains_on_its_judgements(recipe, data):
    shutil.rmtree("d")
    write_lines("corpus.jsonl", [{"_id": n, "text": text(100 + n)} for n in range(30)])
    write_lines("queries.jsonl", [{"_id": f"q{n}", "text": text(n)} for n in range(30)])
    for split, numbers in (("train", range(24)), ("test", range(24, 30))):
        rows = "".join(f"q{n}\t{n}\t{min(n, 2)}\n" for n in numbers)
        at(f"qrels/{split}.tsv").write_text(f"query-id\tcorpus-id\tscore\n{rows}")
    summary = run(recipe, "train.steps=1 out=run")
    assert (summary["train_samples"], summary["scored_samples"], summary["split"]) == (23, 6, "test")
    assert source_of(data).benchmark.candidates.count == 30 and main(["eval", "run"]) == 0
    for path in (Path("d/queries.jsonl"), *Path("d/qrels").iterdir()):
        path.write_text(re.sub(r"q(\d)", r"\1", path.read_text()))
    with pytest.raises(MocoError, match="have the id or the text of their right passage"):
        source_of(data)


def test_much_text_is_tokenised_a_batch_at_a_time_to_the_same_losses(recipe, monkeypatch):
    def losses():
        built = trainer(recipe, "recipe=retrieval data.max_tokens=16")
        return built.learner.planner.source.columns[0].kept[0], [row["loss"] for row in take_steps(built, 3)]

    kept, wanted = losses()
    monkeypatch.setattr("moco.data.sources.tokens._KEPT_BYTES", 0)
    assert kept is not None and losses() == (None, wanted)
