"""A user's own images in a container, under the rules of a folder."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from moco.config.schema import Config
from moco.data.census import SPLITS, Contents, Inventory
from moco.data.containers.annotations import classes_of, splits_of
from moco.data.containers.container import Container
from moco.data.content import among, file_keys, glance_keys, repeated, text_keys
from moco.data.draws import hashed
from moco.data.format_one import STAMP
from moco.data.holdout import Samples
from moco.data.ledger import read_ledger
from moco.data.notices import counted, some
from moco.data.source import Source
from moco.data.sources.divided import source_of
from moco.data.sources.hold import Moments, hold_images, unreadable_rows
from moco.data.sources.stores import Images
from moco.errors import MocoError

log = logging.getLogger("moco")


def _identify(container: Container, meaning: np.ndarray) -> tuple[Inventory, Contents]:
    """A packed image has the key that its file would have, so a run knows it in any container."""
    titles = list(map(container.title, container.parts))
    if container.has("path"):
        paths = list(map(str, container))
        glances = glance_keys(paths)
        inventory = Inventory(titles, container.part, container.numbers("line"), "line", hashed(glances, meaning))
        return inventory, Contents.single(file_keys(paths, glances), paths)
    glances, wholes = container.numbers("glance"), container.numbers("whole")
    contents = Contents.single(np.where(repeated(glances), wholes, glances))
    inventory = Inventory(titles, container.part, container.number, "sample", hashed(wholes, meaning))
    return inventory, replace(contents, aliases=(glances, wholes))


def _skipped(container: Container, declared: np.ndarray, config: Config, like: dict[str, Any] | None) -> np.ndarray:
    """A run goes on with the training samples that it began with. Any that fail later get a stand-in."""
    if config.data.bad_files != "skip":
        for row in np.flatnonzero(declared >= 0) if container.has("path") else ():
            if not os.path.isfile(container[row]):
                raise MocoError(
                    f"{container.parts[container.part[row]].path}, line {container.numbers('line')[row]}: the image "
                    f"{container[row]} does not exist. Paths start from the table's folder. See data.bad_files."
                )
        return np.empty(0, dtype=np.int64)
    ledger = read_ledger(Path(config.out)) if like and config.out else None
    begun = ledger if like and ledger and ledger.stamp == like.get(STAMP) else None
    if begun and len(begun.inventory.digests) != len(container):
        begun = None
    rows = np.flatnonzero(declared > 0 if begun else declared >= 0)
    bad = rows[unreadable_rows(container.take(rows), config.data, like)]
    return np.union1d(bad, np.array(begun.skipped if begun else [], dtype=np.int64))


def _set_aside(samples: Samples, unscored: np.ndarray) -> np.ndarray:
    """Held-out rows without a label cannot be scored, and their content stays out of training all the same."""
    keys, train = samples.contents.keys, samples.declared == 0
    log.info(
        "Left out %s without a label: neither trained on nor scored.", counted(int(unscored.sum()), "held-out sample")
    )
    if (shared := train & among(keys, keys[unscored])).any():
        names = some([samples.inventory.name(row) for row in np.flatnonzero(shared)[:3]])
        if shared.sum() == train.sum():
            raise MocoError(f"All training samples share content with held-out ones, such as {names}.")
        which = counted(int(shared.sum()), "training sample")
        log.warning("Left out %s that share content with held-out ones, such as %s.", which, names)
    return np.where(unscored | shared, -1, samples.declared)


def open_container(
    container: Container, config: Config, device: torch.device, like: dict[str, Any] | None, moments: Moments
) -> Source:
    data = config.data
    declared = splits_of(container, Path(data.root or ""), data)
    labels, classes = classes_of(container, declared, config)
    sizes = ", ".join(
        f"{count:,} {split}" for index, split in enumerate(SPLITS) if (count := (declared == index).sum())
    )
    log.info("%s, %s.", sizes, f"in {len(classes)} classes ({some(classes)})" if classes else "without labels")
    meaning = hashed(declared, 0 if labels is None else text_keys([*classes, ""])[labels])
    samples = Samples(*_identify(container, meaning), declared, labels)
    if (unscored := (declared > 0) & (labels is None or labels < 0)).any():
        samples = replace(samples, declared=_set_aside(samples, unscored))

    def hold(used: np.ndarray, training: range) -> Images:
        groups = np.zeros(len(used), dtype=np.int8) if labels is None else labels[used]
        return hold_images(container.take(used), config, device, like, moments, training, groups)[0]

    def identify(rows: np.ndarray) -> np.ndarray:
        """A file that stopped the run may be replaced, so files count by their place alone."""
        return rows if container.has("path") else samples.inventory.digests[rows]

    skipped = _skipped(container, samples.declared, config, like).tolist()
    return source_of(samples, classes, data, hold, identify, skipped)
