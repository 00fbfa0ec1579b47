"""Models of sentence-transformers, and `moco export RUN DIR`, against the library itself."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

from moco.commands.main import main
from moco.models import sentence_folder
from moco.runs.trained import load_trained
from tests.data.test_questions import text, write_questions
from tests.fixtures import recipe_words
from tests.helpers import refused, run, trainer, words
from tests.models.test_text_weights import encoder_decoder, sentence_model, write

TEXTS = ["the big cat sees a small bird and the small bird sees a big dog", "a dog", "a [SEP] cat"]


def embedded(*overrides):
    Path("texts.txt").write_text("\n".join(TEXTS))
    Path("out.npz").unlink(missing_ok=True)
    assert main(["embed", "run", "texts.txt", "out.npz", *overrides]) == 0
    return np.load("out.npz")["features"]


def embedded_passages():
    Path("passages.jsonl").write_text("\n".join(json.dumps({"second": passage}) for passage in TEXTS))
    assert main(["embed", "run", "passages.jsonl", "passages.npz"]) == 0
    return np.load("passages.npz")["features"]


def unit(features):
    return features / np.linalg.norm(features, axis=1, keepdims=True)


def publish(data, pooling=(), modules=(), transformer=(), **about):
    """A folder of sentence-transformers, and the settings that start from it and leave its weights as they are."""
    shutil.copytree(data / "bert", "model")
    sentence_model({"pooling_mode": "mean"} | dict(pooling), *modules)
    write("sentence_bert_config.json", dict(transformer))
    write("config_sentence_transformers.json", about)
    return "model.backbone=model model.head=none train.steps=1 train.lr=0 eval.metrics=[] out=run"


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
    expected = embedded()
    np.testing.assert_allclose(exported().encode(TEXTS), unit(expected) if case == "dense" else expected, atol=1e-5)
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


PROMPTS = {"query": "@ big ", "document": "# "}
EVERY_POOLING = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
RETRIEVERS = {
    "special tokens in a prompt": {"prompts": {"query": "[MASK] @ ", "document": "[SEP] "}},
    "prompts left out of pooling": {
        "prompts": PROMPTS,
        "pooling": {"include_prompt": False, "pooling_mode": EVERY_POOLING},
    },
    "lengths": {"transformer": {"query_length": 5, "document_length": 9, "max_seq_length": 7}},
    "one length": {"transformer": {"max_seq_length": 7}},
    "truncated": {"truncate_dim": 6},
    "normalised": {"modules": ["Normalize"], "similarity_fn_name": "dot"},
    "normalised and truncated": {"modules": ["Dense", "Normalize"], "truncate_dim": 3},
    "default prompt": {"prompts": PROMPTS, "default_prompt_name": "document"},
}


@pytest.mark.parametrize("case", RETRIEVERS)
def test_a_run_and_its_export_embed_as_the_model_that_they_start_from(case, data, caplog):
    run(write_questions(data), publish(data, **RETRIEVERS[case]))
    assert "nothing is compared" not in caplog.text
    original, export = SentenceTransformer("model", device="cpu"), exported()
    scaled = unit if "normalised" in case else np.asarray
    np.testing.assert_allclose(scaled(embedded()), scaled(original.encode_query(TEXTS)), atol=1e-5)
    np.testing.assert_allclose(scaled(embedded_passages()), scaled(original.encode_document(TEXTS)), atol=1e-5)
    for method in ("encode", "encode_query", "encode_document"):
        np.testing.assert_allclose(getattr(export, method)(TEXTS), getattr(original, method)(TEXTS), atol=1e-5)


def test_a_users_prefix_is_left_out_of_pooling_where_the_model_says_so(data):
    run(write_questions(data), publish(data, {"include_prompt": False}), "data.query_prefix=@#")
    expected = SentenceTransformer("model", device="cpu").encode(TEXTS, prompt="@#")
    np.testing.assert_allclose(embedded(), expected, atol=1e-5)
    np.testing.assert_allclose(exported().encode_query(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize("prompted", [False, True])
def test_the_default_prompt_is_added_once_and_stays_in_the_export(prompted, data):
    start = publish(data, prompts={"topic": "big @ "}, default_prompt_name="topic")
    run(recipe_words("simcse", data), start, f"data.prompted={prompted}")
    original = SentenceTransformer("model", device="cpu")
    np.testing.assert_allclose(embedded(), original.encode(TEXTS, prompt="" if prompted else None), atol=1e-5)
    np.testing.assert_allclose(exported().encode(TEXTS), original.encode(TEXTS), atol=1e-5)


def test_a_head_on_truncated_features_is_exported(data):
    run(write_questions(data), publish(data, truncate_dim=6), "model.head=linear model.dim=9")
    np.testing.assert_allclose(exported().encode_query(TEXTS), embedded(), atol=1e-5)


def test_a_model_of_dot_products_is_not_scored_by_cosines(data, capsys):
    layers = write_questions(data), publish(data, similarity_fn_name="dot")
    assert "Set method.similarity=dot" in refused(capsys, "train", *words(*layers))
    trainer(*layers, "model.head=linear")
    run(*layers, "method.similarity=dot")
    assert exported().similarity_fn_name == "dot"
    write("config_sentence_transformers.json", {"similarity_fn_name": "manhattan"})
    assert "by manhattan similarity" in refused(capsys, "train", *words(*layers, "method.similarity=dot out=other"))


def test_a_chat_template_is_refused_where_the_library_would_apply_it(data, capsys):
    shutil.copytree(data / "bert", "chat")
    Path("chat/chat_template.jinja").write_text("{% for message in messages %}@ {{ message.content }} #{% endfor %}")
    SentenceTransformer("chat", device="cpu").save("model", create_model_card=False)
    layers = recipe_words("simcse", data), "train.steps=1 eval.metrics=[]"
    assert "has a chat template" in refused(capsys, "train", *words(*layers, "model.backbone=model"))
    run(*layers, "model.backbone=chat out=run")  # a plain model, whose export must not take the template up
    np.testing.assert_allclose(exported().encode(TEXTS), embedded(), atol=1e-5)


def test_the_library_decides_on_settings_that_we_do_not_know(data, capsys, monkeypatch):
    no_special_tokens = {"processing_kwargs": {"text": {"add_special_tokens": False}}}
    layers = recipe_words("simcse", data), publish(data, transformer=no_special_tokens)
    assert "other embeddings in moco" in refused(capsys, "train", *words(*layers))
    write("sentence_bert_config.json", {"processing_kwargs": {"text": {"add_special_tokens": True}}})
    run(*layers)
    monkeypatch.setattr(sentence_folder, "find_spec", lambda name: None)
    assert "Install sentence-transformers" in refused(capsys, "train", *words(*layers, "out=other"))
    assert embedded().shape == (3, 16)  # a stored run asks nothing


def test_a_run_that_predates_these_rules_keeps_its_inputs_and_exports_them(data):
    run(recipe_words("simcse", data), publish(data, modules=["Normalize"]))
    new, state = embedded(), torch.load("run/checkpoint.pt")
    for name in ("prompt", "pools_prefix", "limits", "truncate_dim", "split_special_tokens"):
        del state["inputs"][0][name]
    torch.save(state, "run/checkpoint.pt")
    write("sentence_bert_config.json", {"max_seq_length": 5, "modality_config": {"message": {}}})
    assert load_trained(Path("run"), {}).inputs[0].split_special_tokens
    old = embedded()
    assert np.isclose(old, new, atol=1e-6).all(1).tolist() == [True, True, False]  # the third spells [SEP]
    np.testing.assert_allclose(exported().encode(TEXTS), unit(old), atol=1e-5)
