"""A step's inputs at fixed addresses on the device, all its arrays in one upload."""

from collections.abc import Hashable, Iterator
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64  # bytes


def describe(tree: Any, leaves: list[Any]) -> Hashable:
    """All that a graph takes as given: the shapes in nested dicts and dataclasses, and their other values.

    The arrays and tensors are appended to `leaves`.
    """
    if tree is None:
        return None
    if isinstance(tree, dict):
        return tuple((name, describe(value, leaves)) for name, value in tree.items())
    if isinstance(tree, np.ndarray | Tensor):
        leaves.append(tree)
        return tree.shape, tree.dtype
    if is_dataclass(tree):
        return describe(vars(tree), leaves)
    return tree


def _rebuilt(tree: Any, leaves: Iterator[Tensor]) -> Any:
    if isinstance(tree, dict):
        return {name: _rebuilt(value, leaves) for name, value in tree.items()}
    if is_dataclass(tree):
        return replace(tree, **_rebuilt(vars(tree), leaves))  # type: ignore[type-var]
    return next(leaves) if isinstance(tree, np.ndarray | Tensor) else tree


class Inputs:
    """For every tree that is described as this one is. `tensors` is the tree on the device."""

    def __init__(self, tree: Any, device: torch.device) -> None:
        leaves: list[Any] = []
        describe(tree, leaves)
        sizes = [leaf.nbytes if isinstance(leaf, np.ndarray) else 0 for leaf in leaves]
        *self._starts, end = np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)]).tolist()
        self._bytes = torch.empty(end, dtype=torch.uint8, device=device)
        self._places = [
            self._bytes[start : start + size].view(getattr(torch, leaf.dtype.name)).view(leaf.shape).detach()
            if isinstance(leaf, np.ndarray)
            else torch.empty_like(leaf)
            for leaf, start, size in zip(leaves, self._starts, sizes)
        ]
        self.tensors = _rebuilt(tree, iter(self._places))

    def fill(self, leaves: list[Any]) -> None:
        # torch reuses a pinned block only once the copy from it has run, so the host can be any number of steps ahead.
        packed = torch.empty(len(self._bytes), dtype=torch.uint8, pin_memory=self._bytes.is_cuda)
        memory = packed.numpy()
        for leaf, start, place in zip(leaves, self._starts, self._places):
            if isinstance(leaf, np.ndarray):
                np.ndarray(leaf.shape, leaf.dtype, memory, start)[...] = leaf
            else:
                place.copy_(leaf)
        self._bytes.copy_(packed, non_blocking=True)


def uploaded(tree: Any, device: torch.device) -> Any:
    """The tree as new tensors, for work outside a step."""
    leaves: list[Any] = []
    describe(tree, leaves)
    inputs = Inputs(tree, device)
    inputs.fill(leaves)
    return inputs.tensors
