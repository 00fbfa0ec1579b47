"""Images of more than 8 bits, or neither grey nor RGB: their range becomes 0 to 255, in floats that lose no level."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from moco.data.notices import counted
from moco.errors import MocoError

log = logging.getLogger("moco")
_LUMINANCE = [0.299, 0.587, 0.114]
_warned: set[tuple[float, ...]] = set()  # ranges


@dataclass(frozen=True)
class Bands:
    """Cropped and resized like Pillow's images, of which only those with one band can hold floats."""

    planes: list[Image.Image]
    channels: int

    @property
    def size(self) -> tuple[int, int]:
        return self.planes[0].size

    def crop(self, box: Any) -> "Bands":
        return Bands([plane.crop(box) for plane in self.planes], self.channels)

    def resize(self, *arguments: Any) -> "Bands":
        return Bands([plane.resize(*arguments) for plane in self.planes], self.channels)

    def array(self) -> np.ndarray:
        pixels = np.stack([np.asarray(plane) for plane in self.planes]).clip(0, 255)  # bicubic overshoots
        return np.broadcast_to(pixels, (self.channels, *pixels.shape[1:]))


def require_range(path: str, limits: Sequence[float] | None) -> Sequence[float]:
    if limits is None:
        raise MocoError(
            f"{path} has more than 8 bits, and the encoder's training images did not, so its range is unknown. "
            "Set data.range to the values of black and white, such as 0,4095 or 0,65535."
        )
    return limits


def require_bands(path: str, bands: int, channels: int) -> None:
    """Only grey and RGB can be made from each other."""
    if bands != channels and {bands, channels} != {1, 3}:
        raise MocoError(
            f"{path} has {counted(bands, 'band')}, and the encoder reads {channels}. Give it the same bands."
        )


def share_outside(bands: np.ndarray, limits: Sequence[float]) -> float:
    return float(((bands < limits[0]) | (bands > limits[1])).mean())


def scaled(path: str, bands: np.ndarray, limits: Sequence[float] | None, channels: int) -> Bands:
    require_bands(path, len(bands), channels)
    low, high = limits = require_range(path, limits)
    if (low, high) not in _warned and (share := share_outside(bands, limits)) > 0.01:
        _warned.add((low, high))
        log.warning(
            "%.0f%% of %s lies outside %g to %g (data.range) and is clipped, as other files may be.",
            *(100 * share, path, low, high),
        )
    levels = ((bands.astype(np.result_type(bands, np.float32)) - low) * (255 / (high - low))).clip(0, 255)
    if len(levels) > channels:
        levels = np.tensordot(_LUMINANCE, levels, 1)[None]
    return Bands([Image.fromarray(plane) for plane in levels.astype(np.float32)], channels)
