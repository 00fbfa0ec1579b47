"""The comparison of retrievers: its scorer, its clock and both of its trainers."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from tests.data.test_questions import text
from tests.helpers import run
from tools.benchmarks import retrieval, retrievers


@pytest.fixture
def task(data):
    Path("d").mkdir()
    for split, numbers in (("train", range(64)), ("val", range(200, 220)), ("test", range(300, 340))):
        rows = (json.dumps({"text": text(number), "second": f"{text(number // 2)} big"}) for number in numbers)
        Path(f"d/{split}.jsonl").write_text("\n".join(rows))
    return retrievers.Task(Path("d").absolute(), str(data / "bert"), 0)


def test_its_recalls_are_the_products_own(task):
    words = f"recipe=retrieval data.root=d model.backbone={task.model} eval.metrics=recall_at_10 train.steps=1 out=run"
    summary, parts = run(words), (AutoModel.from_pretrained(task.model), AutoTokenizer.from_pretrained(task.model))
    expected = [summary["recall_at_1_untrained"], summary["recall_at_10_untrained"]]
    assert retrieval.recalls(*parts, task.pairs("test")) == pytest.approx(expected)


@pytest.mark.parametrize("contender", ["moco train.batch_size=8 model.bn_group=8", "st batch=8 cached=4 mine_at=0.4"])
def test_each_side_trains_until_its_clock_runs_out(contender, task, monkeypatch):
    side, *words = contender.split()
    for package in ("sentence_transformers", "datasets", "accelerate") if side == "st" else ():
        pytest.importorskip(package)
    ticks = itertools.count()
    monkeypatch.setattr(retrievers.Clock, "elapsed", lambda self: next(ticks))
    monkeypatch.setattr(retrievers, "tune_process", lambda *arguments: None)
    model, met = retrievers.TRAINERS[side](task, clock := retrievers.Clock(20), words)
    start = AutoModel.from_pretrained(task.model).embeddings.word_embeddings.weight
    assert clock.progress() == 1 and 16 <= met <= 160
    assert not torch.equal(model.embeddings.word_embeddings.weight, start)
