"""Optimisers, and the learning rate as a function of the step."""

import math

import torch
from torch import nn

from moco.config.schema import Train
from moco.data.order import Stage


def make_optimizer(module: nn.Module, train: Train) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    # A scalar, such as a learnt temperature, never decays. LARS also exempts biases and normalisation layers.
    least = 2 if train.optimizer == "lars" else 1
    groups = [
        {"params": [p for p in parameters if p.ndim >= least], "weight_decay": train.weight_decay},
        {"params": [p for p in parameters if p.ndim < least], "weight_decay": 0.0},
    ]
    if train.optimizer == "adamw":
        return torch.optim.AdamW(groups, train.lr, fused=True)
    if train.optimizer == "lars":
        from timm.optim import Lars

        return Lars(groups, train.lr, momentum=0.9, trust_coeff=0.001)
    optimizer = torch.optim.SGD(groups, train.lr, momentum=0.9, fused=True)
    for parameter in parameters:  # fused SGD leaves these uninitialised if a loss scaler skips the first step
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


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
