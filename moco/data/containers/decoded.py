"""Images that were decoded once, end to end in one buffer of bytes: in memory, or mapped from a file."""

import io
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from moco.data.containers.upkeep import in_use
from moco.errors import MocoError
from moco.system.files import atomic

_SIDE = np.dtype("<i4")


def _write(file: BinaryIO, images: Iterable[tuple[int, np.ndarray]], count: int, room: int) -> np.ndarray:
    shapes = np.zeros((count, 2), _SIDE)
    for row, image in images:
        if file.tell() + image.nbytes + shapes.nbytes > room:
            raise MocoError(f"They take more than the {room / 1e9:.1f} GB that there is room for.")
        file.write(np.ascontiguousarray(image).data)
        shapes[row] = image.shape[:2]
    return shapes


@dataclass(frozen=True)
class Decoded:
    """Image i is (height, width, channels) from `offsets[i]` on. A row that is not kept has the shape (0, 0)."""

    pixels: np.ndarray  # uint8, flat
    offsets: np.ndarray  # (N,) int64
    shapes: np.ndarray  # (N, 2) int64: height and width
    channels: int

    @classmethod
    def _of(cls, pixels: np.ndarray, shapes: np.ndarray, channels: int) -> "Decoded":
        sizes = shapes.prod(1, dtype=np.int64) * channels
        if sizes.sum() != len(pixels):
            raise ValueError("the shapes are not those of the pixels")
        return cls(pixels, sizes.cumsum() - sizes, shapes.astype(np.int64), channels)

    @classmethod
    def in_memory(cls, images: Iterable[tuple[int, np.ndarray]], count: int, channels: int, room: int) -> "Decoded":
        """From images with their rows, ascending, of `count` rows in all. They may take `room` bytes."""
        buffer = io.BytesIO()
        shapes = _write(buffer, images, count, room)
        return cls._of(np.frombuffer(buffer.getbuffer(), np.uint8), shapes, channels)

    @staticmethod
    def save(path: Path, images: Iterable[tuple[int, np.ndarray]], count: int, room: int) -> None:
        with atomic(path) as file:
            file.write(_write(file, images, count, room).tobytes())

    @classmethod
    def mapped(cls, path: Path, count: int, channels: int) -> "Decoded | None":
        """None unless the file is whole. The map holds its lock, and the system one copy for all processes."""
        with suppress(OSError, ValueError), in_use(path) as file:
            content = np.asarray(np.memmap(file, np.uint8, "r"))
            pixels, shapes = np.split(content, [-2 * count * _SIDE.itemsize])
            return cls._of(pixels, shapes.copy().view(_SIDE).reshape(count, 2), channels)
        return None

    def __getitem__(self, row: int) -> np.ndarray:
        start, (height, width) = self.offsets[row], self.shapes[row]
        return self.pixels[start : start + height * width * self.channels].reshape(height, width, self.channels)
