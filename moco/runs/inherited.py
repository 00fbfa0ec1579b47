"""What starting weights bring to a new run's inputs: their preprocessing, prefixes and pooling.

The result goes into each `InputSpec`, which is saved. Nothing here is asked again of a stored run.
"""

import logging
from pathlib import Path

import numpy as np

from moco.config.registry import find
from moco.config.schema import Config, Model
from moco.data.known import Fields
from moco.data.spec import ImageSpec, InputSpec, TextSpec
from moco.errors import MocoError
from moco.models.backbones import published_preprocessing
from moco.models.sentence_folder import Layout, read_layout
from moco.runs.weights import read_weights
from moco.system.pretrained import from_pretrained

log = logging.getLogger("moco")
_PREPROCESSING = ("mean", "std", "centre_crop", "squash", "interpolation", "range")


def _announced(brought: Fields, given: Fields) -> Fields:
    """What the weights bring and the user has not set. It is logged."""
    taken = {name: value for name, value in brought.items() if value and name not in given}
    if taken:
        log.info("From the weights: %s", " ".join(f"data.{name}={value!r}" for name, value in taken.items()))
    return taken


def _image_preprocessing(model: Model) -> Fields:
    """All that the starting weights say of their input."""
    if model.weights:
        spec = read_weights(Path(model.weights)).spec
        if spec:
            return spec.as_dict()
        log.warning("%s names no preprocessing. Set data.mean and data.std if it needs its own.", model.weights)
    if model.pretrained and not find("model.backbone", model.backbone):
        return published_preprocessing(model.backbone)
    return {}


def _for_images(config: Config, given: Fields) -> Fields:
    found = _image_preprocessing(config.model)
    if found.get("kind", "image") != "image":  # which `require_as_trained` refuses
        return {}
    reason, needed = found.get("differs", ("", ()))
    if any(getattr(config.data, name) is None for name in needed):
        settings = ", ".join(f"data.{name}" for name in needed)
        raise MocoError(f"model.backbone={config.model.backbone} has {reason} To use it all the same, set {settings}.")
    brought = {name: found.get(name) for name in _PREPROCESSING}
    if brought["mean"]:
        grey = config.data_part.traits.grey and not config.data.rgb  # timm sums a first layer's colours for it
        for name in ("mean", "std"):
            values = list(map(float, found[name]))
            brought[name] = [float(np.mean(values))] if grey else values
    brought = _announced(brought, given)
    if brought.get("interpolation", "bilinear") not in ("bilinear", "bicubic"):
        raise MocoError(f"The weights ask for {brought['interpolation']} resizing. Set data.interpolation to another.")
    if found.get("bits") and "range" in brought:  # their range is in levels of that depth
        brought["bits"] = found["bits"]
    return brought | {name: True for name in ("bgr", "floor_margin") if found.get(name)}


def _require_runnable(name: str, layout: Layout) -> None:
    if layout.unsupported:
        raise MocoError(
            f"The text model {name} has {layout.unsupported[0]}, which moco cannot run. Choose another model."
        )
    if layout.lower_case:
        split = from_pretrained("AutoTokenizer", name).tokenize
        if split("The") != split("the"):
            raise MocoError(f"The text model {name} lower-cases texts outside its tokeniser, which moco cannot do.")


def _require_similarity(config: Config, layout: Layout) -> None:
    """Where a run compares the published embeddings themselves, it must rank them as the model does."""
    model, own = config.model, layout.similarity
    if layout.normalises and not layout.truncate_dim and own in ("dot", "euclidean"):
        return  # unit vectors rank as by their cosines
    new_head = model.head != "none" and config.eval.layer == "head"
    if own == "cosine" or new_head or model.weights or not model.pretrained:
        return
    can_follow = own == "dot" and not layout.normalises
    if not can_follow or config.method.similarity != "dot":
        advice = "Set method.similarity=dot, with a method.temperature near 1" if can_follow else "Choose another model"
        raise MocoError(
            f"The text model {model.backbone} compares embeddings by {own} similarity, and this run would not. "
            f"{advice}, or train a new head: model.head=linear eval.layer=head."
        )


def _prefixes(config: Config, name: str, layout: Layout, trained: TextSpec | None, given: Fields) -> Fields:
    """Those of a warm start, or else the model's prompts, unless the texts hold them already."""
    part, prompted, prefixes = config.data_part, config.data.prompted, {}
    if part.traits.prefixes:
        if trained and trained.query_prefix is not None:
            prefixes = {"query_prefix": trained.prefix("query"), "passage_prefix": trained.prefix("passage")}
        elif not prompted:
            prefixes = {"query_prefix": layout.prefix("query"), "passage_prefix": layout.prefix("passage")}
        prefixes = _announced(prefixes, given)
    elif layout.prefix("text") and not (prompted or part.foreign or given.get("entities")):
        prefixes = {"prompt": layout.prefix("text")}
        log.info("%s puts %r before each text.", name, prefixes["prompt"])
    if layout.prompts and prompted and not layout.pools_prompt:
        raise MocoError(f"The text model {name} leaves prompts out of pooling, which data.prompted=true prevents.")
    added = any((prefixes | given).get(key) for key in ("query_prefix", "passage_prefix", "prompt"))
    if layout.prompts and not (prompted or added):
        listed = "; ".join(f"{use}: {prompt!r}" for use, prompt in layout.prompts.items())
        raise MocoError(
            f"The text model {name} expects a prompt before each text ({listed}). "
            "Write the right one into each of your texts, and set data.prompted=true."
        )
    return prefixes


def _for_text(config: Config, side: int, given: Fields) -> Fields:
    model, name = config.model, config.model.text_backbone if side else config.model.backbone
    layout, warm = read_layout(name), read_weights(Path(model.weights)).spec if model.weights and not side else None
    trained = warm if isinstance(warm, TextSpec) else None
    _require_runnable(name, layout)
    start = trained or TextSpec(
        pooling=layout.pooling,
        dense=list(layout.dense.values()),
        truncate_dim=layout.truncate_dim,
        pools_prefix=layout.pools_prompt,
        limits=layout.limits,
        split_special_tokens=False,
    )
    fields = _prefixes(config, name, layout, trained, given)
    fields |= {key: getattr(start, key) for key in ("pools_prefix", "limits", "split_special_tokens")}
    if given.get("entities"):
        return fields | {"pooling": ["entities"]}
    if not side:
        _require_similarity(config, layout)
    pooling = layout.pooling if start.entities else start.pooling
    if model.pooling != "auto":
        pooling = [model.pooling]
    log.info("%s pools by %s%s.", name, " and ".join(pooling), ", then applies its dense layers" if start.dense else "")
    return fields | {"pooling": pooling, "dense": start.dense, "truncate_dim": start.truncate_dim}


def from_weights(config: Config, kind: type[InputSpec], side: int, given: Fields) -> Fields:
    """The fields that the weights ask for. `given` are those that the user and the data have settled."""
    if kind is ImageSpec:
        return _for_images(config, given)
    return _for_text(config, side, given) if kind is TextSpec else {}
