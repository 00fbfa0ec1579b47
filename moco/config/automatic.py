"""Settings that may be `auto`, and the rules by which they follow the data and the length of the run.

docs/training.md states the rules, and docs/measurements.md has the evidence for them.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from moco.config.registry import find
from moco.config.schema import Config

AUTO = "auto"
# What each is until it has been chosen, and stays where no rule applies: plain MoCo, which goes with any other setting.
PLAIN: dict[str, Any] = {
    "augment.crop": 0.2,
    "augment.blur": 0.0,
    "augment.strength": [1.0, 1.0],
    "model.small_stem": False,
    "model.whiten": False,
    "model.zero_gains": True,
    "method.loss": None,
    "method.temperature": 0.2,
    "method.momentum": 0.99,
    "queue.size": 4096,
    "train.batch_size": 256,
    "train.optimizer": "sgd",
    "train.muon_lr": 0.02,
    "train.muon_decay": 0.05,
    "train.warmup_epochs": 0.0,
    "eval.during": 4,
}
_SMALL_SIDE = 48  # pixels
_SMALL_STEM_FROM = 100_000  # samples seen. That stem costs a CPU five times as much, which short runs do not repay.
_BATCHES = 64, 128, 256
_MUON_LR, _MUON_DECAY, _MUON_STEPS = 0.06, 0.03, 2000  # both fall with the root of the steps beyond so many
_WARM_UP = 0.02  # of the run


@dataclass(frozen=True)
class _Column:
    from_samples: int  # seen in the whole run
    crop: float
    blur: float
    temperature: float
    momentum: float
    queue: int
    muon: bool = True  # and whitening


_COLUMNS = (
    _Column(0, crop=0.6, blur=0.0, temperature=0.05, momentum=0.95, queue=1024),
    _Column(100_000, crop=0.3, blur=0.0, temperature=0.05, momentum=0.95, queue=1024),
    # The last two are not tuned. They take the settings that SCE publishes for 200 epochs of CIFAR-10.
    _Column(1_500_000, crop=0.2, blur=0.5, temperature=0.1, momentum=0.99, queue=4096),
    _Column(10_000_000, crop=0.2, blur=0.5, temperature=0.1, momentum=0.99, queue=4096, muon=False),
)


@dataclass(frozen=True)
class Situation:
    samples: int  # in the training split
    side: int | None  # of a view; None where the samples are not plain images
    steps: Callable[[int], int]  # the length of the run at a given batch size
    processes: int = 1
    evaluations: int = 6  # how many the budget leaves room for
    stem_of_weights: bool | None = None  # `model.small_stem` of the starting weights


def _is_resnet(config: Config) -> bool:
    """One of timm's with the usual stem."""
    name = config.model.backbone
    return bool(re.fullmatch(r"resnet\d+(\.\w+)?", name)) and not find("model.backbone", name)


def _is_tuned(config: Config, situation: Situation) -> bool:
    """Whether this is a kind of run on which Muon and whitening were tried."""
    from_scratch = not (config.model.pretrained or config.model.weights)
    return from_scratch and situation.side is not None and (_is_resnet(config) or config.model.backbone == "convnet16")


def _has_small_images(situation: Situation) -> bool:
    return situation.side is not None and situation.side <= _SMALL_SIDE


def _small_stem(config: Config, situation: Situation) -> bool:
    if "model.small_stem" not in config.undecided:
        return config.model.small_stem
    if situation.stem_of_weights is not None:
        return situation.stem_of_weights
    batch = _batch_size(config, situation, small_stem=True)
    repays = situation.steps(batch) * batch >= _SMALL_STEM_FROM
    return repays and _has_small_images(situation) and _is_resnet(config) and _is_tuned(config, situation)


def _batch_size(config: Config, situation: Situation, small_stem: bool) -> int:
    if "train.batch_size" not in config.undecided:
        return config.train.batch_size
    batch = max([_BATCHES[0], *(size for size in _BATCHES if situation.steps(size) >= 2 * size)])
    if _is_resnet(config) and _has_small_images(situation) and not small_stem:
        batch = _BATCHES[-1]  # its samples are so cheap that Muon's update would take most of a smaller step
    unit = (config.model.bn_group or 1) * situation.processes
    return unit * max(1, min(math.ceil(batch / unit), situation.samples // unit))


def _objective(config: Config, column: _Column) -> dict[str, Any]:
    """SCE's soft targets and weak key are for MoCo. They need a key, and negatives that the query has not chosen."""
    negatives = config.negatives
    if config.method.name != "moco":
        return {}
    filtered = negatives.max_similarity is not None or negatives.positive_margin is not None
    soft = not (filtered or negatives.strategy == "mined" or config.uses_bank or config.method.age_decay != 1)
    chosen = {"method.loss": "sce" if soft else None, "method.temperature": column.temperature}
    return chosen | ({} if config.method.symmetric else {"augment.strength": [1.0, 0.0]})


def in_effect(config: Config, key: str) -> bool:
    """Whether a setting that was chosen for this run does anything in it."""
    if key.startswith("train.muon"):
        return config.train.optimizer == "muon"
    if key == "model.zero_gains":
        return _is_resnet(config) and not config.model.weights
    if key == "method.momentum":
        return config.method_part.traits.stores or config.method_part.traits.predictor
    return key != "queue.size" or (config.stores_features and not config.uses_bank)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def choose(config: Config, situation: Situation) -> dict[str, Any]:
    """A value for each setting that is `auto`."""
    if not config.undecided:
        return {}
    small_stem, tuned = _small_stem(config, situation), _is_tuned(config, situation)
    batch = _batch_size(config, situation, small_stem)
    steps = max(1, situation.steps(batch))
    column = [one for one in _COLUMNS if steps * batch >= one.from_samples or not tuned][-1]
    falling = min(1.0, math.sqrt(_MUON_STEPS / steps))
    least_queue = max(config.queue.sample or 1, (config.negatives.count or 1) + config.negatives.skip)
    chosen = {
        "augment.crop": column.crop,
        "augment.blur": column.blur,
        "model.small_stem": small_stem,
        "model.whiten": column.muon,
        "model.zero_gains": not tuned,
        "method.momentum": column.momentum,
        "queue.size": max(min(column.queue, situation.samples), least_queue),
        "train.batch_size": batch,
        "train.optimizer": "muon" if column.muon else "sgd",
        "train.muon_lr": _rounded(_MUON_LR * falling),
        "train.muon_decay": _rounded(_MUON_DECAY * falling),
        "train.warmup_epochs": _rounded(_WARM_UP * steps / max(1, situation.samples // batch)),
        "eval.during": min(max(situation.evaluations - 2, 0), PLAIN["eval.during"]),
    }
    chosen = PLAIN | chosen | _objective(config, column)
    return {key: chosen[key] for key in config.undecided}
