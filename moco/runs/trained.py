"""A trained encoder, from a run folder, a checkpoint, an export or an official MoCo checkpoint."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from moco.config import recipes
from moco.config.parse import Settings, from_saved, settings_of, validate
from moco.config.registry import parts, require
from moco.config.schema import Config, Data
from moco.data.known import Known, asked
from moco.data.spec import ImageSpec, InputSpec, usual_centre_crop
from moco.errors import MocoError
from moco.models.encoder import Encoder
from moco.runs import checkpoint
from moco.runs.build import build_encoder, with_precision
from moco.runs.folder import RunFolder
from moco.runs.start import require_as_trained
from moco.runs.weights import Weights, description_in, load_exactly, official_weights, read_export, stock_model, under
from moco.system.device import choose_device

log = logging.getLogger("moco")
_FREE = ("data.", "columns.", "eval.", "train.device", "train.precision")
_FIXED_BY_TRAINING = tuple(
    f"data.{name}" for name in ("size", "mean", "std", "centre_crop", "squash", "interpolation", "window")
)
_ARCHIVES = ("*ubyte*", "FashionMNIST", "cifar-10*", "*meta")  # signs of a public set that has only been moved


@dataclass(frozen=True)
class Trained:
    config: Config
    known: Known  # its inputs, and for a run of ours what it read
    encoder: Encoder  # in evaluation mode
    device: torch.device
    step: int | None

    @property
    def inputs(self) -> list[InputSpec]:
        return list(self.known.inputs)


def _own(state: dict[str, Any], overrides: Settings) -> Settings:
    free = [*parts("data.name"), *parts("eval.metrics")]
    for key in overrides:
        if not key.startswith((*_FREE, *(f"{part.name}." for part in free))) or key in _FIXED_BY_TRAINING:
            raise MocoError(f"{key} was fixed by training. Only data.*, columns.*, eval.* and the device can change.")
    settings = from_saved(state["config"])
    if "data.root" in overrides or "data.name" in overrides:  # other data: the run's choices about its own lapse
        settings |= {
            "data.root": None,
            "data.limit": None,
            "data.stream": None,
            "data.corpus": None,
            "data.files": None,
        }
        folder = Path(overrides.get("data.root", ""))
        source = require("data.name", settings["data.name"]).traits
        if (
            source.input == "image"
            and source.root != "needed"
            and not any(any(folder.glob(pattern)) for pattern in _ARCHIVES)
        ):
            settings["data.name"] = "folder"
    if settings["train.precision"] != "fp32":  # the run's own may not suit this machine
        settings["train.precision"] = "auto"
    return settings | {"continual.tasks": None}


def _official(weights: Weights) -> Settings:
    """The recipe nearest to the code that wrote it, with the backbone alone."""
    recipe = "imagenet_v3" if weights.method == "moco_v3" else "imagenet_v2"
    settings = recipes.read(recipes.find(recipe)) | {"data.size": _official_input(weights).size, "model.head": "none"}
    if weights.model.get("small_stem"):
        settings["model.backbone"] = "resnet18"
    return settings | {f"model.{key}": value for key, value in weights.model.items()}


def _official_input(weights: Weights, data: Data | None = None) -> ImageSpec:
    """The file does not say how it was preprocessed, so the user may."""
    assert isinstance(weights.spec, ImageSpec)
    given = asked(data or Data(), ImageSpec.settings)
    given.setdefault("centre_crop", usual_centre_crop(given.get("size", weights.spec.size)))
    return replace(weights.spec, **given)


def load_trained(path: Path, overrides: Settings, defaults: Settings | None = None) -> Trained:
    """`overrides` are the user's, and `defaults` the command's."""
    file = RunFolder(path).checkpoint if path.is_dir() else path
    if file.suffix.lower() == ".safetensors":
        tensors, metadata = read_export(file)
        state, weights = description_in(metadata, file), Weights(tensors)
        if len(state["inputs"]) > 1:
            raise MocoError(f"{file} is one of two towers. Use the run folder instead.")
        settings = _own(state, overrides) | {"model.head": "none"}
    elif "method" in (state := checkpoint.read_tensors(file)):
        state = checkpoint.current(state, file)
        settings = _own(state, overrides)
        if path.is_dir() and not RunFolder(path).finished:
            log.warning("%s is unfinished. Using its checkpoint from step %d.", path, state["step"])
    else:
        weights, state = official_weights(state, file), {}
        root = None if "data.name" in overrides else str(file)  # it names no data of its own
        settings = _official(weights) | {"data.root": root}
    config = validate(settings | {"train.device": "auto"} | (defaults or {}) | overrides)
    if config.eval.layer == "head" and "method" not in state:
        if "eval.layer" in overrides:
            raise MocoError(f"eval.layer=head: only the backbone of {path} can be loaded.")
        config = validate(settings_of(config) | {"eval.layer": "backbone"})
    for part in config.foreign_parts:
        then = state.get("config", {}).get("parts", {}).get(part.label, {}).get("digest", part.digest)
        if part.kind == "backbone" and part.name != "given" and then.split()[-1] != part.digest:
            log.warning("The source of %s has changed since %s was trained, and its features may have too.", part, path)
    device = choose_device(config.train.device)
    config = with_precision(config, device)
    if state:  # a checkpoint that lies in its run's folder has the run's manifest
        known = Known.from_saved(state, file.parent if "method" in state else None)
    else:
        known = Known([_official_input(weights, config.data)])
    inputs = list(known.inputs)
    encoder = build_encoder(config, inputs, device, initialise=False)
    if "method" in state:
        load_exactly(encoder, under(state["method"], "encoder."), file)
    else:
        require_as_trained(weights, config.model, inputs[0], file)
        load_exactly(stock_model(encoder.tower(0).backbone), weights.tensors, file)
    return Trained(config, known, encoder.eval(), device, state.get("step"))
