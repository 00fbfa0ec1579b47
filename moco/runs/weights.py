"""Backbone weights from a run, an export or an official MoCo checkpoint, with what they were trained as."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from moco.data.spec import IMAGENET, ImageSpec, InputSpec, spec_from
from moco.errors import MocoError
from moco.models.text import TextBackbone
from moco.models.vit import VITS, with_fitting_positions
from moco.runs import checkpoint
from moco.runs.folder import RunFolder
from moco.runs.migrations import with_explicit_data
from moco.system.formats import check_format

_OFFICIAL = {
    "module.encoder_q.": "moco",
    "encoder_q.": "moco",
    "module.base_encoder.": "moco_v3",
    "base_encoder.": "moco_v3",
}
_PHOTOGRAPHS = ImageSpec(channels=3, size=224, centre_crop=0.875, mean=IMAGENET["mean"], std=IMAGENET["std"])
# The CIFAR demo keeps a ResNet's parts in a list.
_DEMO_PARTS = {"0": "conv1", "1": "bn1", "3": "layer1", "4": "layer2", "5": "layer3", "6": "layer4", "9": "fc"}
_DEMO = ImageSpec(channels=3, size=32, mean=[0.4914, 0.4822, 0.4465], std=[0.2023, 0.1994, 0.2010])


@dataclass(frozen=True)
class Weights:
    """A bare safetensors file has tensors alone."""

    tensors: dict[str, Tensor]
    model: dict[str, Any] = field(default_factory=dict)  # the `model.*` settings that the file gives
    spec: InputSpec | None = None  # of the input that they were trained on
    method: str | None = None


def under(state: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in state.items() if str(key).startswith(prefix)}


def stock_model(backbone: nn.Module) -> nn.Module:
    """The model as its own library builds it: a text backbone wraps one."""
    return backbone.model if isinstance(backbone, TextBackbone) else backbone


def read_export(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise MocoError(f"{path} cannot be read as safetensors: {error}") from error


def description_in(metadata: Mapping[str, str], path: Path) -> dict[str, Any]:
    """What `moco export` recorded with the weights."""
    try:
        description = dict(json.loads(metadata.get("moco", "{}")))
    except (ValueError, TypeError) as error:
        raise MocoError(f"{path} has a damaged description: {error}") from error
    check_format(description, path)
    return with_explicit_data(description)


def _described(tensors: dict[str, Tensor], description: dict[str, Any]) -> Weights:
    config, side = description["config"], description.get("side", 0)
    return Weights(tensors, config["model"], spec_from(description["inputs"][side]), config["method"]["name"])


def _official_backbone(tensors: dict[str, Tensor], arch: Any) -> dict[str, Any]:
    """A ViT's number of heads shows in no tensor, but its width and stem tell which of the four it is."""
    if "cls_token" in tensors:
        shape = tensors["cls_token"].shape[-1], 12 if "patch_embed.proj.weight" in tensors else 11
        return {"backbone": next((name for name in VITS if VITS[name] == shape), str(arch))}
    return {"backbone": str(arch)} if arch else {}


def official_weights(state: dict[str, Any], path: Path) -> Weights:
    for prefix, method in _OFFICIAL.items():
        found = under(state.get("state_dict", state), prefix)
        if not found:
            continue
        model, spec = _official_backbone(found, state.get("arch")), _PHOTOGRAPHS
        demo = under(found, "net.")
        if demo:
            parts = ((key.partition("."), value) for key, value in demo.items())
            found = {f"{_DEMO_PARTS.get(part, part)}.{rest}": value for (part, _, rest), value in parts}
            model, spec = {"small_stem": True} | model, _DEMO
        tensors = {key: value for key, value in found.items() if not key.startswith(("fc.", "head."))}
        return Weights(tensors, model, spec, method)
    raise MocoError(f"{path} holds no query encoder: no tensor is named module.encoder_q.* or module.base_encoder.*.")


def read_weights(path: Path) -> Weights:
    if path.suffix.lower() == ".safetensors":
        tensors, metadata = read_export(path)
        return _described(tensors, description_in(metadata, path)) if "moco" in metadata else Weights(tensors)
    state = checkpoint.read_tensors(RunFolder(path).checkpoint if path.is_dir() else path)
    if "method" not in state:
        return official_weights(state, path)
    check_format(state, path)
    own = under(state["method"], "encoder.towers.0.backbone.")
    return _described(under(own, "model.") if state["inputs"][0]["kind"] == "text" else own, with_explicit_data(state))


def load_exactly(model: nn.Module, weights: Mapping[str, Tensor], origin: Path) -> None:
    """Load every tensor, or name those that are missing or do not fit. A ViT's positions follow its image size."""
    own, weights = model.state_dict(), with_fitting_positions(weights, model)
    problems = {
        "missing": [key for key in own if key not in weights and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in weights if key not in own],
        "of another shape": [key for key in own if key in weights and own[key].shape != weights[key].shape],
    }
    if any(problems.values()):
        listed = [f"{len(keys)} {kind} ({', '.join(keys[:4])})" for kind, keys in problems.items() if keys]
        raise MocoError(f"{origin} does not fit model.backbone: {'; '.join(listed)}.")
    model.load_state_dict(own | dict(weights))
