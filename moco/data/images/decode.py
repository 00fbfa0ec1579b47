"""Image files to uint8 arrays (C, H, W)."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps

from moco.config.schema import Augment
from moco.data.images.augment import ASPECT, draw_boxes
from moco.errors import MocoError

SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif",
    ".ppm", ".pgm", ".pbm", ".pnm",
)  # fmt: skip
_FORMATS = [
    name
    for name in ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
    if name in Image.registered_extensions().values()
]


class BadImage(MocoError):
    pass


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    try:
        # Naming the formats keeps out EPS, which Pillow hands to an interpreter.
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise BadImage(
            f"{path} cannot be read as an image ({error}).\nReplace it, or set data.bad_files=skip."
        ) from error


def _eight_bit(image: Image.Image, channels: int) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion would clip at 255
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("floating-point pixels have no known range; save it with 8 or 16 bits")
    elif image.has_transparency_data:  # what lies under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "RGB" if channels == 3 else "L"
    return image if image.mode == mode else image.convert(mode)


def decode(path: str, channels: int, shortest: float | None = None) -> Image.Image:
    """The upright image. A JPEG is decoded at 1/2, 1/4 or 1/8 scale if its short side stays at least `shortest`."""
    with opened(path) as image:
        if shortest:
            image.draft(None, (math.ceil(shortest), math.ceil(shortest)))
        image.load()
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            ImageOps.exif_transpose(image, in_place=True)
        return _eight_bit(image, channels)


def as_array(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def random_crops(
    path: str, seeds: Sequence[np.ndarray], augment: Augment, channels: int, size: int
) -> list[np.ndarray]:
    """A crop for each seed, from one decoding whose scale does not depend on the draws and enlarges no crop."""
    image = decode(path, channels, size * math.sqrt(ASPECT / augment.crop))
    crops = []
    for top, left, height, width, flip in draw_boxes(np.array(seeds), image.height, image.width, augment).astype(int):
        crop = image.crop((left, top, left + width, top + height)).resize((size, size), Image.Resampling.BILINEAR)
        crops.append(as_array(crop)[..., :: -1 if flip else 1])
    return crops


def centre_crop(path: str, channels: int, size: int, share: float) -> np.ndarray:
    """The central square that covers `share` of the short side."""
    image = decode(path, channels, 2 * size / share)
    side = min(image.size) * share
    left, top = (image.width - side) / 2, (image.height - side) / 2
    return as_array(image.resize((size, size), Image.Resampling.BILINEAR, (left, top, left + side, top + side)))
