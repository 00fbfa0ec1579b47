"""The learning rate as a function of the step."""

import math
from dataclasses import replace

import numpy as np

from moco.config.schema import Train
from moco.data.order import Stage


def rates(train: Train, stage: Stage, step: int) -> tuple[float, ...]:
    """The head's and the backbone's. With Muon, its own for each of them follow."""
    plain = learning_rate(train, stage, step), backbone_rate(train, stage, step)
    if train.optimizer != "muon":
        return plain
    if train.lr:  # in float32, as saved runs have rounded it
        return *plain, *(float(np.float32(rate) * np.float32(train.muon_lr / train.lr)) for rate in plain)
    own = train.model_copy(update={"lr": train.muon_lr, "backbone_lr": 0 if train.backbone_lr == 0 else None})
    return *plain, learning_rate(own, stage, step), backbone_rate(own, stage, step)


def learning_rate(train: Train, stage: Stage, step: int) -> float:
    """Each stage runs the whole schedule."""
    return _scheduled(train, train.lr, stage, step)


def backbone_rate(train: Train, stage: Stage, step: int) -> float:
    """The backbone waits for the head, and then runs the whole schedule in the steps that are left."""
    if step < train.head_steps:
        return 0.0
    left = range(max(stage.steps.start, train.head_steps), stage.steps.stop)
    peak = train.lr if train.backbone_lr is None else train.backbone_lr
    return _scheduled(train, peak, replace(stage, steps=left), step)


def _scheduled(train: Train, peak: float, stage: Stage, step: int) -> float:
    done, length, warmup = step - stage.steps.start, len(stage.steps), train.warmup_epochs * stage.steps_per_epoch
    if done < warmup:
        return peak * (train.warmup_from + (1 - train.warmup_from) * done / warmup)
    if train.schedule == "constant":
        return peak
    if train.schedule == "step":
        return peak * 0.1 ** ((10 * done >= 6 * length) + (10 * done >= 8 * length))
    if train.schedule == "cosine_epoch":
        done -= done % stage.steps_per_epoch
    cosine = (1 + math.cos(math.pi * max(0, done - warmup) / (length - warmup))) / 2
    return peak * (train.cosine_to + (1 - train.cosine_to) * cosine)
