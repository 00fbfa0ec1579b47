"""With `data.bad_files=skip`, a run goes on from the listing that it began with, though a few files are lost."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from moco.config.schema import Config
from moco.data.census import Inventory
from moco.data.content import file_keys, glance_keys
from moco.data.format_one import STAMP
from moco.data.ledger import Ledger, read_ledger
from moco.data.notices import counted, some
from moco.data.readers.listing import Listing
from moco.data.sources.hold import unreadable

log = logging.getLogger("moco")
_FEW, _SHARE = 10, 0.01  # to lose more than both is to have other data


@dataclass(frozen=True)
class Files:
    listing: Listing
    inventory: Inventory
    keys: np.ndarray  # of content
    skipped: set[str]


def _read(listing: Listing) -> Files:
    glances = glance_keys(listing.paths)
    return Files(listing, listing.inventory(glances), file_keys(listing.paths, glances), set())


def _as_listed(listing: Listing, before: Inventory) -> Listing | None:
    """With the files that are gone back in their places, each in the split and class of its folder."""
    paths = [os.path.join(listing.root, name) for name in before.files]
    row_of = {os.path.dirname(path): row for row, path in enumerate(listing.paths)}
    if not set(listing.paths) <= set(paths) or any(os.path.dirname(path) not in row_of for path in paths):
        return None
    rows = [row_of[os.path.dirname(path)] for path in paths]
    labels = None if listing.labels is None else listing.labels[rows]
    return replace(listing, paths=paths, declared=listing.declared[rows], labels=labels)


def _recalled(listing: Listing, ledger: Ledger, config: Config, like: dict[str, Any]) -> Files | None:
    """None unless the only change is that a few training files can no longer be read."""
    before = ledger.inventory
    if (listed := _as_listed(listing, before)) is None:
        return None
    now = _read(listed)
    rows = np.flatnonzero(now.inventory.digests != before.digests)
    lost = [listed.paths[row] for row in rows]
    if len(lost) > max(_FEW, _SHARE * len(listed.paths)) or listed.declared[rows].any():
        return None
    if lost and unreadable(lost, config.data, like, quiet=True) != set(lost):
        return None
    if lost:
        log.warning("Going on without %s lost since the run began: %s.", counted(len(lost), "file"), some(lost))
    now.keys[rows] = before.digests[rows]  # unlike any other
    held_out = [listed.paths[row] for row in listed.needed if listed.declared[row]]
    skipped = {listed.paths[row] for row in ledger.skipped} | unreadable(held_out, config.data, like, quiet=True)
    log.warning("data.bad_files=skip left out %d of %d files.", len(skipped), len(listed.paths))
    return Files(listed, before, now.keys, skipped)


def usable_files(listing: Listing, config: Config, like: dict[str, Any] | None) -> Files:
    if config.data.bad_files != "skip":
        return _read(listing)
    ledger = read_ledger(Path(config.out)) if like and config.out else None
    if like and ledger and ledger.stamp == like.get(STAMP) and (files := _recalled(listing, ledger, config, like)):
        return files
    skipped = unreadable([listing.paths[row] for row in listing.needed], config.data, like)
    return replace(_read(listing), skipped=skipped)
