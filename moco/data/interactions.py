"""Users and the items they chose. The views are a user, a chosen item, and an item that the user ignored."""

import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from moco.config.schema import Config
from moco.data.draws import subset, uniform
from moco.data.numbers import NUMBER
from moco.data.records import Table, distinct
from moco.data.source import Items, Retrieval, Seeds, Source, fingerprint
from moco.data.splits import name_the_unread, table_files
from moco.data.tables import read_table
from moco.device import upload
from moco.errors import MocoError

log = logging.getLogger("moco")
_HELD_OUT_SHARE = 0.1


def _seconds(table: Table, row: int, cell: str) -> float:
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        raise table.error(row, f"the time {cell[:40]!r} is neither a number nor a date like 2024-01-31.") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _times(table: Table) -> np.ndarray:
    numeric = pc.match_substring_regex(table.column("time"), NUMBER).to_numpy()
    if numeric.all():
        return table.numbers("time")
    times, dates = np.empty(len(table)), table.take(np.flatnonzero(~numeric))
    times[numeric] = table.take(np.flatnonzero(numeric)).numbers("time")
    times[~numeric] = [_seconds(dates, row, cell) for row, cell in enumerate(dates.texts("time"))]
    return times


def _read(config: Config) -> Table:
    root, least = Path(config.data.root or ""), config.data.min_score
    files = table_files(root)
    files = [path for path in files if path.stem.lower() == "ratings"] or files
    if len(files) != 1:
        raise MocoError(f"{root} has {len(files)} tables. Set data.root to the file to read.")
    table = read_table(files[0], config.columns, ("user", "item", "time", *["rating"] * (least is not None)))
    name_the_unread(root, files)
    if least is not None:
        count, table = len(table), table.take(np.flatnonzero(table.numbers("rating") >= least))
        if not table:
            raise MocoError(f"No rating reaches data.min_score={least:g}.")
        log.info("%d of %d ratings are at least data.min_score=%g, and count as chosen.", len(table), count, least)
    return table.with_ids(config.data, "user", "item")


def _in_time_order(config: Config) -> tuple[Sequence[list[str]], np.ndarray]:
    """The names of the users and of the items, and the rows (user, item) sorted by user and then by time."""
    table = _read(config)
    names, (users, items) = zip(*(distinct(table.column(side)) for side in ("user", "item")))
    return names, np.stack([users, items], 1)[np.lexsort((items, _times(table), users))]


class Interactions(Source):
    view_count = 3

    def __init__(self, config: Config, device: torch.device, like: dict[str, Any] | None = None) -> None:
        names, pairs = _in_time_order(config)
        self.inputs = [{"kind": "id", "names": side, "width": config.model.dim} for side in names]
        if like and like != self.inputs[0]:
            raise MocoError("This encoder knows only the users and items that it was trained on.")
        self.device, self._item_count = device, len(names[1])

        # Each user's latest tenth is the test split, and the tenth before it the validation split.
        counts = np.bincount(pairs[:, 0])
        later = counts.cumsum()[pairs[:, 0]] - 1 - np.arange(len(pairs))
        tenth = np.where(counts > 2, np.ceil(counts * _HELD_OUT_SHARE), 0)[pairs[:, 0]]
        newest = tenth if config.data.held_out == "validation" else 0
        seen, held_out = pairs[later >= newest + tenth], pairs[(later >= newest) & (later < newest + tenth)]
        self._pairs = seen[subset(len(seen), config.data.limit)]
        self.size, self.fingerprint = len(self._pairs), fingerprint(self._pairs)

        chosen = np.unique(seen[:, 0] * self._item_count + seen[:, 1])
        self._chosen_count = np.bincount(chosen // self._item_count, minlength=len(counts))
        self._first = self._chosen_count.cumsum() - self._chosen_count
        # For each chosen item, its user's offset plus the number of ignored items below it: ascending.
        self._gaps = chosen - (np.arange(len(chosen)) - self._first[chosen // self._item_count])
        held_out = held_out[~np.isin(held_out[:, 0] * self._item_count + held_out[:, 1], chosen)]
        if len(held_out):
            popularity = np.bincount(self._pairs[:, 1], minlength=self._item_count)
            towers = [Items(len(side), self._upload, view) for view, side in enumerate(names)]
            self.benchmark = Retrieval(towers[0], towers[1], held_out, excluded=seen, popularity=popularity)

    def _upload(self, indices: np.ndarray) -> Tensor:
        return upload(indices, self.device)

    def _ignored(self, users: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """For each user, a uniform draw from the items not chosen in training."""
        nth = (uniform(seeds, 1)[:, 0] * (self._item_count - self._chosen_count[users])).astype(np.int64)
        passed = np.searchsorted(self._gaps, users * self._item_count + nth, side="right") - self._first[users]
        return (nth + passed) % self._item_count  # a user who chose everything wraps round

    def views(self, ids: np.ndarray, seeds: Seeds) -> list[Tensor]:
        pairs = self._pairs[ids]
        return [
            self._upload(pairs[:, view] if view < 2 else self._ignored(pairs[:, 0], row)) for view, row in seeds.items()
        ]
