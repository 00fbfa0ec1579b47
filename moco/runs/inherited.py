"""What starting weights bring to a new run's inputs: their preprocessing, prefixes and pooling.

The result goes into each `InputSpec`, which is saved. Nothing here is asked again of a stored run.
"""

import logging
from pathlib import Path

import numpy as np

from moco.config.registry import find
from moco.config.schema import Config
from moco.data.known import Fields
from moco.data.spec import ImageSpec, InputSpec, TextSpec
from moco.errors import MocoError
from moco.models.backbones import published_preprocessing
from moco.models.sentence_layout import Layout, read_layout
from moco.runs.weights import read_weights
from moco.system.pretrained import from_pretrained

log = logging.getLogger("moco")
_PREPROCESSING = ("mean", "std", "centre_crop", "squash", "interpolation", "range")


def _announced(brought: Fields, given: Fields) -> Fields:
    taken = {name: value for name, value in brought.items() if value and name not in given}
    if taken:
        log.info("From the weights: %s", " ".join(f"data.{name}={value!r}" for name, value in taken.items()))
    return taken


def _for_images(config: Config, given: Fields) -> Fields:
    model, found = config.model, {}
    spec = read_weights(Path(model.weights)).spec if model.weights else None
    if isinstance(spec, ImageSpec):
        found = spec.as_dict()
    elif spec is None:
        if model.weights:
            log.warning("%s names no preprocessing. Set data.mean and data.std if it needs its own.", model.weights)
        if model.pretrained and not find("model.backbone", model.backbone):
            found = published_preprocessing(model.backbone)
    brought = {name: found.get(name) for name in _PREPROCESSING}
    for name in ("mean", "std") if found.get("mean") else ():  # timm sums a first layer's colours for a grey image
        values = list(map(float, found[name]))
        brought[name] = [float(np.mean(values))] if config.data_part.traits.grey and not config.data.rgb else values
    brought = _announced(brought, given)
    if brought.get("interpolation", "bilinear") not in ("bilinear", "bicubic"):
        raise MocoError(f"The weights ask for {brought['interpolation']} resizing. Set data.interpolation to another.")
    if isinstance(spec, ImageSpec) and spec.bits and "range" in brought:  # their range is in levels of that depth
        brought["bits"] = spec.bits
    return brought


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


def _for_text(config: Config, side: int, given: Fields) -> Fields:
    model, name = config.model, config.model.text_backbone if side else config.model.backbone
    layout, spec = read_layout(name), read_weights(Path(model.weights)).spec if model.weights and not side else None
    prefixes = {}
    if config.data_part.traits.prefixes:
        if isinstance(spec, TextSpec) and spec.query_prefix is not None:
            prefixes = {"query_prefix": spec.query_prefix, "passage_prefix": spec.passage_prefix or ""}
        elif not config.data.prompted:
            prefixes = {f"{use}_prefix": prefix for use, prefix in layout.prefixes.items()}
        prefixes = _announced(prefixes, given)
    prefixed = any((prefixes | given).get(name) for name in ("query_prefix", "passage_prefix"))
    _require_fitting_texts(name, layout, config.data.prompted or prefixed)
    if given.get("entities"):
        return {"pooling": ["entities"]}
    pooling, dense = layout.pooling, list(layout.dense.values())
    if isinstance(spec, TextSpec):
        pooling, dense = pooling if spec.entities else spec.pooling, spec.dense
    if model.pooling != "auto":
        pooling = [model.pooling]
    log.info("%s pools by %s%s.", name, " and ".join(pooling), ", then applies its dense layers" if dense else "")
    return prefixes | {"pooling": pooling, "dense": dense}


def from_weights(config: Config, kind: type[InputSpec], side: int, given: Fields) -> Fields:
    """The fields that the weights ask for. `given` are those that the user and the data have settled."""
    if kind is ImageSpec:
        return _for_images(config, given)
    return _for_text(config, side, given) if kind is TextSpec else {}
