"""Momentum contrast. Exports are lazy, so that importing the package loads no torch."""

from importlib import import_module
from typing import Any

_EXPORTS = {
    "moco.losses.infonce": ["info_nce"],
    "moco.losses.in_batch": ["clip_loss", "in_batch", "moco_v3_loss", "nt_xent"],
    "moco.losses.labelled": ["conpl", "cpl", "description_loss", "supcon"],
    "moco.memory.queue": ["Queue"],
    "moco.memory.bucket": ["Entries", "FeatureBucket"],
    "moco.memory.staleness": ["Present", "measure_age", "measure_drift"],
    "moco.memory.policies": ["Full", "Hardest", "Moments", "Oldest", "Transport"],
    "moco.runs.export": ["load_backbone"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'moco' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)
