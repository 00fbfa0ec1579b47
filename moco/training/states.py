"""Whether two takes of one step, from one state, did the same."""

from collections import defaultdict
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from moco.data.inputs import describe

_TOLERANCE = 0.05  # of what the step changes: a GPU adds gradients in no fixed order


def on_host(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: on_host(value) for name, value in state.items()}
    return state.detach().to("cpu", copy=True) if isinstance(state, Tensor) else state


def _parts(state: dict[str, Any]) -> dict[str, list[Tensor]]:
    """Tensors by the part that they belong to, such as `method.encoder`. Single ones can be all rounding error."""
    parts: dict[str, list[Tensor]] = defaultdict(list)
    for owner, content in state.items():
        for name, value in content.items() if isinstance(content, dict) else ():
            leaves: list[Tensor] = []
            describe(value, leaves)
            for leaf in leaves:
                parts[f"{owner}.{str(name).partition('.')[0]}"].append(leaf)
    return parts


def disagreement(
    before: dict[str, Any], expected: dict[str, Any], found: dict[str, Any], exactly: bool = False
) -> str | None:
    """The first part of the state that is not as expected."""
    first, wanted, got = map(_parts, (before, expected, found))
    for name in wanted:
        error = change = 0.0
        for start, one, other in zip_longest(first[name], wanted[name], got[name]):
            if one is None or other is None or one.shape != other.shape:
                return name
            if not one.is_floating_point():
                error += 0.0 if torch.equal(one, other) else float("inf")
            else:
                error += float((other - one).square().sum())
                change += float((one - start if start is not None and start.shape == one.shape else one).square().sum())
        if not error <= (0 if exactly else _TOLERANCE**2 * change):
            return name
    return None
