"""What an image holds, with every band and level: Pillow's image for 8-bit grey or RGB, or else (C, H, W).

A pixel that has no value is NaN.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import import_module
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from PIL import ExifTags, Image

from moco.data.content import key_of
from moco.data.spec import ImageSpec
from moco.data.table import Sample
from moco.errors import MocoError

PHOTOS = (".jpg", ".jpeg", ".jpe", ".jfif")  # always of 8 bits and one frame
_OPTIONAL = (".dcm", ".dicom", ".heic", ".heif")  # their libraries are extras
SUFFIXES = (
    *PHOTOS,
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
    ".pbm",
    ".pnm",
    *_OPTIONAL,
)
# What an index holds of each image. `bands` is 0 where it cannot be read, and `bits` where its depth does not matter.
DESCRIPTION = {"key": pa.uint64(), "bands": pa.int16(), "deep": pa.bool_(), "bits": pa.int8()}
_ANY = ImageSpec(channels=3, size=1)
_HEIC = (b"heic", b"heix", b"hevc", b"heim", b"heis")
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

# tifffile complains of each no-data value that it cannot cast, though we read the tag ourselves.
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())


class BadImage(MocoError):
    def __init__(self, name: str, problem: str, advice: str = "Replace it, or set data.bad_files=skip.") -> None:
        super().__init__(f"{name} {problem}.\n{advice}")
        self.name, self.problem = name, problem


class Changed(BadImage):
    def __init__(self, name: str) -> None:
        super().__init__(name, "has changed since it was opened", "Restore it, and run the same command.")


def band_axis(shape: tuple[int, ...]) -> int | None:
    """0 or 2, for one image of three axes. A square tells, or else four bands at most. None where in doubt."""
    first, middle, last = shape
    if first != last and middle in (first, last):
        return 0 if middle == last else 2
    return None if (first <= 4) == (last <= 4) else 0 if first <= 4 else 2


def bands_of(image: Image.Image) -> int:
    return 1 if image.mode[0] in "1LIF" and image.mode != "LAB" else 3


def orientation_of(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a malformed tag can fail in any way, and takes nothing from the pixels
        return 1


def _upright(bands: np.ndarray, orientation: int) -> np.ndarray:
    bands = bands.swapaxes(1, 2) if orientation in (5, 6, 7, 8) else bands
    return bands[:, :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _without_infinities(bands: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(bands), np.nan, bands) if bands.dtype.kind == "f" and np.isinf(bands).any() else bands


def needs_floats(dtype: np.dtype | None, bands: int) -> bool:
    return dtype not in (np.uint8, np.bool_) or bands not in (1, 3)


class Opened:
    """An image whose header has been read."""

    size: tuple[int, int]  # width and height
    bands: int
    deep = False  # read as an array: it has more than 8 bits, or is neither grey nor RGB
    bits = 0  # those that it stores, where its values have no physical unit

    def __init__(self, image: Image.Image) -> None:
        self.image, self.size, self.bands = image, image.size, bands_of(image)

    def read(self, shortest: int | None = None) -> Image.Image | np.ndarray:
        return self.image


class _Array(Opened):
    def __init__(self, pixels: np.ndarray, bits: int = 0) -> None:
        """(C, H, W)."""
        if pixels.dtype.kind not in "biuf" or not pixels.size:
            raise ValueError("its pixels are not real numbers")
        self.pixels, self.bands, self.size = pixels, len(pixels), (pixels.shape[2], pixels.shape[1])
        self.deep, self.bits = needs_floats(pixels.dtype, self.bands), bits

    def read(self, shortest: int | None = None) -> Image.Image | np.ndarray:
        pixels = self.pixels * np.uint8(255) if self.pixels.dtype == np.bool_ else self.pixels
        if self.deep:
            return _without_infinities(pixels)
        return Image.fromarray(pixels[0] if self.bands == 1 else np.moveaxis(pixels, 0, 2))


def _bands_first(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 2:
        return pixels[None]
    if pixels.ndim != 3 or (axis := band_axis(pixels.shape)) is None:
        raise ValueError(f"its shape {pixels.shape} does not tell which axis has the bands; save it as a TIFF")
    return np.moveaxis(pixels, axis, 0)


class _FirstFrame(Opened):
    """As Pillow reads it."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(image := Image.open(file, formats=_FORMATS))
        self.tiles: Any = image.tile  # each a codec, a box, an offset, and how pixels are packed

    def read(self, shortest: int | None = None) -> Image.Image | np.ndarray:
        """Upright. A JPEG is decoded at 1/2, 1/4 or 1/8 scale if its short side stays at least `shortest`."""
        if shortest:
            self.image.draft(None, (shortest, shortest))
        self.image.load()
        turn = _TURNS.get(orientation_of(self.image))
        return self.image if turn is None else self.image.transpose(turn)


