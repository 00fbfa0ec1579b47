"""From the states of tokens (N, L, F) and their mask (N, L), padded on the right, to one feature a text."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def mean(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights[..., None]).sum(1) / weights.sum(1, keepdim=True).clamp_min(1)


def _last(states: Tensor, mask: Tensor) -> Tensor:
    return states.take_along_dim((mask.sum(1) - 1).clamp_min(0)[:, None, None], 1)[:, 0]


# Under sentence-transformers' names.
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": mean,
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(~mask[..., None], torch.finfo(states.dtype).min).amax(1),
    "mean_sqrt_len_tokens": lambda states, mask: mean(states, mask) * mask.sum(1, keepdim=True).sqrt(),
    "weightedmean": lambda states, mask: mean(states, mask * mask.cumsum(1)),
    "lasttoken": _last,
}
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


class Dense(nn.Module):
    def __init__(self, activation: str, **shape: Any) -> None:
        super().__init__()
        self.linear = nn.Linear(**shape)
        self.activation = {name: getattr(nn, name) for name in ACTIVATIONS}[activation]()

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.linear(features))
