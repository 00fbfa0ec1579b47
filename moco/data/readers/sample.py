"""The one way to read images, wherever they are kept: a sequence of samples, each of which gives bytes or an array."""

from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from typing import BinaryIO

import numpy as np


@dataclass(frozen=True)
class Packed:
    """An image inside a larger file. `load` gives the bytes of an image file, or an array (C, H, W)."""

    name: str
    load: Callable[[], bytes | np.ndarray]

    def __str__(self) -> str:
        return self.name


Sample = str | Packed  # a file of its own is its path


def content_of(sample: Sample) -> BinaryIO | np.ndarray:
    if isinstance(sample, str):
        return open(sample, "rb")
    content = sample.load()
    return BytesIO(content) if isinstance(content, bytes) else content


def band_axis(shape: tuple[int, ...]) -> int | None:
    """0 or 2, for one image of three axes. A square tells, or else four bands at most. None where in doubt."""
    first, middle, last = shape
    if first != last and middle in (first, last):
        return 0 if middle == last else 2
    return None if (first <= 4) == (last <= 4) else 0 if first <= 4 else 2
