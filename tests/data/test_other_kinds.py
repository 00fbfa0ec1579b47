"""Sentences, relations, captions, series and interactions, on the one trainer."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from moco import description_loss, load_backbone
from moco.commands.main import main
from moco.config.schema import Columns, Continual
from moco.data.draws import hashed
from moco.data.readers.recordings import in_order, read_recording
from moco.data.readers.tables import read_table
from moco.data.sources.text import RELATION, relation_tokens
from moco.data.sources.tokens import Tokenizer
from moco.data.spec import TextSpec
from moco.data.tasks import plan_tasks
from moco.errors import MocoError
from moco.evaluation.continual import forgetting
from moco.models.text import HEAD, TAIL
from moco.runs.folder import RunFolder
from moco.runs.opening import build_source
from moco.runs.trained import load_trained
from tests.fixtures import RECIPES, WORDS, recipe_words, text_model, write_csv
from tests.helpers import CPU, batch_at, config, image_folder, run, take_steps, trainer
from tests.methods.test_resume import assert_resumes_exactly

INPUTS = {
    "sbert": "pairs/sts-test.csv",
    "fewrel_cpl": "relations/test.jsonl",
    "clip": "captions/test",
    "eeg": "series",
    "movielens": "ratings/ratings.csv",
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_tiny_version_trains_resumes_exactly_and_is_scored(name, data, monkeypatch):
    assert_resumes_exactly(monkeypatch, recipe_words(name, data))
    folder = RunFolder("whole")
    (metric,) = folder.config().eval.metrics
    assert {metric, f"{metric}_untrained"} <= folder.summary().keys()


@pytest.mark.parametrize("name", INPUTS)
def test_each_kind_takes_a_queue_and_replays_it_exactly(name, data):
    queue = "method.name=moco method.momentum=1 queue.kind=fifo queue.sample=null negatives.strategy=all"
    built = trainer(recipe_words(name, data), queue, "train.lr=0.01 refresh.policy=oldest method.symmetric=true")
    row = take_steps(built, 3)[2]
    assert row["drift"] < 1e-9 and row["refresh_samples"] == 32 and row["negatives"] > 32


@pytest.mark.parametrize("name", ["clip", "movielens"])
def test_moco_trains_both_towers_or_is_refused(name, data):
    layers = recipe_words(name, data), "method.name=moco negatives.strategy=all train.weight_decay=0 train.lr=0.01"
    with pytest.raises(MocoError, match=r"method\.symmetric=true"):
        trainer(*layers)
    method = (built := trainer(*layers, "method.symmetric=true")).learner.method
    before = [next(tower.parameters()).clone() for tower in method.encoder.towers]
    take_steps(built, 3)
    assert not any(next(tower.parameters()).equal(old) for tower, old in zip(method.encoder.towers, before))
    assert method.store.bucket.entries.views.unique().tolist() == [1]


@pytest.mark.parametrize("case", ["", "method.name=moco negatives.strategy=batch", "method.name=moco queue.size=8"])
def test_a_passage_that_pairs_share_is_no_negative_of_theirs(case, data):
    write_csv(Path("shared.csv"), [("text", "second"), *((WORDS[i], f"the {WORDS[i % 2]} cat") for i in range(8))])
    own = "data.root=shared.csv data.min_score=null train.batch_size=8"
    assert take_steps(trainer(recipe_words("sbert", data), own, case), 2)[1]["negatives"] == 4


def test_a_copy_of_an_image_is_no_negative_of_it():
    folder = image_folder(Path("images"), each=4) / "train/red"
    for index in range(4):
        shutil.copy(folder / "0.png", folder / f"copy{index}.png")
    own = "data.name=folder data.root=images train.batch_size=16 queue.size=16"
    assert take_steps(trainer(own), 2)[1]["negatives"] == (5 * 11 + 11 * 15) / 16


@pytest.mark.parametrize("name", INPUTS)
def test_each_kind_can_be_evaluated_exported_and_embedded(name, data):
    summary = run(recipe_words(name, data), "out=run")
    (metric,) = RunFolder("run").config().eval.metrics
    for command in (
        f"eval run eval.metrics={metric}",
        "export run out.safetensors",
        f"embed run {data / INPUTS[name]} out.npz",
    ):
        assert main(command.split()) == 0
    assert json.loads(next(Path("run").glob("eval-*.json")).read_text())["scores"][metric] == summary[metric]
    embedded = np.load("out.npz")
    assert len(embedded["features"]) == len(embedded["names"]) > 40
    own = [*load_trained(Path("run"), {}).encoder.tower(0).backbone.parameters()]
    assert all(torch.equal(a, b) for a, b in zip(own, load_backbone("out.safetensors").parameters(), strict=True))


def test_clip_retrieves_both_ways_and_classifies_zero_shot(data):
    summary = run(recipe_words("clip", data), "eval.metrics=recall_at_10,zero_shot train.steps=40 train.lr=0.01")
    # Chance is 21, and knowing the colour alone gives up to 62.
    assert summary["zero_shot"] == 100 and min(summary["recall_at_10"], summary["reverse_recall_at_10"]) > 30


def test_a_model_without_dropout_is_refused_for_simcse(data):
    text_model("still", dropout=0)
    with pytest.raises(MocoError, match="no dropout"):
        trainer(recipe_words("simcse", data), "model.backbone=still")


def test_plain_sentences_and_hard_negatives_from_a_users_own_columns(data):
    Path("lines.txt").write_text("\n\n".join(f"{a}, {b}" for a in WORDS for b in WORDS[:3] * 2))
    assert build_source(config(recipe_words("simcse", data), "data.root=lines.txt data.limit=null"), CPU).size == 45
    write_csv(
        Path("triples.csv"),
        [
            ("Question", "Answer", "Wrong"),
            *[(f"{a} {b}", f"a {a} {b}", "the dog") for a in WORDS[:8] for b in WORDS[:4]],
        ],
    )
    own = "data.root=triples.csv columns.text=question columns.second=answer columns.negative=wrong"
    assert take_steps(trainer(recipe_words("sbert", data), own), 1)[0]["negatives"] == 63


def test_the_description_method_is_its_plain_function(data):
    text_model("still", dropout=0)
    built = trainer(recipe_words("fewrel_descriptions", data), "model.backbone=still")
    method, batch = built.learner.method, batch_at(built, 0)
    inputs, labels = method.described(0)
    expected = description_loss(method.encode(batch, 0), batch.tags.labels, method.encoder(inputs, []), labels, 0.1)
    torch.testing.assert_close(method(batch).loss, expected)


def test_entities_are_marked_as_whole_words_and_survive_truncation(data):
    def tokenised(*row):
        write_csv(Path("f.csv"), [RELATION, row])
        tokenizer = Tokenizer(str(data / "bert"), TextSpec(max_tokens=12), CPU)
        return relation_tokens(read_table(Path("f.csv"), Columns(), RELATION), tokenizer)

    first = np.arange(1)
    assert tokenised("cats like Cat food, cat", "cat", "cat food").texts.take(first) == [
        "cats like # Cat food #, @ cat @"
    ]
    (tokens,) = tokenised("dog " + "the " * 50 + "big cat " + "a " * 50, "big cat", "dog")(first)
    marked = [[WORDS[i - 5] for i in tokens[tokens[:, 1] == role, 0]] for role in (HEAD, TAIL)]
    assert len(tokens) == 12 and marked == [["@", "big", "cat", "@"], ["#", "dog", "#"]]
    with pytest.raises(MocoError, match=r"f\.csv, line 2: the tail 'bird'"):
        tokenised("cat", "cat", "bird")


def test_series_are_split_by_recording_and_their_views_masked_shifted_and_noised(data):
    def views(text):
        source = build_source(
            config(recipe_words("eeg", data), "augment.mask=0 augment.shift=0 augment.noise=0", text), CPU
        )
        return source, source.views(np.arange(64), {0: hashed(np.arange(64))})[0]

    source, plain = views("")
    assert (source.size, source.benchmark.held_out.count, source.inputs[0].channels) == (16 * 4, 4 * 4, 2)
    assert torch.equal(plain, source.benchmark.train.read(np.arange(64)))
    assert (views("augment.noise=0.3")[1] - plain).std() == pytest.approx(0.3, rel=0.1)
    assert (views("augment.mask=0.5")[1] == 0).float().mean() == pytest.approx(0.25, abs=0.06)
    assert (views("augment.shift=0.5")[1] != plain).any(2).float().mean() > 0.7


@pytest.mark.parametrize(
    "text",
    [
        "1.5,2\n3,4\n",
        "\ufeffMy EEG\r\nTime (s);C3;C4\r\n0;1,5;2\r\n;;\r\n1;3;4\r\n",
        "1.5 2\n 3  4",
        "a\tb\n1.5\t2\n3\t4",
    ],
)
def test_recordings_as_people_save_them(text):
    Path("r.csv").write_text(text)
    assert read_recording(Path("r.csv"))[0].tolist() == [[1.5, 2], [3, 4]]


def test_channels_are_matched_by_name():
    Path("r.csv").write_text("C4,C3,time\n2,1.5,0\n4,3,1")
    assert in_order("r.csv", read_recording(Path("r.csv")), ["c3", "c4"]).tolist() == [[1.5, 2], [3, 4]]
    with pytest.raises(MocoError, match="has the channels c4, c3"):
        in_order("r.csv", read_recording(Path("r.csv")), ["c3", "cz"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\nx\n", "line 2"),
        ("nan\n1\n", "line 1"),
        ("1.0,2\n3\n4,5", "line 2"),
        ("1,5\n2,5", "decimal commas"),
        ("", "empty"),
    ],
)
def test_bad_recordings_are_named(text, message):
    Path("r.csv").write_text(text)
    with pytest.raises(MocoError, match=message):
        read_recording(Path("r.csv"))


def test_the_latest_interactions_are_held_out_and_ignored_items_were_never_chosen(data):
    source = build_source(config(recipe_words("movielens", data)), CPU)
    task, names = source.benchmark, source.inputs[1].names
    rows = [line.split(",") for line in (data / "ratings/ratings.csv").read_text().split()[1:]]
    assert {names[item] for user, item in task.relevant if user == 0} == {
        r[1] for r in rows if r[0] == "u0" and int(r[3]) >= 10
    }
    ids = np.zeros(2000, dtype=int) + 15
    users, _, ignored = source.views(ids, dict.fromkeys(range(3), hashed(np.arange(2000))))
    seen = set(task.excluded[task.excluded[:, 0] == int(users[0]), 1])
    assert set(ignored.tolist()) == set(range(len(names))) - seen and len(seen) == 10


def test_tasks_bring_new_classes_with_few_shots_and_replay_exemplars():
    labels = np.arange(120) % 6
    first, second, third = plan_tasks(labels, Continual(tasks=3, shots=5, exemplars=2), seed=0)
    assert [len(task.pool) for task in (first, second, third)] == [40, 10 + 4, 10 + 8]
    assert sorted(np.concatenate([task.classes for task in (first, second, third)])) == list(range(6))
    assert set(second.exemplars) <= set(third.pool) and np.bincount(labels[third.exemplars]).tolist() == [2] * 6
    assert forgetting([[80], [90, 70], [60, 65, 99]]) == 17.5


def test_a_continual_report_shows_accuracy_by_task_forgetting_and_confusions(data):
    summary = run(recipe_words("fewrel_continual", data), "out=run")
    assert main(["report", "run"]) == 0 and {"average_accuracy", "forgetting"} <= summary.keys()
    assert all(text in Path("run/report.html").read_text() for text in ("forgetting", "on task 3", "most confused"))
