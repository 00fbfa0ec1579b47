"""What an image holds, with every band and level: Pillow's image for 8-bit grey or RGB, or else (C, H, W)."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from moco.data.readers import extras
from moco.data.readers.sample import Sample, band_axis, content_of
from moco.errors import MocoError

# Naming the formats keeps out EPS, which Pillow hands to an interpreter.
_FORMATS = [
    name
    for name in ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
    if name in Image.registered_extensions().values()
]
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GREY, _RGB, _INVERTED_GREY = 1, 2, 0  # TIFF's photometric interpretations
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class BadImage(MocoError):
    pass


def orientation_of(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a malformed tag can fail in any way, and takes nothing from the pixels
        return 1


def _upright(bands: np.ndarray, orientation: int) -> np.ndarray:
    bands = bands.swapaxes(1, 2) if orientation in (5, 6, 7, 8) else bands
    return bands[:, :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _finite(bands: np.ndarray) -> np.ndarray:
    if not np.isfinite(bands).all():
        raise ValueError("some pixels are NaN or infinite; give them a value")
    return bands


def needs_floats(dtype: np.dtype | None, bands: int) -> bool:
    return dtype not in (np.uint8, np.bool_) or bands not in (1, 3)


class _Array:
    def __init__(self, pixels: np.ndarray) -> None:
        """(C, H, W)."""
        if pixels.dtype.kind not in "biuf" or not pixels.size:
            raise ValueError("its pixels are not real numbers")
        self.pixels, self.bands, self.size = pixels, len(pixels), (pixels.shape[2], pixels.shape[1])
        self.deep = needs_floats(pixels.dtype, self.bands)

    def read(self, shortest: int | None = None) -> Image.Image | np.ndarray:
        pixels = self.pixels * np.uint8(255) if self.pixels.dtype == np.bool_ else self.pixels
        if self.deep:
            return _finite(pixels)
        return Image.fromarray(pixels[0] if self.bands == 1 else np.moveaxis(pixels, 0, 2))


def _bands_first(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 2:
        return pixels[None]
    if pixels.ndim != 3 or (axis := band_axis(pixels.shape)) is None:
        raise ValueError(f"its shape {pixels.shape} does not tell which axis has the bands; save it as a TIFF")
    return np.moveaxis(pixels, axis, 0)


class Plain:
    """The first frame as Pillow reads it, which is how format-1 runs read every file."""

    deep = False  # read as an array: it has more than 8 bits, or is neither grey nor RGB

    def __init__(self, file: BinaryIO) -> None:
        self.image = Image.open(file, formats=_FORMATS)
        self.size, self.bands = self.image.size, 1 if self.image.mode[0] in "1LIF" else 3

    def read(self, shortest: int | None = None) -> Image.Image | np.ndarray:
        """Upright. A JPEG is decoded at 1/2, 1/4 or 1/8 scale if its short side stays at least `shortest`."""
        if shortest:
            self.image.draft(None, (shortest, shortest))
        self.image.load()
        turn = _TURNS.get(orientation_of(self.image))
        return self.image if turn is None else self.image.transpose(turn)


class _Picture(Plain):
    """Anything but a TIFF. Pillow would keep only 8 bits of a 16-bit PNG or PPM in colour."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        image, self.file = self.image, file
        if image.format != "MPO" and getattr(image, "is_animated", False):  # an MPO is a photo with its previews
            raise ValueError("it is an animation; save each frame that you want as a file")
        tiles: Any = image.tile  # each a codec, a box, an offset, and how pixels are packed
        png = image.format == "PNG" and ";16" in tiles[0][3]
        ppm = image.format == "PPM" and image.mode == "RGB" and tiles[0][0] != "raw" and tiles[0][3][-1] > 255
        self.deep = png or ppm or image.mode[0] in "IF"

    def _png(self) -> np.ndarray:
        from imagecodecs import png_decode

        self.file.seek(0)
        bands = np.moveaxis(png_decode(self.file.read()), 2, 0)
        if len(bands) in (2, 4):  # on white
            bands = 65535 - (65535 - bands[:-1]) * (bands[-1] / 65535)
        return _upright(bands, orientation_of(self.image))

    def _ppm(self) -> np.ndarray:
        tiles: Any = self.image.tile
        (codec, _, start, (_, white)), (width, height) = tiles[0], self.size
        self.file.seek(start)
        content = self.file.read()
        values = np.frombuffer(content, ">u2", 3 * width * height) if codec == "ppm" else np.array(content.split(), int)
        return values.reshape(height, width, 3).transpose(2, 0, 1) * (65535 / white)  # as Pillow scales a PGM

    def read(self, shortest: int | None = None) -> Image.Image | np.ndarray:
        if not self.deep:
            return super().read(shortest)
        if self.image.mode[0] in "IF":
            return _finite(np.asarray(super().read())[None])
        return self._png() if self.image.format == "PNG" else self._ppm()


