"""Images to arrays from 0 to 255, as an `ImageSpec` asks.

Where they have more than 8 bits, or are neither grey nor RGB, they become floats, which lose no level.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from moco.config.schema import Augment
from moco.data.images import formats
from moco.data.notices import counted
from moco.data.spec import ImageSpec
from moco.data.table import Sample
from moco.data.views.augment import centre_window, draw_boxes, stretch
from moco.errors import MocoError

log = logging.getLogger("moco")
SLACK = 1.5  # to resize by less would cost more than it saves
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


def share_outside(bands: np.ndarray, limits: Sequence[float]) -> float:
    return float(((bands < limits[0]) | (bands > limits[1])).mean())


def _scaled(name: str, bands: np.ndarray, spec: ImageSpec) -> Bands:
    """A pixel without a value gets its band's mean, which the encoder reads as 0."""
    if spec.range is None:
        raise MocoError(
            f"{name} has more than 8 bits, and the encoder's training images did not, so its range is unknown. "
            "Set data.range to the values of black and white, such as 0,4095 or 0,65535."
        )
    low, high = spec.range
    if (low, high) not in _warned and (share := share_outside(bands, spec.range)) > 0.01:
        _warned.add((low, high))
        log.warning(
            "%.0f%% of %s lies outside %g to %g (data.range) and is clipped, as other files may be.",
            *(100 * share, name, low, high),
        )
    levels = ((bands.astype(np.result_type(bands, np.float32)) - low) * (255 / (high - low))).clip(0, 255)
    if len(levels) > spec.channels:
        levels = np.tensordot(_LUMINANCE, levels, 1)[None]
    if bands.dtype.kind == "f" and np.isnan(levels.min()):
        means = np.reshape(spec.mean if len(spec.mean) == len(levels) else np.mean(spec.mean), (-1, 1, 1))
        levels = np.where(np.isnan(levels), 255 * means, levels)
    return Bands([Image.fromarray(plane) for plane in levels.astype(np.float32)], spec.channels)


def eight_bit(image: Image.Image, channels: int) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey as Pillow reads it, which its own conversion would clip at 255
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("floating-point pixels have no known range; set data.range")
    elif image.has_transparency_data:  # what lies under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "RGB" if channels == 3 else "L"
    return image if image.mode == mode else image.convert(mode)


def decode(sample: Sample | str, spec: ImageSpec, shortest: float = 0) -> Image.Image | Bands:
    """The upright image. A JPEG is decoded at 1/2, 1/4 or 1/8 scale if its short side stays at least `shortest`."""
    with formats.opened(sample, spec) as file:
        if file.bands != spec.channels and {file.bands, spec.channels} != {1, 3}:  # grey and RGB make each other
            raise MocoError(
                f"{sample} has {counted(file.bands, 'band')}, and the encoder reads {spec.channels}. "
                "Give it the same bands."
            )
        image = file.read(math.ceil(shortest))
        return _scaled(str(sample), image, spec) if isinstance(image, np.ndarray) else eight_bit(image, spec.channels)


def as_array(image: Image.Image | Bands) -> np.ndarray:
    return image.array() if isinstance(image, Bands) else np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _filter(spec: ImageSpec) -> Image.Resampling:
    return Image.Resampling[spec.interpolation.upper()]


def needed_side(augment: Augment, size: int) -> int:
    """The short side from which on no crop is enlarged."""
    return math.ceil(size * math.sqrt(stretch(augment) / augment.crop))


def bounded(sample: Sample, spec: ImageSpec) -> np.ndarray:
    """(H, W, C) bytes. A short side well above `decoded_side` is brought down to it."""
    side = spec.decoded_side or 0
    image = decode(sample, spec, side)
    if min(image.size) > SLACK * side:
        size = tuple(-(-length * side // min(image.size)) for length in image.size)
        image = image.resize(size, Image.Resampling.BICUBIC, None, 3)  # type: ignore[arg-type]
    return np.atleast_3d(np.asarray(image))


def random_crops(sample: Sample, seeds: np.ndarray, augment: Augment, spec: ImageSpec) -> list[np.ndarray]:
    """A crop for each seed, from one decoding whose scale does not depend on the draws and enlarges no crop."""
    image = decode(sample, spec, needed_side(augment, spec.size))
    boxes = draw_boxes(seeds, image.size[1], image.size[0], augment, spec.crops == "anywhere")
    crops = []
    for top, left, height, width, flip in boxes.astype(int).tolist():  # Pillow refuses NumPy's integers
        crop = image.crop((left, top, left + width, top + height)).resize((spec.size, spec.size), _filter(spec))
        crops.append(as_array(crop)[..., :: -1 if flip else 1])
    return crops


def centre_crop(sample: Sample, spec: ImageSpec) -> np.ndarray:
    """The central square that covers the share `centre_crop` of the short side, or with `squash` of both."""
    size, share = spec.size, spec.centre_crop
    image = decode(sample, spec, 2 * size / share)
    (width, height), side = image.size, min(image.size) * share
    if spec.rounded_centre:
        (rows, columns), (top, left) = centre_window(height, width, spec)
        across, down = width / columns, height / rows
        box = (left * across, top * down, min(width, (left + size) * across), min(height, (top + size) * down))
    else:
        x, y = (width - side) / 2, (height - side) / 2
        box = (x, y, x + side, y + side)
    return as_array(image.resize((size, size), _filter(spec), box))
