"""A text tower as a folder that sentence-transformers loads, in the layout of the published models."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from moco.errors import MocoError
from moco.models.pooling import Dense
from moco.models.sentence_layout import FLAGS
from moco.models.text import TextBackbone
from moco.system.pretrained import silenced

Layer = tuple[nn.Linear, nn.Module]  # with its activation


def _write(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2))


def _layers(head: nn.Module) -> Iterator[Layer]:
    """A head in evaluation mode, with each BatchNorm folded into the linear layer before it."""
    waiting = list(head.children())
    while waiting:
        linear: Any = waiting.pop(0)
        if waiting and hasattr(norm := waiting[0], "running_var"):
            gain = (norm.running_var + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)  # type: ignore[operator]
            linear.weight = nn.Parameter(linear.weight * gain[:, None])
            linear.bias = nn.Parameter((0 if norm.bias is None else norm.bias) - norm.running_mean * gain)  # type: ignore[operator]
            waiting.pop(0)
        yield linear, waiting.pop(0) if waiting else nn.Identity()


def _pooling(modes: list[str], width: int) -> dict[str, Any]:
    if modes != [mode for mode in FLAGS.values() if mode in modes]:  # an order that flags cannot say
        return {"word_embedding_dimension": width, "pooling_mode": modes}
    return {"word_embedding_dimension": width} | {f"pooling_mode_{flag}": mode in modes for flag, mode in FLAGS.items()}


def _write_dense(folder: Path, linear: nn.Linear, activation: nn.Module) -> None:
    settings = {"in_features": linear.in_features, "out_features": linear.out_features, "bias": linear.bias is not None}
    kind = type(activation)
    _write(folder / "config.json", settings | {"activation_function": f"{kind.__module__}.{kind.__name__}"})
    save_file({f"linear.{name}": value for name, value in linear.state_dict().items()}, folder / "model.safetensors")


@torch.no_grad()
def write_sentence_folder(
    folder: Path,
    backbone: TextBackbone,
    head: nn.Module,
    tokenizer: Any,
    max_tokens: int,
    prefixes: dict[str, str],
    similarity: str,
) -> None:
    """Takes the backbone and the head apart."""
    if backbone.pooling == ["entities"]:
        raise MocoError("sentence-transformers cannot pool entities. Export this run to a name ending in .safetensors.")
    model = backbone.model
    own: list[Dense] = list(getattr(model, "after_pooling", ()))
    if own:
        del model.after_pooling
    # As in training: a text that spells a special token is only text, and padding follows it.
    tokenizer.init_kwargs |= {"split_special_tokens": True, "padding_side": "right"}
    tokenizer.split_special_tokens, tokenizer.padding_side = True, "right"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.all_special_tokens[0]
    with silenced():
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    _write(folder / "sentence_bert_config.json", {"max_seq_length": max_tokens, "do_lower_case": False})
    _write(folder / "1_Pooling/config.json", _pooling(backbone.pooling, model.config.hidden_size))
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    for layer in (*((dense.linear, dense.activation) for dense in own), *_layers(head)):
        modules.append(("Dense", f"{len(modules)}_Dense"))
        _write_dense(folder / modules[-1][1], *layer)
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(modules)
    ]
    _write(folder / "modules.json", listed)
    prompts = {"query": prefixes.get("query", ""), "document": prefixes.get("passage", "")}
    _write(folder / "config_sentence_transformers.json", {"prompts": prompts, "similarity_fn_name": similarity})