class _Picture(_FirstFrame):
    """Anything but a TIFF. Pillow would keep only 8 bits of a 16-bit PNG or PPM in colour."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        image, self.file = self.image, file
        if image.format != "MPO" and getattr(image, "is_animated", False):  # an MPO is a photo with its previews
            raise ValueError("it is an animation; save each frame that you want as a file")
        tiles = self.tiles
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
        (codec, _, start, (_, white)), (width, height) = self.tiles[0], self.size
        self.file.seek(start)
        content = self.file.read()
        values = np.frombuffer(content, ">u2", 3 * width * height) if codec == "ppm" else np.array(content.split(), int)
        return values.reshape(height, width, 3).transpose(2, 0, 1) * (65535 / white)  # as Pillow scales a PGM

    def read(self, shortest: int | None = None) -> Image.Image | np.ndarray:
        if not self.deep:
            return super().read(shortest)
        if self.image.mode[0] in "IF":
            return _without_infinities(np.asarray(super().read())[None])
        return self._png() if self.image.format == "PNG" else self._ppm()


class _Tiff(Opened):
    def __init__(self, file: BinaryIO, calibrated: bool) -> None:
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
        self.no_data = page.tags.valueof("GDAL_NODATA") if calibrated and self.deep else None

    @cached_property
    def _bands(self) -> np.ndarray:
        bands = self.whole.asarray(maxworkers=1)
        return np.moveaxis(bands, 2, 0) if self.axis else bands.reshape(-1, *bands.shape[-2:])

    def read(self, shortest: int | None = None) -> Image.Image | np.ndarray:
        if self.for_pillow:
            picture = _FirstFrame(self.file)
            picture.image.seek(self.page.index)
            return picture.read()
        bands = self._bands[:-1] if self.opaque else self._bands
        if self.no_data is not None:
            value = float(self.no_data.replace(",", "."))
            rounding = 1e-5 * abs(value) if bands.dtype.kind == "f" else 0  # the tag is text, often of six digits
            missing = np.abs(bands.astype(np.float64) - value) <= rounding
            if missing.any():
                bands = np.where(missing, np.nan, bands.astype(np.result_type(bands, np.float32)))
        if self.page.photometric == _INVERTED_GREY:
            bands = self.white - bands.astype(np.float64)
        return _Array(_upright(bands, self.page.tags.valueof("Orientation", 1))).read()


def _library(module: str, extra: str, name: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise MocoError(
            f'{name} is a {extra.upper()} image. Run pip install ".[{extra}]", or choose other files in data.suffixes.'
        ) from error


def _rescale_of(scan: Any) -> Any:
    """What holds a scan's slope and intercept: itself, or in an enhanced file a functional group."""
    for name in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        for group in scan.get(name) or ():
            if group.get("PixelValueTransformationSequence"):
                return group.PixelValueTransformationSequence[0]
    return scan


