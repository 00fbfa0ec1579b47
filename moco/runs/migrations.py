"""Checkpoints and settings of earlier formats, brought to the present one as they are read. Files stay as they are."""

from typing import Any

import torch

from moco.config.identity import settings_from_format_1
from moco.config.parse import flatten
from moco.memory.bucket import tags_from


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
    return state | changed | {"passes": None, "captured": False, "format": 2}


def upgraded(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return _from_format_1(checkpoint) if checkpoint["format"] == 1 else checkpoint
