"""Text models load whole, with their pooling and dense layers, or are refused at the start."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from moco import load_backbone
from moco.commands.main import main
from moco.config import recipes
from moco.config.identity import differences
from moco.models.text import TextBackbone
from moco.runs.trained import load_trained
from tests.fixtures import recipe_words, tokens_of
from tests.helpers import config, refused, run, trainer, words

TEXTS = ["the big cat sees a small bird", "a dog"]
DENSE = {"linear.weight": torch.linspace(-1, 1, 64).view(4, 16), "linear.bias": torch.ones(4)}


@pytest.fixture
def layers(data):
    shutil.copytree(data / "bert", "model")
    Path("texts.txt").write_text("\n".join(TEXTS))
    return recipe_words("simcse", data), "model.backbone=model train.steps=1 train.lr=0 eval.metrics=[] out=run"


def write(path, content):
    Path("model", path).parent.mkdir(exist_ok=True)
    Path("model", path).write_text(json.dumps(content))


def sentence_model(pooling, *more):
    kinds = ["Transformer", "Pooling", *more]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    types = [kind if "." in kind else f"sentence_transformers.models.{kind}" for kind in kinds]
    write("modules.json", [{"name": str(i), "path": paths[i], "type": kind} for i, kind in enumerate(types)])
    write("1_Pooling/config.json", {"word_embedding_dimension": 16} | pooling)
    write("2_Dense/config.json", {"in_features": 16, "out_features": 4, "activation_function": "torch.nn.Tanh"})
    save_file(DENSE, "model/2_Dense/model.safetensors")


def states(model):
    """Of each text alone, so without padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    return [model.eval()(torch.tensor([tokenizer(text)["input_ids"]])).last_hidden_state[0].detach() for text in TEXTS]


def embedded(path):
    Path("out.npz").unlink(missing_ok=True)
    assert main(["embed", path, "texts.txt", "out.npz"]) == 0
    return torch.from_numpy(np.load("out.npz")["features"])


def test_tensors_under_other_names_are_refused_and_named(layers, capsys):
    tensors = load_file("model/model.safetensors")
    renamed = {key.replace("encoder.layer", "blocks"): value.clone() for key, value in tensors.items()}
    save_file(renamed, "model/model.safetensors", {"format": "pt"})
    message = refused(capsys, "train", *words(*layers))
    assert "16 tensors (encoder.layer.0.attention" in message and "blocks.0.attention" in message


@pytest.mark.parametrize(("file", "cause"), [("tokenizer*", "no tokeniser"), ("*.safetensors", "could not be loaded")])
def test_a_folder_that_lacks_a_part_is_refused(layers, file, cause, capsys):
    for path in Path("model").glob(file):
        path.unlink()
    assert cause in refused(capsys, "train", *words(*layers))


