"""What starting weights bring to a new run: their preprocessing and pooling. Settings that the user gives win.

The result goes into the description of each input, which is saved. Nothing here is asked again of a stored run.
"""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from moco.config.registry import find
from moco.config.schema import Config
from moco.data.source import Spec
from moco.errors import MocoError
from moco.models.sentence_layout import Layout, read_layout
from moco.models.timm_models import published_settings
from moco.runs.weights import read_weights
from moco.system.pretrained import from_pretrained

log = logging.getLogger("moco")
_BROUGHT = ("mean", "std", "centre_crop", "squash", "interpolation", "range")


def _image_preprocessing(config: Config) -> Spec:
    model = config.model
    if model.weights:
        spec = read_weights(Path(model.weights)).spec
        if spec:
            return spec if spec["kind"] == "image" else {}
        log.warning("%s names no preprocessing. Set data.mean and data.std if it needs its own.", model.weights)
    if not model.pretrained or find("model.backbone", model.backbone):
        return {}
    published = published_settings(model.backbone)
    return {key: published[key] for key in ("mean", "std", "interpolation")} | {
        "centre_crop": min(1.0, published["crop_pct"]),
        "squash": published["crop_mode"] != "center",  # also for the few that pad: both keep the whole image
    }


def with_preprocessing(config: Config, like: Spec | None) -> Config:
    """The settings to read the data with."""
    if like is not None or config.data_part.traits.input != "image":
        return config
    spec = _image_preprocessing(config)
    brought = {key: spec[key] for key in _BROUGHT if spec.get(key) and getattr(config.data, key) is None}
    for key in brought.keys() & {"mean", "std"}:  # timm sums a first layer's colours for a grey image
        values = list(map(float, brought[key]))
        brought[key] = [float(np.mean(values))] if config.data_part.traits.grey else values
    if brought.get("interpolation", "bilinear") not in ("bilinear", "bicubic"):
        raise MocoError(f"The weights ask for {brought['interpolation']} resizing. Set data.interpolation to another.")
    if brought:
        log.info("From the weights: %s", " ".join(f"data.{key}={value}" for key, value in brought.items()))
    return config.model_copy(update={"data": config.data.model_copy(update=brought)})


def _require_fitting_texts(name: str, layout: Layout, prompted: bool) -> None:
    if layout.prompts and not layout.pools_prompt:
        raise MocoError(f"The text model {name} leaves its prompts out of pooling, which moco cannot do.")
    if layout.prompts and not prompted:
        listed = "; ".join(f"{use}: {prompt!r}" for use, prompt in layout.prompts.items())
        raise MocoError(
            f"The text model {name} expects a prompt before each text ({listed}). "
            "Write the right one into each of your texts, and set data.prompted=true."
        )
    if layout.lower_case and (split := from_pretrained("AutoTokenizer", name).tokenize)("The") != split("the"):
        raise MocoError(f"The text model {name} lower-cases texts outside its tokeniser, which moco cannot do.")


def _pooling(config: Config, spec: Spec, side: int, fresh: bool) -> dict[str, Any]:
    model = config.model
    name = model.text_backbone if side else model.backbone
    layout = read_layout(name)
    if fresh:
        _require_fitting_texts(name, layout, config.data.prompted or any(spec.get("prefixes", {}).values()))
    if spec["entities"]:
        return {}
    pooling, dense = layout.pooling, list(layout.dense.values())
    if model.weights and not side and (start := read_weights(Path(model.weights))).spec:
        chosen = start.model.get("pooling", "auto")  # a format-1 run has it here alone
        pooling, dense = (
            start.spec.get("pooling", pooling if chosen == "auto" else [chosen]),
            start.spec.get("dense", []),
        )
    pooling = pooling if model.pooling == "auto" else [model.pooling]
    if fresh:
        log.info("%s pools by %s%s.", name, " and ".join(pooling), ", then applies its dense layers" * bool(dense))
    return {"pooling": pooling, "dense": dense}


def with_pooling(config: Config, inputs: list[Spec], like: Spec | None) -> list[Spec]:
    """A source's inputs, with what follows the transformer in each text tower. Format-1 runs describe none of it."""

    def added(side: int, spec: Spec) -> dict[str, Any]:
        if spec["kind"] != "text":
            return {}
        if like and not side:
            return {key: like[key] for key in ("pooling", "dense") if key in like}
        return _pooling(config, spec, side, not like) if not like or "interpolation" in like else {}

    return [spec | added(side, spec) for side, spec in enumerate(inputs)]
