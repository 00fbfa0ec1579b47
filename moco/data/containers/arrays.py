"""Images in `.npy` and `.npz` arrays, mapped from the disk. Pickles are never loaded."""

import logging
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile, ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moco.config.schema import Config
from moco.data.containers.cache import indexed
from moco.data.containers.part import Part
from moco.data.content import keys_of
from moco.data.readers.sample import Packed, band_axis
from moco.data.readers.stored import needs_floats
from moco.errors import MocoError
from moco.system.files import atomic

log = logging.getLogger("moco")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, EOFError, BadZipFile, zlib.error, TokenError, SyntaxError) as error:
        if "object" in str(error).lower():
            raise MocoError(
                f"{path} holds Python objects, whose loading could run code. Save arrays of numbers or of text."
            ) from error
        raise MocoError(f"{path} is cut short, damaged or no NumPy file ({error}). Copy it again.") from error


def _mapped(file: Path, path: Path, config: Config) -> np.ndarray:
    """(N, C, H, W)."""
    with _reading(path):
        images = np.lib.format.open_memmap(file, "r")
    shape, given = images.shape, config.data.band_axis
    if images.dtype.kind not in "biuf" or images.ndim not in (3, 4) or not all(shape[1:]):
        raise MocoError(
            f"{path} holds {images.dtype} of shape {shape}. Images are real numbers, of shape (N, height, width), "
            "(N, height, width, bands) or (N, bands, height, width)."
        )
    if images.ndim == 3:
        if band_axis(shape) == 2 and not given:
            raise MocoError(
                f"{path} has the shape {shape}, like one image with its bands last. Where each file is one image, "
                "set data.suffixes=npy. If it holds many grey images, set data.band_axis=first."
            )
        return images[:, None]
    if (axis := {"first": 0, "last": 2}[given] if given else band_axis(shape[1:])) is None:
        raise MocoError(f"{path} has the shape {shape}, so its bands could be first or last. Set data.band_axis.")
    return np.moveaxis(images, axis + 1, 1)


def _labels(labels: np.ndarray, count: int, name: str) -> pa.Array:
    if labels.shape not in ((count,), (count, 1)) or labels.dtype.kind not in "biufUS":
        raise MocoError(f"{name} holds {labels.dtype} of shape {labels.shape}, not a class for each of {count} images.")
    values = labels.ravel().astype(labels.dtype.newbyteorder("="))
    text = pa.array(values.astype(float) if values.dtype.kind == "f" else values, from_pandas=True).cast(pa.string())
    return pc.utf8_trim_whitespace(text).fill_null("")


def _part(path: Path, member: str, config: Config) -> Part:
    def build(copy: Path) -> pa.Table:
        if member:  # it may be compressed
            with _reading(path), ZipFile(path) as archive, archive.open(f"{member}.npy") as packed, atomic(copy) as out:
                shutil.copyfileobj(packed, out)
        images = _mapped(copy if member else path, path, config)
        return pa.table({"whole": keys_of(map(np.ascontiguousarray, images))})

    index, copy = indexed(path, (member, config.data.band_axis), build)
    images, shown = _mapped(copy if member else path, path, config), f"{path}:{member}" if member else str(path)
    count, bands, height, width = images.shape
    log.info("%s: %s images of %d × %d × %d (height, width, bands).", shown, f"{count:,}", height, width, bands)
    kinds = {"bands": np.full(count, bands, np.int16), "deep": np.full(count, needs_floats(images.dtype, bands))}
    index = pa.table({"glance": index["whole"], "whole": index["whole"]} | kinds)
    return Part(path, index, lambda row: Packed(f"{shown}:{row}", partial(images.__getitem__, row)), member)


def _with_labels(part: Part, labels: np.ndarray | None, name: str, unread: list[str]) -> Part:
    with _reading(part.path):
        index = part.index
        index = index if labels is None else index.append_column("label", _labels(labels, len(index), name))
    return Part(part.path, index, part.sample, part.member, {f"array named {name}": 1 for name in unread})


def _names(config: Config) -> tuple[str, str]:
    image, label = config.columns.image, config.columns.label
    return "images" if image == "image" else image, "labels" if label == "label" else label


def labels_beside(path: Path, config: Config) -> Path:
    """`train_labels.npy` goes with `train_images.npy` or `train.npy`, and `labels.npy` with `images.npy`."""
    image, label = _names(config)
    return path.with_stem(path.stem.replace(image, label) if image in path.stem else f"{path.stem}_{label}")


def open_npy(path: Path, config: Config) -> list[Part]:
    with _reading(beside := labels_beside(path, config)):
        labels = np.lib.format.open_memmap(beside, "r") if beside.exists() else None
    return [_with_labels(_part(path, "", config), labels, str(beside), [])]


def open_npz(path: Path, config: Config) -> list[Part]:
    """`images` and `labels`, or `train_images`, `train_labels` and so on."""
    image, label = _names(config)
    with _reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        pairs = {name: name.replace(image, label) for name in arrays.files if image in (name, *name.split("_"))}
        if not pairs:
            raise MocoError(f"{path} has no array {image}, only {', '.join(arrays.files)}. Set columns.image.")
        labels = {name: np.asarray(arrays[other]) for name, other in pairs.items() if other in arrays.files}
        unread = [name for name in arrays.files if name not in (*pairs, *pairs.values())]
    return [
        _with_labels(_part(path, name, config), labels.get(name), f"{path}:{other}", unread * (not number))
        for number, (name, other) in enumerate(pairs.items())
    ]
