"""Image files to arrays (C, H, W) from 0 to 255, as an input's description asks.

A description without `range`, `crops` or `interpolation` is a format-1 run's, and gets the pixels it was trained on.
"""

import math
from collections.abc import Sequence
from typing import overload

import numpy as np
from PIL import Image

from moco.config.schema import Augment
from moco.data.readers import depth, extras, stored
from moco.data.readers.sample import Sample
from moco.data.source import Spec
from moco.data.views.augment import centre_window, draw_boxes, stretch

SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif",
    ".ppm", ".pgm", ".pbm", ".pnm", *extras.SUFFIXES,
)  # fmt: skip
_SLACK = 1.5  # to resize by less would cost more than it saves


def _eight_bit(image: Image.Image, channels: int) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey in a format-1 run, which Pillow's own conversion would clip at 255
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("floating-point pixels have no known range; set data.range")
    elif image.has_transparency_data:  # what lies under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "RGB" if channels == 3 else "L"
    return image if image.mode == mode else image.convert(mode)


@overload
def decode(path: Image.Image, channels: int) -> Image.Image: ...
@overload
def decode(
    path: Sample, channels: int, shortest: float | None = None, spec: Spec | None = None
) -> Image.Image | depth.Bands: ...
def decode(
    path: Sample | Image.Image, channels: int, shortest: float | None = None, spec: Spec | None = None
) -> Image.Image | depth.Bands:
    """The upright image. A JPEG is decoded at 1/2, 1/4 or 1/8 scale if its short side stays at least `shortest`."""
    if isinstance(path, Image.Image):  # a data set's item
        return _eight_bit(path, channels)
    spec = spec or {}
    with stored.opened(path, whole="range" in spec) as file:
        image = file.read(math.ceil(shortest or 0))
        if isinstance(image, np.ndarray):
            return depth.scaled(str(path), image, spec.get("range"), channels)
        depth.require_bands(str(path), file.bands, channels)
        return _eight_bit(image, channels)


def as_array(image: Image.Image | depth.Bands) -> np.ndarray:
    return image.array() if isinstance(image, depth.Bands) else np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _filter(spec: Spec) -> Image.Resampling:
    return Image.Resampling[spec.get("interpolation", "bilinear").upper()]


def needed_side(augment: Augment, size: int) -> int:
    """The short side from which on no crop is enlarged."""
    return math.ceil(size * math.sqrt(stretch(augment) / augment.crop))


def bounded(path: Sample, spec: Spec) -> np.ndarray:
    """(H, W, C) bytes. A short side well above `decoded_side` is brought down to it."""
    side = spec["decoded_side"]
    image = decode(path, spec["channels"], side, spec)
    if min(image.size) > _SLACK * side:
        size = tuple(-(-length * side // min(image.size)) for length in image.size)
        image = image.resize(size, Image.Resampling.BICUBIC, None, 3)  # type: ignore[arg-type]
    return np.atleast_3d(np.asarray(image))


def random_crops(path: Sample, seeds: Sequence[np.ndarray], augment: Augment, spec: Spec) -> list[np.ndarray]:
    """A crop for each seed, from one decoding whose scale does not depend on the draws and enlarges no crop."""
    size = spec["size"]
    image = decode(path, spec["channels"], needed_side(augment, size), spec)
    boxes = draw_boxes(np.array(seeds), image.size[1], image.size[0], augment, spec.get("crops") == "anywhere")
    crops = []
    for top, left, height, width, flip in boxes.astype(int):
        crop = image.crop((left, top, left + width, top + height)).resize((size, size), _filter(spec))
        crops.append(as_array(crop)[..., :: -1 if flip else 1])
    return crops


def centre_crop(path: Sample, spec: Spec) -> np.ndarray:
    """The central square that covers the share `centre_crop` of the short side, or with `squash` of both."""
    size, share = spec["size"], spec["centre_crop"]
    image = decode(path, spec["channels"], 2 * size / share, spec)
    (width, height), side = image.size, min(image.size) * share
    if "interpolation" in spec:
        (rows, columns), (top, left) = centre_window(height, width, spec)
        across, down = width / columns, height / rows
        box = (left * across, top * down, min(width, (left + size) * across), min(height, (top + size) * down))
    else:
        x, y = (width - side) / 2, (height - side) / 2
        box = (x, y, x + side, y + side)
    return as_array(image.resize((size, size), _filter(spec), box))
