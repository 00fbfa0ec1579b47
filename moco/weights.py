"""Backbone weights from a run, an export or an official MoCo checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from moco import checkpoint
from moco.errors import MocoError
from moco.tracking.folder import RunFolder

_OFFICIAL = ("module.encoder_q.", "encoder_q.", "module.base_encoder.")


def under(state: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in state.items() if str(key).startswith(prefix)}


def stock_model(backbone: nn.Module) -> nn.Module:
    """The model as its own library builds it: a text backbone wraps one."""
    return backbone.get_submodule("model") if hasattr(backbone, "pooling") else backbone


def read_export(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise MocoError(f"{path} cannot be read as safetensors: {error}") from error


def read_backbone(path: Path) -> dict[str, Tensor]:
    if path.suffix.lower() == ".safetensors":
        return read_export(path)[0]
    state = checkpoint.read_tensors(RunFolder(path).checkpoint if path.is_dir() else path)
    if "method" in state:
        own = under(state["method"], "encoder.towers.0.backbone.")
        return under(own, "model.") or own
    for prefix in _OFFICIAL:
        if found := under(state.get("state_dict", state), prefix):
            return {key: value for key, value in found.items() if not key.startswith(("fc.", "head."))}
    raise MocoError(f"{path} holds no query encoder: no tensor is named {_OFFICIAL[0]}*.")


def load_exactly(model: nn.Module, weights: Mapping[str, Tensor], origin: Path) -> None:
    """Load every tensor, or name those that are missing or do not fit."""
    own = model.state_dict()
    problems = {
        "missing": [key for key in own if key not in weights and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in weights if key not in own],
        "of another shape": [key for key in own if key in weights and own[key].shape != weights[key].shape],
    }
    if any(problems.values()):
        listed = [f"{len(keys)} {kind} ({', '.join(keys[:4])})" for kind, keys in problems.items() if keys]
        raise MocoError(f"{origin} does not fit model.backbone: {'; '.join(listed)}.")
    model.load_state_dict(own | dict(weights))
