"""What a sentence-transformers folder puts after its transformer, read from its JSON files alone."""

import json
from dataclasses import dataclass, field
from typing import Any

from moco.errors import MocoError
from moco.models.pooling import ACTIVATIONS, POOLINGS
from moco.system.pretrained import model_file

# Older folders have a flag for each mode. Their results are joined in this order.
FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


@dataclass
class Layout:
    pooling: list[str] = field(default_factory=lambda: ["mean"])
    dense: dict[str, dict[str, Any]] = field(default_factory=dict)  # by the folder of its weights
    prompts: dict[str, str] = field(default_factory=dict)
    pools_prompt: bool = True
    lower_case: bool = False

    @property
    def prefixes(self) -> dict[str, str]:
        """The prompts that sentence-transformers takes for `encode_query` and `encode_document`."""
        passage = next((self.prompts[use] for use in ("document", "passage", "corpus") if use in self.prompts), "")
        return {"query": self.prompts.get("query", ""), "passage": passage}


def _json(name: str, file: str) -> Any:
    path = model_file(name, file)
    return None if path is None else json.loads(path.read_bytes())


def _dense(settings: dict[str, Any]) -> dict[str, Any]:
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ACTIVATIONS:
        raise NotImplementedError(f"the activation {activation}")
    if settings.get("use_residual") or settings.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise NotImplementedError("a dense layer with a residual, or on single tokens")
    sizes = {key: int(settings[key]) for key in ("in_features", "out_features")}
    return sizes | {"bias": bool(settings.get("bias", True)), "activation": activation}


def _read(name: str) -> Layout:
    if (modules := _json(name, "modules.json")) is None:
        return Layout()
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    used = kinds[:-1] if kinds[-1] == "Normalize" else kinds  # a last normalisation changes no cosine
    if used[:2] != ["Transformer", "Pooling"] or set(used[2:]) - {"Dense"}:
        raise NotImplementedError(f"the modules {', '.join(kinds)}")
    folders = [module["path"] for module in modules[1 : len(used)]]
    pooling, *dense = settings = [_json(name, f"{folder}/config.json") for folder in folders]
    if None in settings:
        raise ValueError(f"{folders[settings.index(None)]}/config.json is missing")
    modes = pooling.get("pooling_mode") or [mode for flag, mode in FLAGS.items() if pooling.get(f"pooling_mode_{flag}")]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if unknown := set(modes) - POOLINGS.keys():
        raise NotImplementedError(f"the pooling {min(unknown)}")
    prompts = (_json(name, "config_sentence_transformers.json") or {}).get("prompts") or {}
    return Layout(
        modes,
        dict(zip(folders[1:], map(_dense, dense))),
        {use: prompt for use, prompt in prompts.items() if prompt},
        pooling.get("include_prompt", True),
        (_json(name, "sentence_bert_config.json") or {}).get("do_lower_case", False),
    )


def read_layout(name: str) -> Layout:
    """Any other text model has mean pooling and nothing else."""
    try:
        return _read(name)
    except NotImplementedError as error:
        raise MocoError(f"The text model {name} has {error}, which moco cannot run. Choose another model.") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise MocoError(f"The text model {name} has damaged sentence-transformers settings: {error}") from error
