"""The learning rate as a function of the step."""

import math

from moco.config.schema import Train
from moco.data.order import Stage


def learning_rate(train: Train, stage: Stage, step: int) -> float:
    """Each stage runs the whole schedule."""
    done, length, warmup = step - stage.steps.start, len(stage.steps), train.warmup_epochs * stage.steps_per_epoch
    if done < warmup:
        return train.lr * (train.warmup_from + (1 - train.warmup_from) * done / warmup)
    if train.schedule == "constant":
        return train.lr
    if train.schedule == "step":
        return train.lr * 0.1 ** ((10 * done >= 6 * length) + (10 * done >= 8 * length))
    if train.schedule == "cosine_epoch":
        done -= done % stage.steps_per_epoch
    cosine = (1 + math.cos(math.pi * max(0, done - warmup) / (length - warmup))) / 2
    return train.lr * (train.cosine_to + (1 - train.cosine_to) * cosine)
