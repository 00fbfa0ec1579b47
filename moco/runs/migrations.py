"""Checkpoints and exports of earlier formats, brought to the present one as they are read. Files stay as they are."""

from dataclasses import asdict, replace
from typing import Any

import torch

from moco.config.identity import settings_from_format_1, settings_from_format_2
from moco.config.parse import flatten
from moco.data.known import Rules
from moco.memory.bucket import tags_from
from moco.system.formats import FORMAT

RULES_OF_FORMAT_2 = Rules(
    weighs_names=False,
    checks_files=False,
    whole_files=False,
    filters_first=False,
    withholds_negatives=False,
    unseen_classes=False,
)
_SETTINGS_1 = {
    "data.train_names": ["train"],
    "data.test_names": ["test"],
    "data.split_by": "name",
    "data.numbered_header": False,
    "data.decimal": "point",
    "data.empty_rows": "skip",
    "data.ids": "text",
}
_IMAGES_1 = ["jpg", "jpeg", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif", "ppm", "pgm"]


def _rules_of_format_1(config: dict[str, Any], kind: str) -> Rules:
    settings = dict(_SETTINGS_1)
    if kind == "image":
        settings["data.suffixes"] = _IMAGES_1
    if config["data"]["name"] in ("sentences", "sentence-pairs"):
        settings["columns.order"] = ["text", "second", "score"]
    return replace(RULES_OF_FORMAT_2, by_content=False, settings=settings)


def _explicit_input(spec: dict[str, Any], pooling: str) -> dict[str, Any]:
    """Earlier formats said how an input was read by the fields that they left out."""
    spec = {name: value for name, value in spec.items() if name != "data_fingerprint"}
    if spec["kind"] == "image" and "range" in spec:
        return {"pixels": "stored"} | spec
    if spec["kind"] == "image" and "centre_crop" in spec:
        return {"pixels": "pillow", "crops": "centre", "rounded_centre": False} | spec
    if spec["kind"] != "text":
        return spec
    prefixes = {f"{use}_prefix": prefix for use, prefix in spec.pop("prefixes", {}).items()}
    modes = ["entities"] if spec.get("entities") else ["mean" if pooling == "auto" else pooling]
    return {"pooling": modes} | spec | prefixes


def with_explicit_data(state: dict[str, Any]) -> dict[str, Any]:
    """The inputs of a checkpoint or of an export's description, and the rules that its data was divided by."""
    if state["format"] >= 3:
        return state
    config, first = state["config"], state["inputs"][0]
    stamp = first.get("data_fingerprint")  # a run that began in format 1 has none, whichever release saved it last
    rules = RULES_OF_FORMAT_2 if stamp is not None else _rules_of_format_1(config, first["kind"])
    has_own_source = any(label.startswith("source.") for label in config.get("parts", {}))
    split_by = settings_from_format_2(flatten({"data": config["data"]})).get("data.split_by", "auto")
    return state | {
        "config": config | {"data": config["data"] | {"split_by": split_by}},
        "inputs": [_explicit_input(spec, config["model"]["pooling"]) for spec in state["inputs"]],
        "data": {"rules": asdict(rules), "fingerprint": stamp},
        "fingerprint": state.get("fingerprint") if stamp is None or has_own_source else None,
    }


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    method, config = dict(state["method"]), settings_from_format_1(flatten(state["config"]))
    if store := method.get("store._extra_state"):
        method["store._extra_state"] = {name: value for name, value in store.items() if name != "bucket"}
        added, (features, _, _, table) = store["bucket"]["added"], store["bucket"]["columns"]
        bucket = {"features": features, "tags": tags_from(table, added), "table": table, "added": torch.tensor(added)}
        method |= {f"store.bucket.{name}": tensor for name, tensor in bucket.items()}
    least = 2 if state["config"]["train"]["optimizer"] == "lars" else 1
    optimizer = {"state": state["optimizer"]["state"], "least": least, "scaler": state["scaler"]}
    changed = {"method": method, "optimizer": optimizer, "config": config}
    return state | changed | {"passes": None, "captured": False}


def upgraded(checkpoint: dict[str, Any]) -> dict[str, Any]:
    checkpoint = with_explicit_data(checkpoint)
    return (_from_format_1(checkpoint) if checkpoint["format"] == 1 else checkpoint) | {"format": FORMAT}
