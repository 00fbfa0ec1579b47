"""DICOM and HEIC, whose libraries are optional. Each gives an array (C, H, W)."""

from importlib import import_module
from typing import Any, BinaryIO

import numpy as np

from moco.errors import MocoError

SUFFIXES = (".dcm", ".dicom", ".heic", ".heif")
_HEIC = (b"heic", b"heix", b"hevc", b"heim", b"heis")


def _library(module: str, extra: str, name: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise MocoError(
            f'{name} is a {extra.upper()} image. Run pip install ".[{extra}]", or choose other files in data.suffixes.'
        ) from error


def _dicom(file: BinaryIO, name: str) -> np.ndarray:
    """In the modality's units, such as Hounsfield's, and brighter where higher. The viewer's window is not applied."""
    pydicom = _library("pydicom", "dicom", name)
    scan = pydicom.dcmread(file)
    if (frames := int(scan.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"it has {frames} frames; save each that you want as a file")
    pixels, kind = scan.pixel_array, scan.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        pixels = pydicom.pixels.apply_color_lut(pixels, scan)
    if pixels.ndim == 3:
        return np.moveaxis(pixels, 2, 0)
    values = pydicom.pixels.apply_modality_lut(pixels, scan)
    if kind == "MONOCHROME1":
        ends = np.array([0, 2**scan.BitsStored - 1]) - scan.PixelRepresentation * 2 ** (scan.BitsStored - 1)
        inverted = float(pydicom.pixels.apply_modality_lut(ends, scan).sum()) - values.astype(np.float64)
        values = inverted.astype(values.dtype)
    return values[None]


def _heic(file: BinaryIO, name: str) -> np.ndarray:
    """The primary image, upright and on white. 10 and 12 bits are spread over 16."""
    image = _library("pillow_heif", "heic", name).open_heif(file, convert_hdr_to_8bit=False)
    bands = np.moveaxis(np.atleast_3d(np.array(image)), 2, 0)
    if not image.has_alpha:
        return bands
    white = np.iinfo(bands.dtype).max
    return (white - (white - bands[:-1]) * (bands[-1] / white)).round().astype(bands.dtype)


def read(file: BinaryIO, start: bytes, name: str) -> np.ndarray | None:
    """None for any other format. `start` is the first 132 bytes."""
    if start[128:132] == b"DICM":
        return _dicom(file, name)
    if start[4:8] == b"ftyp" and any(brand in start[8:40] for brand in _HEIC):
        return _heic(file, name)
    return None
