"""`moco export RUN DIR`, against sentence-transformers itself."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

from moco.commands.main import main
from tests.data.test_questions import text, write_questions
from tests.fixtures import recipe_words
from tests.helpers import refused, run
from tests.models.test_text_weights import encoder_decoder, sentence_model

TEXTS = ["the big cat sees a small bird and the small bird sees a big dog", "a dog", "a [SEP] cat"]


def embedded(*overrides):
    Path("texts.txt").write_text("\n".join(TEXTS))
    Path("out.npz").unlink(missing_ok=True)
    assert main(["embed", "run", "texts.txt", "out.npz", *overrides]) == 0
    return np.load("out.npz")["features"]


def exported():
    assert main(["export", "run", "folder"]) == 0
    return SentenceTransformer("folder", device="cpu")


def test_a_retriever_keeps_its_prefixes_head_and_scores(data):
    head = "model.head=mlp model.head_norm=true model.dim=12 train.lr=0.01 data.max_tokens=10"
    summary = run(write_questions(data), head, "data.query_prefix=@ data.passage_prefix=# out=run")
    model = exported()
    np.testing.assert_allclose(model.encode_query(TEXTS), embedded(), atol=1e-4)
    np.testing.assert_allclose(model.encode_document(TEXTS), embedded("data.query_prefix=#"), atol=1e-4)
    assert model.encode(TEXTS).shape == (3, 12) and np.abs(model.encode(TEXTS) - embedded()).max() > 1e-2
    questions, corpus = ({text(i): text(i) for i in ids} for ids in (range(300, 312), [*range(400, 424), 500]))
    right = {text(300 + i): {text(400 + 2 * i), text(401 + 2 * i)} for i in range(12)}
    theirs = InformationRetrievalEvaluator(questions, corpus, right, write_csv=False)(model)
    names = {"recall_at_1": "accuracy@1", "recall_at_10": "accuracy@10", "mrr_at_10": "mrr@10", "ndcg_at_10": "ndcg@10"}
    for ours, name in names.items():
        assert summary[ours] == pytest.approx(100 * theirs[f"cosine_{name}"], abs=1e-3)


@pytest.mark.parametrize("case", ["dense", "order", "T5", "unscored head"])
def test_each_kind_of_text_model_gives_the_features_of_embed_and_trains_again(case, data):
    shutil.copytree(data / "bert", "model")
    if case == "dense":
        sentence_model({"pooling_mode_cls_token": True}, "Dense", "Normalize")
    elif case == "order":
        sentence_model({"pooling_mode": ["mean", "cls"]})
    elif case == "T5":
        encoder_decoder("T5")
    layers = recipe_words("simcse", data), "train.steps=1 eval.metrics=[] model.head=linear"
    run(*layers, "model.backbone=model out=run", "eval.layer=head" * (case != "unscored head"))
    np.testing.assert_allclose(exported().encode(TEXTS), expected := embedded(), atol=1e-5)
    shutil.rmtree("run")
    run(*layers, "model.backbone=folder model.head=none train.lr=0 out=run")
    np.testing.assert_allclose(embedded(), expected, atol=1e-5)


def test_what_has_no_such_folder_is_refused_and_leaves_nothing(data, capsys):
    run("out=images train.steps=1")
    run(recipe_words("fewrel_supcon", data), "out=relations train.steps=1 eval.metrics=[]")
    before = set(Path().iterdir())
    assert "must end in .safetensors" in refused(capsys, "export", "images", "folder")
    assert "cannot pool entities" in refused(capsys, "export", "relations", "folder")
    assert "exists already" in refused(capsys, "export", "relations", "images")
    assert set(Path().iterdir()) == before
