"""The items of map-style data sets, such as torchvision's and Hugging Face's, as 8-bit images and labels."""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image

from moco.config.schema import Columns
from moco.errors import MocoError

T = TypeVar("T")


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


class Rows:
    """Several data sets end to end. Unless `parallel`, one item is read at a time: many share a file handle."""

    def __init__(self, name: str, sets: Mapping[str, Any], columns: Columns, parallel: bool) -> None:
        for split, dataset in sets.items():
            if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(dataset, Mapping):
                raise MocoError(f"{name}: the {split} split is {type(dataset).__name__}, not a map-style data set.")
        self.name, self.splits, self.sets, self.columns = name, list(sets), list(sets.values()), columns
        self.split = np.repeat(np.arange(len(sets)), [len(dataset) for dataset in self.sets])  # of each row
        self.number = np.concatenate([np.arange(len(dataset)) for dataset in self.sets])  # within its split
        self._names = [_class_names(dataset, columns.label) for dataset in self.sets]
        # Each ImageFolder numbers the classes that it has, so where the lists differ, only names agree.
        self._by_name = all(self._names) and any(names != self._names[0] for names in self._names)
        self._turn: AbstractContextManager[Any] = nullcontext() if parallel else threading.Lock()

    def __len__(self) -> int:
        return len(self.split)

    def take(self, rows: np.ndarray) -> "Rows":
        some = copy.copy(self)
        some.split, some.number = self.split[rows], self.number[rows]
        return some

    def _fields(self, item: Any) -> tuple[Any, Any]:
        if not isinstance(item, Mapping):
            return (item[0], item[1] if len(item) > 1 else None) if isinstance(item, Sequence) else (item, None)
        pictures = [self.columns.image] if self.columns.image in item else [k for k in item if _is_picture(item[k])]
        if len(pictures) != 1:
            raise ValueError(f"has the keys {', '.join(map(str, item))}. Name its image in columns.image")
        if self.columns.label not in item and (near := [key for key in item if "label" in str(key).lower()]):
            raise ValueError(f"has no `{self.columns.label}`, but {', '.join(near)}. Name one in columns.label")
        return item[pictures[0]], item.get(self.columns.label)

    def item(self, row: int) -> tuple[Image.Image, Any]:
        """The label is a number or a name; None or −1 where there is none."""
        with self._turn:
            item = self.sets[self.split[row]][int(self.number[row])]
            try:
                picture, label = self._fields(item)
                label = label.item() if getattr(label, "ndim", None) == 0 else label
                if not isinstance(label, int | str | None):
                    raise ValueError(f"has the label {label!r:.40}, and a label is a whole number or a name")
                if label in (None, -1):
                    return _as_image(picture), None
                return _as_image(picture), self.class_name(label, self.split[row]) if self._by_name else label
            except ValueError as error:
                raise MocoError(
                    f"{self.name}: {self.splits[self.split[row]]} item {self.number[row]} {error}."
                ) from None

    def read(self, action: Callable[[Any], T], row: int) -> T:
        return action(self.item(row)[0])

    def class_name(self, label: Any, split: int = 0) -> str:
        names = self._names[split]
        return str(names[label] if isinstance(label, int) and 0 <= label < len(names) else label)
