"""A user's map-style data sets, such as torchvision's and Hugging Face's. Every item is read once at the start."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from moco.config.schema import Columns, Config
from moco.data.content import key_of
from moco.data.images.decode import eight_bit
from moco.data.images.formats import DESCRIPTION, bands_of
from moco.data.readers.packed import SEVERAL_LABELS
from moco.data.table import SPLITS, File, Sample, SampleTable
from moco.errors import MocoError
from moco.system.printing import Ticker
from moco.system.seeding import seeded

log = logging.getLogger("moco")
_SEVERAL = object()  # the label of an item that has several


def _is_picture(value: Any) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) in (2, 3)


def _as_image(value: Any) -> Image.Image:
    if isinstance(value, Image.Image):
        if value.mode.startswith(("I", "F")):
            raise ValueError("has more than 8 bits. Save such images as files, and use the folder recipe")
        value.load()
        return value
    if not _is_picture(value):
        raise ValueError(f"is {type(value).__name__}, and no image")
    pixels = np.asarray(value)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and (isinstance(value, torch.Tensor) or pixels.shape[2] > 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3):
        raise ValueError(f"has shape {tuple(value.shape)}, and an image has one or three channels")
    levels = pixels * 255.0 if pixels.dtype.kind in "fb" else pixels
    if not (levels.min() >= 0 and levels.max() <= 255 and np.abs(levels - levels.round()).max() < 0.01):
        raise ValueError(
            f"has values from {pixels.min():.3g} to {pixels.max():.3g} that are not 256 levels. Give 8-bit images, or "
            "floats as ToTensor makes them; normalising and resizing belong to the views"
        )
    return Image.fromarray((levels[..., 0] if pixels.shape[2:] == (1,) else levels).round().astype(np.uint8))


def _class_names(dataset: Any, column: str) -> list[Any]:
    """As torchvision and Hugging Face keep them."""
    if isinstance(dataset, torch.utils.data.Subset):
        return _class_names(dataset.dataset, column)
    features = getattr(dataset, "features", None)
    names = (
        getattr(features.get(column), "names", ()) if isinstance(features, Mapping) else getattr(dataset, "classes", ())
    )
    return list(names) if isinstance(names, Sequence) else []


def _as_label(label: Any) -> Any:
    """A whole number or a name; None where there is none."""
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(label, list | tuple) and all(isinstance(one, int | float | str) for one in label):
        if len(label) != 1:
            return _SEVERAL
        (label,) = label
    if not isinstance(label, int | str | None):
        raise ValueError(f"has the label {label!r:.40}, and a label is a whole number or a name")
    return None if label == -1 else label


@dataclass(frozen=True)
class _Items:
    """One split of a data set."""

    name: str
    dataset: Any
    columns: Columns
    turn: AbstractContextManager[Any]  # a lock, unless threads may share the data set: many share a file handle

    def _fields(self, item: Any) -> tuple[Any, Any]:
        if not isinstance(item, Mapping):
            return (item[0], item[1] if len(item) > 1 else None) if isinstance(item, Sequence) else (item, None)
        pictures = [self.columns.image] if self.columns.image in item else [k for k in item if _is_picture(item[k])]
        if len(pictures) != 1:
            raise ValueError(f"has the keys {', '.join(map(str, item))}. Name its image in columns.image")
        if self.columns.label not in item and (near := [key for key in item if "label" in str(key).lower()]):
            raise ValueError(f"has no `{self.columns.label}`, but {', '.join(near)}. Name one in columns.label")
        return item[pictures[0]], item.get(self.columns.label)

    def item(self, number: int) -> tuple[Image.Image, Any]:
        with self.turn:
            item = self.dataset[number]
            try:
                picture, label = self._fields(item)
                return _as_image(picture), _as_label(label)
            except ValueError as error:
                raise MocoError(f"{self.name} item {number} {error}.") from None

    def sample(self, number: int) -> Sample:
        return Sample(f"{self.name} item {number}", lambda: self.item(number)[0])

    def is_random(self, number: int) -> bool:
        seen = set()
        for seed in range(4):
            with seeded(seed):
                seen.add(self.item(number)[0].tobytes())
        return len(seen) > 1


def _read(items: _Items, split: int) -> tuple[SampleTable, list[Any]]:
    """With each item's label."""
    ticker, rows, labels = Ticker(f"Reading {items.name} items", len(items.dataset)), [], []
    for number in range(len(items.dataset)):
        image, label = items.item(number)
        bands = bands_of(image)
        key = key_of(repr((bands, *image.size)).encode() + eight_bit(image, bands).tobytes())
        rows.append(dict(zip(DESCRIPTION, (key, bands, False, 0))))
        labels.append(label)
        ticker.advance(1)
    file = File(Path(SPLITS[split]), split=split, sample=items.sample)
    return SampleTable.of(file, pa.Table.from_pylist(rows, pa.schema(DESCRIPTION)), "item"), labels


def _named(label: Any, names: list[Any]) -> Any:
    return str(names[label]) if isinstance(label, int) and 0 <= label < len(names) else label


def read_datasets(of: Callable[[str], Any], name: str, config: Config) -> SampleTable:
    """`of` gives a split's data set, or None."""
    with seeded(0):  # a split that is drawn at random is then the same for every seed
        sets = {split: dataset for split in SPLITS if (dataset := of(split)) is not None}
    if "train" not in sets:
        raise MocoError(f"{name} has no train split.")
    for split, dataset in sets.items():
        by_column = isinstance(dataset, Mapping) or hasattr(dataset, "iloc")  # as a pandas frame is
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or by_column:
            raise MocoError(f"{name}: the {split} split is {type(dataset).__name__}, not a map-style data set.")
    if not len(sets["train"]):
        raise MocoError(f"{name}: the train split is empty.")
    log.info("Reading %s: %s.", name, ", ".join(f"{len(dataset):,} {split} items" for split, dataset in sets.items()))
    turn: Any = threading.Lock() if config.data.workers is None else nullcontext()
    names = {split: _class_names(dataset, config.columns.label) for split, dataset in sets.items()}
    # Each ImageFolder numbers the classes that it has, so where the lists differ, only names agree.
    by_name = all(names.values()) and any(own != names["train"] for own in names.values())
    tables, found = [], []
    for split, dataset in sets.items():
        items = _Items(f"{name}: {split}", dataset, config.columns, turn)
        if any(map(items.is_random, range(min(4, len(dataset))))):  # views are made again from an item and a seed
            raise MocoError(
                f"{name} gives another image each time. Take its random transform out, and pass it as views."
            )
        table, labels = _read(items, SPLITS.index(split))
        tables.append(table)
        found += [_named(label, names[split]) for label in labels] if by_name else labels
    if any(label is _SEVERAL for label in found):
        log.warning(SEVERAL_LABELS, name)
        found = [None] * len(found)
    classes = sorted(set(found) - {None}, key=lambda label: (isinstance(label, str), label))
    label_of = {label: index for index, label in enumerate(classes)}
    return replace(
        SampleTable.joined(tables).with_cells(label=list(map(str, found))),
        labels=np.array([label_of.get(label, -1) for label in found]),
        classes=[str(_named(label, names["train"])) for label in classes],
    )