class _Tiff:
    def __init__(self, file: BinaryIO) -> None:
        import tifffile

        self.file, tiff = file, tifffile.TiffFile(file)
        every: list[Any] = [page.aspage() for page in tiff.pages]
        if not every:
            raise ValueError("it is cut short")
        pages = [page for page in every if not page.is_reduced and not page.is_mask] or every
        self.page = self.whole = page = pages[0]
        self.axis: int | None = 2 if page.axes == "YXS" else 0  # of the bands
        count = max(len(pages), (tiff.imagej_metadata or {}).get("images", 1), page.imagedepth)
        if count > 1:
            self.whole = tiff.series[0]
            axes, shape = self.whole.axes, self.whole.shape
            if axes == "QYX":  # tifffile's pages for a bare array
                self.axis = 0 if count == 3 else band_axis(shape)
            if axes not in ("CYX", "SYX", "QYX") or shape[0] != count or self.axis is None:
                raise ValueError(f"it has {count} pages that are not marked as bands; save one image in each file")
        height, width, bands = page.imagelength, page.imagewidth, count if count > 1 else page.samplesperpixel
        if count > 1 and self.axis:
            height, width, bands = self.whole.shape
        self.size, self.deep = (width, height), page.dtype not in (np.uint8, np.bool_)
        if Image.MAX_IMAGE_PIXELS and page.imagewidth * page.imagelength > 2 * Image.MAX_IMAGE_PIXELS:
            raise ValueError(f"it has {page.imagewidth} × {page.imagelength} pixels; cut it into tiles")
        if any(len(page.dataoffsets) < math.prod(page.chunked) for page in pages):  # tifffile would fill in zeros
            raise ValueError("some of its rows are missing")
        if page.dtype is None or page.dtype.kind not in "biuf":
            raise ValueError("its pixels are not real numbers")
        plain = page.photometric in (_GREY, _RGB) or (self.deep and page.photometric == _INVERTED_GREY)
        if self.deep and not plain:
            raise ValueError("it has more than 8 bits, and is neither grey nor RGB")
        # tifffile and GDAL call any fourth band alpha. From other programs, with 8 bits, it is meant.
        alpha = tuple(page.extrasamples) in ((1,), (2,))
        transparent = alpha and not (self.deep or tiff.is_shaped or tiff.is_geotiff)
        self.for_pillow = transparent or not plain or page.bitspersample < 8
        self.white = 1 if page.dtype.kind == "f" else 2**page.bitspersample - 1
        self.opaque = not self.for_pillow and alpha and bool((self._bands[-1] == self.white).all())
        grey = page.photometric in (_GREY, _INVERTED_GREY)
        self.bands = (1 if grey else 3) if self.for_pillow else bands - self.opaque
        self.deep = self.deep or self.bands not in (1, 3)

    @cached_property
    def _bands(self) -> np.ndarray:
        bands = self.whole.asarray(maxworkers=1)
        return np.moveaxis(bands, 2, 0) if self.axis else bands.reshape(-1, *bands.shape[-2:])

    def read(self, shortest: int | None = None) -> Image.Image | np.ndarray:
        if self.for_pillow:
            picture = Plain(self.file)
            picture.image.seek(self.page.index)
            return picture.read()
        bands = self._bands[:-1] if self.opaque else self._bands
        if self.page.photometric == _INVERTED_GREY:
            bands = self.white - bands.astype(np.float64)
        return _Array(_upright(bands, self.page.tags.valueof("Orientation", 1))).read()


def _reader(file: BinaryIO, name: str, whole: bool) -> Plain | _Tiff | _Array:
    start = file.read(132)
    file.seek(0)
    if not whole and not name.lower().endswith((*extras.SUFFIXES, ".npy")):
        return Plain(file)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _Array(_bands_first(np.load(file, allow_pickle=False)))
    if (pixels := extras.read(file, start, name)) is not None:  # first, since a DICOM file may begin like a TIFF
        return _Array(pixels)
    return _Tiff(file) if start[:4] in _TIFF else _Picture(file)


@contextmanager
def opened(path: Sample, whole: bool = True) -> Iterator[Plain | _Tiff | _Array]:
    """Its header, for a start. Without `whole`, later pages and bands are passed over."""
    try:
        if isinstance(content := content_of(path), np.ndarray):
            yield _Array(content)
        else:
            with content:
                yield _reader(content, str(path), whole)
    except (MocoError, ImportError, MemoryError):
        raise
    except Exception as error:  # a damaged file can fail in any way
        cause = "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else error
        cause = "it is gone" if isinstance(error, FileNotFoundError) else cause
        raise BadImage(
            f"{path} cannot be read as an image ({cause}).\nReplace it, or set data.bad_files=skip."
        ) from error


def read(path: Sample, shortest: int | None = None) -> Image.Image | np.ndarray:
    with opened(path) as file:
        return file.read(shortest)
