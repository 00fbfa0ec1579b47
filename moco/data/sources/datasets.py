"""A user's map-style data sets as a source. Every item is read once at the start, for its label and its content."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from moco.config.schema import Config
from moco.data.census import SPLITS, Contents, Inventory
from moco.data.content import keys_of, text_keys
from moco.data.draws import hashed
from moco.data.holdout import Samples
from moco.data.readers import decode
from moco.data.readers.items import Rows
from moco.data.source import Source
from moco.data.sources.divided import source_of
from moco.data.sources.hold import stays_resident, streamed
from moco.data.sources.stores import IMAGENET, Images, Resident, image_spec
from moco.data.views.augment import Augmenter
from moco.errors import MocoError
from moco.system.seeding import seeded

log = logging.getLogger("moco")


def _require_fixed(rows: Rows) -> None:
    """Views are made again from an item and a seed, so an item must not be random itself."""
    for row in np.flatnonzero(rows.number < 4).tolist():
        seen = set()
        for seed in range(4):
            with seeded(seed):
                seen.add(rows.item(row)[0].tobytes())
        if len(seen) > 1:
            raise MocoError(
                f"{rows.name} gives another image each time. Take its random transform out, and pass it as views."
            )


def _labels(rows: Rows, found: list[Any]) -> tuple[np.ndarray | None, list[str], np.ndarray]:
    """Each row's class, the classes' names, and which rows can be used. A held-out split without labels cannot."""
    known = np.array([label is not None for label in found])
    for index, split in enumerate(rows.splits):
        if 0 < (count := known[rows.split == index].sum()) < (rows.split == index).sum():
            raise MocoError(f"{rows.name}: only {count:,} items of the {split} split have a label. Label all, or none.")
    if not known[0]:
        return None, [], np.ones_like(known)
    classes = sorted({label for label in found if label is not None}, key=lambda label: (isinstance(label, str), label))
    index_of = {label: index for index, label in enumerate(classes)}
    return np.array([index_of.get(label, -1) for label in found]), [rows.class_name(label) for label in classes], known


def _hold(rows: Rows, shapes: list[tuple[int, int, int]], config: Config, device: torch.device, like: Any) -> Images:
    data, side = config.data, int(np.median([min(shape[1:]) for shape in shapes]))
    channels = len(data.mean) if data.mean else max(shape[0] for shape in shapes)
    moments = IMAGENET if channels == 3 else ([float(np.mean(IMAGENET[0]))], [float(np.mean(IMAGENET[1]))])
    spec = like or image_spec(data, channels, min(224, max(8, side)), moments)
    alike = all(shape[1:] == (side, side) for shape in shapes)
    if not stays_resident(data, spec, len(rows), side, alike):
        return streamed(rows, spec, config, device, new=not like)
    pixels = np.empty((len(rows), spec["channels"], side, side), dtype=np.uint8)
    for row in range(len(rows)):
        pixels[row] = decode.as_array(decode.decode(rows.item(row)[0], spec["channels"]))
    return Resident(pixels, Augmenter(config.augment, spec, device))


def open_datasets(
    of: Callable[[str], Any], name: str, config: Config, device: torch.device, like: Any = None
) -> Source:
    """`of` gives a split's data set, or None."""
    with seeded(0):  # a split that is drawn at random is then the same for every seed
        sets = {split: dataset for split in SPLITS if (dataset := of(split)) is not None}
    if "train" not in sets:
        raise MocoError(f"{name} has no train split.")
    rows = Rows(name, sets, config.columns, parallel=config.data.workers is not None)
    if not len(sets["train"]):
        raise MocoError(f"{name}: the train split is empty.")
    log.info("Reading %s: %s.", name, ", ".join(f"{len(dataset):,} {split} items" for split, dataset in sets.items()))
    _require_fixed(rows)
    keys, found, shapes = np.empty(len(rows), dtype=np.uint64), [], []
    for row in range(len(rows)):
        image, label = rows.item(row)
        grey = image.mode in ("1", "L", "LA")
        shapes.append((1 if grey else 3, *image.size))
        keys[row] = keys_of([repr(shapes[-1]).encode() + decode.decode(image, shapes[-1][0]).tobytes()])[0]
        found.append(label)
    labels, classes, usable = _labels(rows, found)
    if not usable.all():
        log.info("%d held-out items have no label, and are not scored.", (~usable).sum())
    declared = np.where(usable, np.array([SPLITS.index(split) for split in sets])[rows.split], -1)
    digests = hashed(keys, text_keys(map(str, found)), declared)
    inventory = Inventory(rows.splits, rows.split, rows.number, "item", digests)
    samples = Samples(inventory, Contents.single(keys), declared, labels)

    def hold(used: np.ndarray, _: range) -> Images:
        return _hold(rows.take(used), [shapes[row] for row in used], config, device, like)

    return source_of(samples, classes, config.data, hold, keys.__getitem__)
