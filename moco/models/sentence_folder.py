"""The folders of sentence-transformers: what one declares, a check against the library, and writing our own."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from moco.data.sources.tokens import Tokenizer, load_tokenizer
from moco.data.spec import TextSpec, Use
from moco.errors import MocoError, first_line
from moco.models.text import ACTIVATIONS, POOLINGS, TextBackbone
from moco.system.pretrained import model_json, silenced
from moco.system.seeding import seeded

log = logging.getLogger("moco")
# Older folders have a flag for each mode. Their results are joined in this order.
_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_LIMITS: dict[Use, str] = {"text": "max_seq_length", "query": "query_length", "passage": "document_length"}
_PASSAGE_PROMPTS = ("document", "passage", "corpus")
# Settings of the Transformer module, at the values with which it does what `TextBackbone` does.
_USUAL = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_PROBES = ["A cat.", " Où est the Big Dog's  bowl?\n", "the small bird sees a red cat " * 20]


@dataclass
class Layout:
    """What a folder declares. The defaults are those of a model that is not of sentence-transformers."""

    declared: bool = False
    pooling: list[str] = field(default_factory=lambda: ["mean"])
    dense: dict[str, dict[str, Any]] = field(default_factory=dict)  # by the folder of its weights
    normalises: bool = False
    truncate_dim: int | None = None
    similarity: str = "cosine"
    prompts: dict[str, str] = field(default_factory=dict)  # those that are not empty
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    limits: dict[str, int] = field(default_factory=dict)
    lower_case: bool = False
    unsupported: list[str] = field(default_factory=list)  # what we know that we cannot run
    unknown: list[str] = field(default_factory=list)  # settings whose effect only the library can tell

    def prefix(self, use: Use) -> str:
        names = _PASSAGE_PROMPTS if use == "passage" else ["query" if use == "query" else self.default_prompt_name]
        return next((self.prompts[name] for name in names if name in self.prompts), "")


def _read_dense(settings: dict[str, Any], layout: Layout) -> dict[str, Any]:
    path = settings.get("activation_function", "torch.nn.Tanh")
    activation = path.rpartition(".")[2]
    if activation not in ACTIVATIONS or not path.startswith("torch.nn."):
        layout.unsupported.append(f"the activation {path}")
    if settings.get("use_residual") or settings.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        layout.unsupported.append("a dense layer with a residual, or on single tokens")
    sizes = {key: int(settings[key]) for key in ("in_features", "out_features")}
    return sizes | {"bias": bool(settings.get("bias", True)), "activation": activation}


def _read_modules(name: str, modules: list[dict[str, Any]], layout: Layout) -> None:
    """A class from elsewhere keeps its full name, and so is refused before the library could import it."""
    types = [module["type"] for module in modules]
    kinds = [path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path for path in types]
    layout.normalises = kinds[-1] == "Normalize"
    used = kinds[:-1] if layout.normalises else kinds
    if used[:2] != ["Transformer", "Pooling"] or set(used[2:]) - {"Dense"}:
        layout.unsupported.append(f"the modules {', '.join(kinds)}")
        return
    settings = {module["path"]: model_json(name, f"{module['path']}/config.json") for module in modules[1 : len(used)]}
    for folder, own in settings.items():
        if own is None:
            raise ValueError(f"{folder}/config.json is missing")
    pooling = settings.pop(modules[1]["path"])
    flagged = [mode for flag, mode in _FLAGS.items() if pooling.get(f"pooling_mode_{flag}")]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    layout.pooling = [modes] if isinstance(modes, str) else modes
    layout.unsupported += [f"the pooling {mode}" for mode in layout.pooling if mode not in POOLINGS]
    layout.pools_prompt = pooling.get("include_prompt", True)
    layout.dense = {folder: _read_dense(own, layout) for folder, own in settings.items()}


def _read_transformer(settings: dict[str, Any], layout: Layout) -> None:
    lengths = {use: settings.get(key) or settings.get(_LIMITS["text"]) for use, key in _LIMITS.items()}
    layout.limits = {use: int(length) for use, length in lengths.items() if length}
    layout.lower_case = settings.get("do_lower_case", False)
    if "message" in (settings.get("modality_config") or ()):
        layout.unsupported.append("a chat template")
    known = (*_LIMITS.values(), "do_lower_case", "unpad_inputs")
    layout.unknown = [key for key, value in settings.items() if value and key not in known and value != _USUAL.get(key)]


def read_layout(name: str) -> Layout:
    """From the JSON files alone, without importing the library."""
    modules = model_json(name, "modules.json")
    if modules is None:
        return Layout()
    try:
        about = model_json(name, "config_sentence_transformers.json") or {}
        layout = Layout(
            declared=True,
            truncate_dim=int(about.get("truncate_dim") or 0) or None,
            similarity=about.get("similarity_fn_name") or "cosine",
            prompts={use: str(prompt) for use, prompt in (about.get("prompts") or {}).items() if prompt},
            default_prompt_name=about.get("default_prompt_name"),
        )
        _read_modules(name, modules, layout)
        _read_transformer(model_json(name, "sentence_bert_config.json") or {}, layout)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise MocoError(f"The text model {name} has damaged sentence-transformers settings: {error}") from error
    return layout


def _library_embeddings(name: str, spec: TextSpec, uses: list[Use]) -> Tensor | None:
    """Of the probes, for each use in turn. None where the library is absent, or cannot run the model."""
    if not find_spec("sentence_transformers"):
        return None
    its_log = logging.getLogger("sentence_transformers")
    level = its_log.level
    its_log.setLevel(logging.ERROR)
    try:
        with silenced(), seeded(0):
            options = {"device": "cpu", "local_files_only": True, "model_kwargs": {"dtype": torch.float32}}
            model = import_module("sentence_transformers").SentenceTransformer(name, trust_remote_code=False, **options)
            encode = {"text": model.encode, "query": model.encode_query, "passage": model.encode_document}
            found = [encode[use](_PROBES, prompt=spec.prefix(use), show_progress_bar=False) for use in uses]
    except Exception as error:
        log.warning("sentence-transformers cannot run %s, so nothing is compared with it: %s", name, first_line(error))
        return None
    finally:
        its_log.setLevel(level)
    return torch.from_numpy(np.concatenate(found))


@torch.no_grad()
def require_as_library(backbone: TextBackbone, name: str, spec: TextSpec, layout: Layout) -> None:
    """Refuse published weights that embed a few texts otherwise than they do in sentence-transformers."""
    uses: list[Use] = ["text"] if spec.query_prefix is None else ["query", "passage"]
    comparable = layout.declared and spec.pooling == layout.pooling
    theirs = _library_embeddings(name, spec, uses) if comparable else None
    unknown = ", ".join(layout.unknown)
    if theirs is None:
        if unknown:
            raise MocoError(
                f"The text model {name} sets {unknown}, whose effect moco can only check against the library. "
                "Install sentence-transformers and keep the model's own pooling, or choose another model."
            )
        return
    tokenizer = Tokenizer(name, replace(spec, max_tokens=1024), torch.device("cpu"))  # only the model's limits cut
    rows, training = np.arange(len(_PROBES)), backbone.training
    batches = [tokenizer.encode(_PROBES, use) for use in uses]
    inputs = [tokens.padded(rows, tokens.lengths.max(), tokenizer.padding) for tokens in batches]
    ours = torch.cat([backbone.eval()(torch.from_numpy(batch)) for batch in inputs])
    backbone.train(training)
    if layout.normalises:
        ours, theirs = F.normalize(ours), F.normalize(theirs)
    if ours.shape != theirs.shape or ((ours - theirs).norm(dim=1) > 1e-3 * theirs.norm(dim=1)).any():
        cause = f" It sets {unknown}, which moco does not follow." if unknown else ""
        raise MocoError(
            f"The text model {name} gives other embeddings in moco than in sentence-transformers.{cause} "
            "Choose another model."
        )


def _write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2))


def _head_layers(head: nn.Module) -> Iterator[tuple[nn.Linear, nn.Module]]:
    """Each linear layer and its activation, with the BatchNorm between them folded in."""
    waiting: list[Any] = list(head.children())
    while waiting:
        linear = waiting.pop(0)
        if waiting and hasattr(waiting[0], "running_var"):
            norm = waiting.pop(0)
            scale = (norm.running_var + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
            linear.weight = nn.Parameter(linear.weight * scale[:, None])
            linear.bias = nn.Parameter((0 if norm.bias is None else norm.bias) - norm.running_mean * scale)
        yield linear, waiting.pop(0) if waiting else nn.Identity()


def _write_dense(folder: Path, linear: nn.Linear, activation: nn.Module) -> None:
    (outputs, inputs), kind = linear.weight.shape, type(activation)
    settings = {"in_features": inputs, "out_features": outputs, "bias": linear.bias is not None}
    _write_json(folder / "config.json", settings | {"activation_function": f"{kind.__module__}.{kind.__name__}"})
    save_file({f"linear.{name}": value for name, value in linear.state_dict().items()}, folder / "model.safetensors")


def _write_transformer(folder: Path, model: Any, name: str, spec: TextSpec) -> None:
    tokenizer, readable = load_tokenizer(name)
    as_trained: dict[str, Any] = {"padding_side": "right"}
    if spec.split_special_tokens:
        as_trained["split_special_tokens"] = True
    tokenizer.init_kwargs |= as_trained
    for key, value in as_trained.items():
        setattr(tokenizer, key, value)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.all_special_tokens[0]
    with silenced():
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    limits = {key: min(spec.limit(use), readable) for use, key in _LIMITS.items()}
    usual = limits["max_seq_length"]
    others = {key: limit for key, limit in limits.items() if limit != usual}  # which older releases do not take
    _write_json(folder / "sentence_bert_config.json", {"max_seq_length": usual, "do_lower_case": False} | others)


def _pooling_settings(spec: TextSpec, width: int) -> dict[str, Any]:
    settings: dict[str, Any] = {"word_embedding_dimension": width}
    if not spec.pools_prefix:
        settings["include_prompt"] = False
    if spec.pooling != [mode for mode in _FLAGS.values() if mode in spec.pooling]:  # an order that flags cannot say
        return settings | {"pooling_mode": spec.pooling}
    return settings | {f"pooling_mode_{flag}": mode in spec.pooling for flag, mode in _FLAGS.items()}


def _prompt_settings(spec: TextSpec, original: Layout, prompted: bool) -> dict[str, Any]:
    """The run's prefixes. Where its texts held the model's prompts, the folder adds those as the original does."""
    prompts = {"query": "", "document": original.prefix("passage")} | original.prompts
    default = original.default_prompt_name if original.prefix("text") else None
    if spec.query_prefix is not None:
        for key in prompts.keys() & {"query", *_PASSAGE_PROMPTS}:
            prefix = spec.prefix("query" if key == "query" else "passage")
            if prefix or not prompted:
                prompts[key] = prefix
    elif spec.prompt:
        default = default or "default"
        prompts[default] = spec.prompt
    elif not prompted:
        default = None
    return {"prompts": prompts, "default_prompt_name": default}


@torch.no_grad()
def write_sentence_folder(
    folder: Path, backbone: TextBackbone, head: nn.Module, name: str, spec: TextSpec, similarity: str, prompted: bool
) -> None:
    """A folder to use in place of the model `name`, which the run started from. It takes backbone and head apart."""
    if spec.pooling == ["entities"]:
        raise MocoError("sentence-transformers cannot pool entities. Export this run to a name ending in .safetensors.")
    model, original = backbone.model, read_layout(name)
    layers = [(dense.linear, dense.activation) for dense in getattr(model, "after_pooling", ())]
    if layers:
        del model.after_pooling
    about = _prompt_settings(spec, original, prompted) | {"similarity_fn_name": similarity}
    head_layers = list(_head_layers(head))
    if spec.truncate_dim and head_layers:  # the library truncates last, so the head gives the rest no weight instead
        width = layers[-1][0].out_features if layers else len(spec.pooling) * model.config.hidden_size
        first = head_layers[0][0]
        first.weight = nn.Parameter(F.pad(first.weight, (0, width - first.in_features)))
    elif spec.truncate_dim:
        about["truncate_dim"] = spec.truncate_dim
    _write_transformer(folder, model, name, spec)
    _write_json(folder / "1_Pooling/config.json", _pooling_settings(spec, model.config.hidden_size))
    kinds = ["Transformer", "Pooling"]
    for layer in (*layers, *head_layers):
        _write_dense(folder / f"{len(kinds)}_Dense", *layer)
        kinds.append("Dense")
    if original.normalises and similarity == "cosine":
        (folder / f"{len(kinds)}_Normalize").mkdir()
        kinds.append("Normalize")
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    modules = [
        {"idx": index, "name": str(index), "path": paths[index], "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    _write_json(folder / "modules.json", modules)
    _write_json(folder / "config_sentence_transformers.json", about)
