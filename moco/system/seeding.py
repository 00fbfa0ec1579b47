"""Global random generators, set for a while: how foreign code that draws from them is made to repeat."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from moco.errors import MocoError


@contextmanager
def torch_seeded(seed: int, device: torch.device) -> Iterator[None]:
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


def reseed(seed: int) -> None:
    """Python's, NumPy's and torch's on the CPU. Call it within `seeded`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seeds Python's, NumPy's and torch's generators, also on `device`, and restores them on leaving."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.device("cpu")
    try:
        with torch_seeded(seed, cpu), torch_seeded(seed, device or cpu):
            reseed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def not_repeating(what: object) -> MocoError:
    return MocoError(
        f"With the same input and seed, {what} gave another result, so the run could be neither resumed nor replayed. "
        "Draw only from the global generators of torch, NumPy or Python, which are seeded, and save any other state."
    )


def repeated(what: object, call: Callable[[], Any], device: torch.device | None = None) -> Any:
    """The result of `call`, which must be the same twice."""
    results = []
    for _ in range(2):
        with seeded(0, device):
            results.append(call())
    try:
        torch.testing.assert_close(*results, equal_nan=True)
    except AssertionError:
        raise not_repeating(what) from None
    return results[0]
