"""When two sets of settings are the same experiment."""

import hashlib
import json

from moco.config.parse import FIELDS, Settings, settings_of
from moco.config.schema import Config

_INCIDENTAL = (
    "out", "data.workers", "data.cache", "train.device", "train.graph", "train.compile", "train.log_every",
    "train.checkpoint_every", "train.micro_batch", "train.deadline_minutes",
)  # fmt: skip


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def experiment(config: Config) -> Settings:
    """The settings that shape the result."""
    settings = settings_of(config) | {"refresh.budget": config.refresh_budget}
    return {k: v for k, v in settings.items() if k not in _INCIDENTAL and not k.startswith("wandb.")}


def experiment_hash(config: Config) -> str:
    # Defaults are left out, so that a release that adds a setting keeps the names of existing folders.
    defaults = {key: field.default for key, field in FIELDS.items()} | {"refresh.budget": 256}
    if config.labelled_in_batch:  # format 1 had no key encoder here, whatever the momentum
        defaults["method.momentum"] = 0
    return short_hash({key: value for key, value in experiment(config).items() if value != defaults.get(key, ...)})


def settings_from_format_1(settings: Settings) -> Settings:
    """Settings that train as these did in format 1, which ignored some of them."""
    name, changed = settings.get("method.name"), dict(settings)
    if name in ("supcon", "cpl") and settings.get("negatives.strategy") == "batch":
        changed |= {"method.momentum": 0, "method.symmetric": False}
    if name not in ("moco", "supcon", "cpl", "conpl") or settings.get("negatives.strategy") == "batch":
        changed["queue.kind"] = "fifo"
    if name == "conpl":
        changed["method.age_decay"] = 1
    if settings.get("train.optimizer") == "lars" and str(settings.get("train.weight_decay")) in ("0", "0.0"):
        changed["train.optimizer"] = "sgd"
    return changed


def settings_from_format_2(settings: Settings) -> Settings:
    """`column` was the default. A run's own data is still read by the rules that it began with."""
    return settings | ({"data.split_by": "auto"} if settings.get("data.split_by") == "column" else {})


def differences(saved: Config, wanted: Config) -> list[str]:
    before, now = experiment(saved), experiment(wanted)
    if wanted.train.precision == "auto":
        now["train.precision"] = saved.train.precision
    if (saved.model.pooling, wanted.model.pooling) == ("mean", "auto"):  # format 1 wrote its default as mean
        now["model.pooling"] = "mean"
    if wanted.data.bad_files == "skip":  # the way on, once a file is lost
        before["data.bad_files"] = "skip"
    return [f"{key} ({before.get(key)} there, {now[key]} here)" for key in now if before.get(key) != now[key]]
