"""Digits, Fashion-MNIST and CIFAR."""

import gzip
import logging
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from moco.config.schema import Config
from moco.data.census import SPLITS, Contents, Inventory
from moco.data.content import keys_of, numbered
from moco.data.draws import hashed
from moco.data.format_one import splits_by_content
from moco.data.holdout import Samples, divide
from moco.data.source import Source, Spec, fingerprint
from moco.data.sources.folder import open_folder
from moco.data.sources.hold import Moments
from moco.data.sources.images import ImageSource
from moco.data.sources.stores import Resident, image_spec
from moco.data.views.augment import Augmenter
from moco.errors import MocoError
from moco.system.files import cache_folder

log = logging.getLogger("moco")
Loaded = tuple[np.ndarray, np.ndarray, int, list[str]]  # pixels (N, C, H, W), labels, training rows, class names
_GARMENTS = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
_DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def _digits() -> Loaded:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (digits.images[:, None] * (255 / 16)).round().astype(np.uint8)
    return pixels, digits.target, len(pixels) - 450, list("0123456789")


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


def _fashion(root: str | None) -> Loaded:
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
    return np.concatenate(pixels), np.concatenate(labels), len(pixels[0]), _GARMENTS


def _cifar(name: str, root: str | None) -> Loaded:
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
    pixels = np.concatenate([train.data, test.data]).transpose(0, 3, 1, 2).copy()
    return pixels, np.array(train.targets + test.targets), len(train), train.classes


def _samples(name: str, pixels: np.ndarray, labels: np.ndarray, count: int) -> Samples:
    rows, keys = np.arange(len(pixels)), keys_of(np.ascontiguousarray(pixels))
    test = (rows >= count).astype(np.int64)
    files = [f"{name} train", f"{name} test"]
    inventory = Inventory(files, test, rows - test * count, "image", hashed(keys, labels, test))
    return Samples(inventory, Contents.single(keys), test * SPLITS.index("test"), labels)


def open_digits(config: Config, device: torch.device, like: Spec | None = None) -> Source:
    return _open(_digits(), ([0.305], [0.376]), config, device, like)


def open_fashion(config: Config, device: torch.device, like: Spec | None = None) -> Source:
    return _open(_fashion(config.data.root), ([0.286], [0.353]), config, device, like)


def _open_cifar(name: str, moments: Moments, config: Config, device: torch.device, like: Spec | None = None) -> Source:
    if (root := config.data.root) and (Path(root) / "train").is_dir():
        return open_folder(config, device, like, moments)
    return _open(_cifar(name, root), moments, config, device, like)


open_cifar10 = partial(_open_cifar, "cifar10", ([0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]))
open_cifar100 = partial(_open_cifar, "cifar100", ([0.5071, 0.4865, 0.4409], [0.2673, 0.2564, 0.2762]))


def _open(loaded: Loaded, moments: Moments, config: Config, device: torch.device, like: Spec | None) -> Source:
    data, (pixels, labels, count, classes) = config.data, loaded
    spec = like or image_spec(data, pixels.shape[1], max(16, pixels.shape[2]), moments)
    if spec["channels"] != pixels.shape[1]:
        raise MocoError(f"The encoder reads {spec['channels']} channels, and {data.name} has {pixels.shape[1]}.")
    labels = labels.astype(np.int64)
    log.info("Read %s: %s training images in %d classes.", data.name, f"{count:,}", len(classes))
    census = divide(_samples(data.name, pixels, labels, count), data, splits_by_content(like))
    images = Resident(pixels, Augmenter(config.augment, spec, device))
    source = ImageSource(images, spec, census.train, census.scored, labels, classes, fingerprint(labels[census.train]))
    source.census = census
    source.content = numbered(census.contents.keys[census.train]) if splits_by_content(like) else None
    return source