def _dicom(file: BinaryIO, name: str, spec: ImageSpec) -> _Array:
    """In the modality's units, such as Hounsfield's, and brighter where higher. The viewer's window is not applied."""
    pydicom = _library("pydicom", "dicom", name)
    scan = pydicom.dcmread(file)
    if (frames := int(scan.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"it has {frames} frames; save each that you want as a file")
    pixels, kind, bits = scan.pixel_array, scan.PhotometricInterpretation, scan.BitsStored
    if kind == "PALETTE COLOR":
        pixels = pydicom.pixels.apply_color_lut(pixels, scan)
    if pixels.ndim == 3:
        return _Array(np.moveaxis(pixels, 2, 0))
    rescale = _rescale_of(scan) if spec.pixels == "calibrated" else scan
    values = pydicom.pixels.apply_modality_lut(pixels, rescale)
    if kind == "MONOCHROME1":
        ends = np.array([0, 2**bits - 1]) - scan.PixelRepresentation * 2 ** (bits - 1)
        inverted = float(pydicom.pixels.apply_modality_lut(ends, rescale).sum()) - values.astype(np.float64)
        values = inverted.astype(values.dtype)
    rescaled = (rescale.get("RescaleSlope") or 1, rescale.get("RescaleIntercept") or 0) != (1, 0)
    if rescaled or rescale.get("ModalityLUTSequence") or scan.get("Modality") == "CT" or values.dtype == np.uint8:
        return _Array(values[None])
    if spec.bits and spec.bits != bits:
        values = values * ((2**spec.bits - 1) / (2**bits - 1))
    return _Array(values[None], bits)


def _heic(file: BinaryIO, name: str) -> np.ndarray:
    """The primary image, upright and on white. 10 and 12 bits are spread over 16."""
    image = _library("pillow_heif", "heic", name).open_heif(file, convert_hdr_to_8bit=False)
    bands = np.moveaxis(np.atleast_3d(np.array(image)), 2, 0)
    if not image.has_alpha:
        return bands
    white = np.iinfo(bands.dtype).max
    return (white - (white - bands[:-1]) * (bands[-1] / white)).round().astype(bands.dtype)


def is_bare_dicom(path: Path) -> bool:
    """Scanners often give a file no ending, or name it by a number with dots."""
    if path.name.upper() != "DICOMDIR" and (
        not path.suffix or path.suffix[1:].isdecimal() or path.suffix.lower() == ".ima"
    ):
        with suppress(OSError), path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    return False


def _by_format(file: BinaryIO, name: str, spec: ImageSpec) -> Opened:
    start = file.read(132)
    file.seek(0)
    if spec.pixels == "pillow" and not spec.range and not name.lower().endswith((*_OPTIONAL, ".npy")):
        return _FirstFrame(file)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _Array(_bands_first(np.load(file, allow_pickle=False)))
    if start[128:132] == b"DICM":  # first, since a DICOM file may begin like a TIFF
        return _dicom(file, name, spec)
    if start[4:8] == b"ftyp" and any(brand in start[8:40] for brand in _HEIC):
        return _Array(_heic(file, name))
    return _Tiff(file, spec.pixels == "calibrated") if start[:4] in _TIFF else _Picture(file)


@contextmanager
def opened(sample: Sample | str, spec: ImageSpec = _ANY) -> Iterator[Opened]:
    """A sample, or a file by its path. Whatever goes wrong with it inside the block names it."""
    try:
        content = Path(sample).read_bytes() if isinstance(sample, str) else sample.load()
        if isinstance(content, bytes):
            yield _by_format(BytesIO(content), str(sample), spec)
        else:
            yield _Array(content) if isinstance(content, np.ndarray) else Opened(content)
    except (MocoError, ImportError, MemoryError):
        raise
    except Exception as error:  # a damaged file can fail in any way
        causes: dict[type, str] = {
            Image.UnidentifiedImageError: "its format is unknown",
            FileNotFoundError: "it is gone",
        }
        raise BadImage(str(sample), f"cannot be read as an image ({causes.get(type(error), error)})") from error


def read(sample: Sample | str, spec: ImageSpec = _ANY, shortest: int | None = None) -> Image.Image | np.ndarray:
    with opened(sample, spec) as image:
        return image.read(shortest)


def describe(content: bytes) -> tuple[int, int, bool, int]:
    """`DESCRIPTION`, from the bytes of an image file. Whoever decodes a bad one refuses it."""
    with suppress(MocoError), opened(Sample("", lambda: content)) as image:
        return key_of(content), image.bands, image.deep, image.bits
    return key_of(content), 0, False, 0
