"""Digits, Fashion-MNIST and CIFAR."""

import gzip
import logging
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from moco.data.content import keys_of
from moco.data.readers.arrays import array_cells
from moco.data.table import SPLITS, TEST, TRAIN, File, Sample, SampleTable
from moco.errors import MocoError
from moco.system.files import cache_folder

log = logging.getLogger("moco")
_GARMENTS = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
_DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def _split(name: str, split: int, pixels: np.ndarray) -> SampleTable:
    def sample(row: int) -> Sample:
        return Sample(f"{name} {SPLITS[split]} image {row}", partial(pixels.__getitem__, row))

    file = File(Path(f"{name} {SPLITS[split]}"), split=split, sample=sample, pixels=pixels)
    return SampleTable.of(file, array_cells(pixels, keys_of(pixels)), "image")


def _table(name: str, pixels: np.ndarray, labels: np.ndarray, training: int, classes: list[str]) -> SampleTable:
    """Of the images (N, C, H, W), the first are for training and the rest for the test."""
    log.info("Read %s: %s training images in %d classes.", name, f"{training:,}", len(classes))
    pixels = np.ascontiguousarray(pixels)
    table = SampleTable.joined([_split(name, TRAIN, pixels[:training]), _split(name, TEST, pixels[training:])])
    return replace(table, labels=labels.astype(np.int64), classes=classes)


def read_digits() -> SampleTable:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (digits.images[:, None] * (255 / 16)).round().astype(np.uint8)
    return _table("digits", pixels, digits.target, len(pixels) - 450, list("0123456789"))


def _download(dataset: str) -> Path:
    import torchvision

    root = cache_folder()
    try:
        with FileLock(root / "download.lock"):  # ranks and trials that start together download once
            getattr(torchvision.datasets, dataset)(root, download=True)
    except (OSError, RuntimeError) as error:
        raise MocoError(f"{dataset} could not be downloaded. Set data.root to a copy on disk.\n{error}") from error
    return root


def _idx(folder: Path, name: str, shape: tuple[int, ...]) -> np.ndarray:
    path = folder / name if (folder / name).is_file() else folder / f"{name}.gz"
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        count = int.from_bytes(content[4:8], "big")
        return np.frombuffer(content, np.uint8, offset=16 if shape else 8).reshape(count, *shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise MocoError(f"{path} is missing or damaged: {error}") from error


def read_fashion(root: str | None) -> SampleTable:
    base = Path(root) if root else _DEBIAN if _DEBIAN.is_dir() else _download("FashionMNIST")
    folders = [
        folder for folder in (base, base / "raw", base / "FashionMNIST/raw") if any(folder.glob("train-images-*"))
    ]
    if not folders:
        raise MocoError(f"data.root: {base} holds no train-images-idx3-ubyte.gz.")
    pixels = [_idx(folders[0], f"{split}-images-idx3-ubyte", (1, 28, 28)) for split in ("train", "t10k")]
    labels = [_idx(folders[0], f"{split}-labels-idx1-ubyte", ()) for split in ("train", "t10k")]
    if list(map(len, pixels)) != list(map(len, labels)):
        raise MocoError(f"data.root: the images and labels in {folders[0]} differ in number.")
    return _table("fashion-mnist", np.concatenate(pixels), np.concatenate(labels), len(pixels[0]), _GARMENTS)


def read_cifar(name: str, root: str | None) -> SampleTable:
    import torchvision

    dataset = getattr(torchvision.datasets, name.upper())
    base = Path(root) if root else _download(name.upper())
    try:
        # These files are pickles. torchvision compares them with the published checksums before it reads them.
        train, test = (
            dataset(base.parent if base.name == dataset.base_folder else base, train=t) for t in (True, False)
        )
    except RuntimeError as error:
        raise MocoError(
            f"data.root: {base} holds neither an intact {dataset.base_folder} nor train/ and test/ image folders."
        ) from error
    pixels = np.concatenate([train.data, test.data]).transpose(0, 3, 1, 2)
    return _table(name, pixels, np.array(train.targets + test.targets), len(train), train.classes)