def encoder_decoder(kind):
    sizes = {"d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    if kind != "T5":
        parts = ("layers", 1), ("attention_heads", 1), ("ffn_dim", 8)
        sizes = {f"{side}_{part}": value for side in ("encoder", "decoder") for part, value in parts}
    model = getattr(transformers, f"{kind}Model")(
        getattr(transformers, f"{kind}Config")(vocab_size=20, d_model=8, **sizes)
    )
    model.save_pretrained("model")
    return model


@pytest.mark.parametrize("kind", ["T5", "Bart"])
def test_t5_and_bart_train_and_export(kind, layers):
    stock = encoder_decoder(kind)
    expected = states(stock.encoder if kind == "T5" else stock)
    run(*layers)
    assert main(["export", "run", "out.safetensors"]) == 0
    torch.testing.assert_close(states(load_backbone("out.safetensors")), expected)
    torch.testing.assert_close(embedded("out.safetensors"), torch.stack([one.mean(0) for one in expected]))


def test_a_model_that_needs_more_than_a_text_is_refused(layers, capsys):
    encoder_decoder("Pegasus")
    assert "cannot encode a text on its own" in refused(capsys, "train", *words(*layers))


def test_a_sentence_model_keeps_its_pooling_and_dense_layer_in_runs_exports_and_warm_starts(layers):
    sentence_model({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "Dense", "Normalize")
    first = torch.stack([one[0] for one in states(transformers.AutoModel.from_pretrained("model"))])
    expected = torch.tanh(first @ DENSE["linear.weight"].T + 1)
    run(*layers)
    assert main(["export", "run", "out.safetensors"]) == 0
    Path("model/modules.json").unlink()
    run(*layers, "model.weights=out.safetensors out=warm")
    for path in ("run", "out.safetensors", "warm"):
        torch.testing.assert_close(embedded(path), expected)
    torch.testing.assert_close(load_backbone("out.safetensors").after_pooling(first), expected)


def test_every_pooling_leaves_padding_out(layers):
    def weighted(one):
        weights = torch.arange(1.0, len(one) + 1)
        return weights @ one / weights.sum()

    backbone = TextBackbone("model", True, ["max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]).eval()
    alone = states(backbone.model)
    expected = [torch.cat([one.amax(0), one.sum(0) / len(one) ** 0.5, weighted(one), one[-1]]) for one in alone]
    torch.testing.assert_close(backbone(tokens_of(TEXTS, "model", 32)(np.arange(2))), torch.stack(expected))


def test_the_users_pooling_wins_and_a_format_one_run_keeps_its_own(layers):
    sentence_model({"pooling_mode": "lasttoken"})
    assert trainer(*layers).learner.planner.source.inputs[0].pooling == ["lasttoken"]
    run(*layers, "model.pooling=mean")
    expected, state = embedded("run"), torch.load("run/checkpoint.pt")
    assert state["inputs"][0].pop("pooling") == ["mean"] and state["inputs"][0].pop("dense") == []
    torch.save(state, "run/checkpoint.pt")
    assert load_trained(Path("run"), {}).encoder.tower(0).backbone.pooling == ["mean"]
    run(*layers, "model.weights=run out=warm")
    torch.testing.assert_close(embedded("warm"), expected)


def test_the_pooling_that_format_one_wrote_by_default_is_no_other_experiment():
    assert not differences(config("model.pooling=mean"), config())
    assert differences(config("model.pooling=cls"), config())


def test_prompts_and_unknown_modules_are_refused_at_the_start(layers, capsys):
    sentence_model({"pooling_mode": "mean"})
    write("config_sentence_transformers.json", {"prompts": {"query": "query: ", "document": ""}})
    assert "(query: 'query: ')" in refused(capsys, "train", *words(*layers))
    trainer(*layers, "data.prompted=true")
    sentence_model({"pooling_mode": "mean"}, "LSTM")
    assert "the modules Transformer, Pooling, LSTM" in refused(capsys, "train", *words(*layers))
    sentence_model({"pooling_mode": "mean"}, "elsewhere.Dense")
    assert "Pooling, elsewhere.Dense" in refused(capsys, "train", *words(*layers))
    write("modules.json", {"no": "list"})
    assert "damaged" in refused(capsys, "train", *words(*layers))


def test_the_share_of_texts_that_are_cut_is_said(layers, caplog):
    tokens_of(["cat " * 6, "cat " * 7, "cat", "cat " * 50], "model", 8).lengths()  # and two special tokens each
    assert "2 of 4 texts (50%) are cut at 8 tokens, which data.max_tokens" in caplog.text
    assert tokens_of(["cat " * 600], "model", 8192).lengths() == [512] and "all that model reads" in caplog.text
    assert recipes.load("sbert", {"data.root": "."}).data.max_tokens >= 128


@pytest.mark.parametrize(("kind", "most"), [("roberta", 18), ("mpnet", 18), ("longformer", 18), ("bert", 20)])
def test_the_limit_is_what_the_positions_allow_where_the_tokeniser_states_none(kind, most, layers):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "attention_window": 4}
    transformers.AutoConfig.for_model(kind, vocab_size=20, max_position_embeddings=20, **sizes).save_pretrained("model")
    inputs = tokens_of(["cat " * 30], "model", 64)(np.arange(1))
    assert inputs.shape[1] == most and TextBackbone("model", False, ["mean"]).eval()(inputs).isfinite().all()
