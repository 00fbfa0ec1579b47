"""Images in `.npy` and `.npz` arrays, mapped from the disk. Pickles are never loaded."""

import logging
import os
import posixpath
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile, ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moco.config.schema import Config, Data
from moco.data.cache import indexed, state_of
from moco.data.content import key_of, keys_of
from moco.data.evidence import family, name_folders, splits_called
from moco.data.images.formats import band_axis, needs_floats
from moco.data.readers.packed import SEVERAL_LABELS, changed
from moco.data.table import File, Sample, SampleTable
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


def array_cells(pixels: np.ndarray, keys: np.ndarray | pa.ChunkedArray) -> pa.Table:
    """The description of images (N, C, H, W), as an index has it."""
    count, bands = pixels.shape[:2]
    deep = np.full(count, needs_floats(pixels.dtype, bands))
    return pa.table(
        {"key": keys, "bands": np.full(count, bands, np.int16), "deep": deep, "bits": np.zeros(count, np.int8)}
    )


def _with_labels(table: SampleTable, labels: np.ndarray | None, name: str) -> SampleTable:
    if labels is None:
        return table
    if labels.ndim not in (1, 2) or len(labels) != len(table) or labels.dtype.kind not in "biufUS":
        raise MocoError(
            f"{name} holds {labels.dtype} of shape {labels.shape}, not a class for each of {len(table)} images."
        )
    if labels.size > len(table):
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            log.warning(SEVERAL_LABELS, name)
            return table
        labels = labels.argmax(1)  # one-hot
    values = labels.ravel().astype(float if labels.dtype.kind == "f" else labels.dtype.newbyteorder("="))
    with _reading(table.files[0].path):
        text = pa.array(values, from_pandas=True).cast(pa.string())
    return table.with_cells(label=pc.utf8_trim_whitespace(text).fill_null(""))


def _read_array(path: Path, array: str, config: Config, unread: Sequence[str] = ()) -> SampleTable:
    def build(copy: Path) -> pa.Table:
        if array:  # it may be compressed
            with _reading(path), ZipFile(path) as archive, archive.open(f"{array}.npy") as packed, atomic(copy) as out:
                shutil.copyfileobj(packed, out)
        return pa.table({"key": keys_of(map(np.ascontiguousarray, _mapped(copy if array else path, path, config)))})

    index, copy = indexed(path, (array, config.data.band_axis), build)
    state, keys = state_of(path.stat()), index["key"].to_numpy()
    images, shown = _mapped(copy if array else path, path, config), f"{path}:{array}" if array else str(path)
    count, bands, height, width = images.shape
    log.info("%s: %s images of %d × %d × %d (height, width, bands).", shown, f"{count:,}", height, width, bands)

    def load(row: int) -> np.ndarray:
        """The map of an .npy file shows whatever is written there later. That of an unpacked copy does not."""
        with suppress(OSError, MocoError, IndexError):
            if array or state_of(os.stat(path)) == state:
                return np.array(images[row])
            image = np.array(_mapped(path, path, config)[row], order="C")
            if key_of(image) == keys[row]:
                return image
        raise changed(path)

    def sample(row: int) -> Sample:
        return Sample(f"{shown}:{row}", partial(load, row))

    file = File(path, array=array, sample=sample, pixels=images, unread={f"array named {name}": 1 for name in unread})
    return SampleTable.of(file, array_cells(images, keys), "sample")


def _names(config: Config) -> tuple[str, str]:
    image, label = config.columns.image, config.columns.label
    return "images" if image == "image" else image, "labels" if label == "label" else label


def labels_beside(path: Path, config: Config) -> Path:
    """`train_labels.npy` goes with `train_images.npy` or `train.npy`, and `labels.npy` with `images.npy`."""
    image, label = _names(config)
    return path.with_stem(path.stem.replace(image, label) if image in path.stem else f"{path.stem}_{label}")


def require_stacks(root: Path, names: Sequence[str], data: Data, asks: bool) -> None:
    """The bands of one image would pass for as many grey images, and so would a stack of masks."""
    folders = list(map(posixpath.dirname, names))
    for name, folder, named in zip(names, folders, name_folders(folders, data)):
        if folder and not splits_called([posixpath.basename(folder)], data) and named.depth != folder.count("/"):
            raise MocoError(
                f"{root / name} lies in a folder that is named for no split. Where each file is one image, set "
                "data.suffixes=npy. Arrays of many images belong in data.root itself, or in its split folders."
            )
    kinds = {
        " ".join(word for word in family(posixpath.basename(name)).split() if not splits_called([word], data)): name
        for name in names
    }
    if asks and len(kinds) > 1 and not data.files:
        first, second, *_ = kinds.values()
        raise MocoError(
            f"{root} holds arrays of several kinds, such as {first} and {second}. "
            "Choose the images in data.files, or read all with data.files=*."
        )


def read_npy(path: Path, config: Config) -> SampleTable:
    beside = labels_beside(path, config)
    with _reading(beside):
        labels = np.lib.format.open_memmap(beside, "r") if beside.exists() else None
    return _with_labels(_read_array(path, "", config), labels, str(beside))


def read_npz(path: Path, config: Config) -> SampleTable:
    """`images` and `labels`, or `train_images`, `train_labels` and so on."""
    image, label = _names(config)
    with _reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        pairs = {name: name.replace(image, label) for name in arrays.files if image in (name, *name.split("_"))}
        if not pairs:
            raise MocoError(f"{path} has no array {image}, only {', '.join(arrays.files)}. Set columns.image.")
        labels = {name: np.asarray(arrays[other]) for name, other in pairs.items() if other in arrays.files}
        unread = [name for name in arrays.files if name not in (*pairs, *pairs.values())]
    tables = [
        _with_labels(_read_array(path, name, config, () if number else unread), labels.get(name), f"{path}:{other}")
        for number, (name, other) in enumerate(pairs.items())
    ]
    return SampleTable.joined(tables)
