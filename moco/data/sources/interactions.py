"""Users and the items they chose. The views are a user, a chosen item, and an item that the user ignored."""

import logging
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from moco.config.schema import Config, Data
from moco.data.census import Census, Contents, Inventory
from moco.data.content import among, text_keys
from moco.data.draws import hashed, subset, uniform
from moco.data.format_one import splits_by_content
from moco.data.notices import counted, some
from moco.data.readers.numbers import NUMBER
from moco.data.readers.records import Table, distinct
from moco.data.readers.splits import name_the_unread, table_files
from moco.data.readers.tables import read_table
from moco.data.source import Items, Retrieval, Seeds, Source, fingerprint
from moco.errors import MocoError
from moco.system.device import upload

log = logging.getLogger("moco")
_HELD_OUT_SHARE = 0.1
_SIDES = ("user", "item")


def _seconds(table: Table, row: int, cell: str) -> float:
    # Spreadsheets drop leading zeros, as in 2020/1/5 9:31. With the year first, the order is not in doubt.
    padded = re.sub(r"(?<=[-/ T])(?=\d([-/: T]|$))", "0", cell).replace("/", "-")
    try:
        moment = datetime.fromisoformat(cell if "W" in cell else padded)  # the day of an ISO week has one digit
    except ValueError:
        raise table.error(row, f"the time {cell[:40]!r} is neither a number nor a date like 2024-01-31.") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _times(table: Table, data: Data) -> np.ndarray:
    numeric = pc.match_substring_regex(table.column("time"), NUMBER).to_numpy()
    if numeric.all():
        return table.numbers("time", data)
    times, dates = np.empty(len(table)), table.take(np.flatnonzero(~numeric))
    times[numeric] = table.take(np.flatnonzero(numeric)).numbers("time", data)
    times[~numeric] = [_seconds(dates, row, cell) for row, cell in enumerate(dates.texts("time"))]
    return times


def _require_order(table: Table, order: np.ndarray, users: np.ndarray, times: np.ndarray) -> None:
    """Ties are common in real logs. They are refused only where they are all there is, or come from rounding."""
    users = users[order]
    split = (users[1:] == users[:-1]) & (np.bincount(users) > 2)[users[1:]]
    tied = split & (np.diff(times[order]) == 0)
    if not tied.any():
        return
    sample = times[:: len(times) // 1000 + 1]
    rounded = np.mean([time >= 1e7 and time == float(f"{time:.5E}") for time in sample])  # as a spreadsheet shows it
    if rounded > 0.5 or tied.sum() == split.sum():
        row = int(order[tied.argmax()])
        raise table.error(
            row,
            f"this user's choices share the time {table.cells['time'][row]}, so the latest cannot be held out. "
            "A spreadsheet may have rounded the times. Export them again from their source with all digits, "
            "or set columns.time to a column that gives their order.",
        )


def _read(config: Config) -> Table:
    root, rated = Path(config.data.root or ""), config.data.min_score is not None
    files = table_files(root)
    files = [path for path in files if path.stem.lower() == "ratings"] or files
    if len(files) != 1:
        raise MocoError(f"{root} has {len(files)} tables. Set data.root to the file to read.")
    table = read_table(files[0], config.columns, (*_SIDES, "time", *["rating"] * rated), ("rating",))
    name_the_unread(root, files)
    return table


def _in_time_order(config: Config, check: bool) -> tuple[list[list[str]], np.ndarray, np.ndarray, Inventory]:
    """The names of the users and items, the choices (user, item) by user and then by time, and the row of each."""
    table, least = _read(config), config.data.min_score
    inventory, rows = table.inventory(), np.arange(len(table))
    if least is not None:
        if not len(rows := rows[table.numbers("rating", config.data) >= least]):
            raise MocoError(f"No rating reaches data.min_score={least:g}.")
        log.info("%d of %d ratings are at least data.min_score=%g, and count as chosen.", len(rows), len(table), least)
        table = table.take(rows)
    table = table.with_ids(config.data, *_SIDES)
    names, (users, items) = zip(*(distinct(table.column(side)) for side in _SIDES))
    times = _times(table, config.data)
    order = np.lexsort((items, times, users))
    if check:
        _require_order(table, order, users, times)
    return list(names), np.stack([users, items], 1)[order], rows[order], inventory


def require_same_ids(side: str, trained: list[str], found: list[str]) -> None:
    if differing := sorted(set(trained) ^ set(found)):
        raise MocoError(
            f"This encoder knows only the users and items that it was trained on, and the data has changed: "
            f"it has gained or lost {counted(len(differing), side)} ({some(differing, 3)})."
        )


def _content(pairs: np.ndarray, users: int, items: int) -> np.ndarray | None:
    """The ignored item is drawn anew at each step, so it has a number of its own for each sample."""
    if max(np.bincount(side).max() for side in pairs.T) == 1:
        return None
    return np.column_stack([pairs, np.arange(len(pairs))]) + np.array([0, users, users + items])


class Interactions(Source):
    view_count = 3

    def __init__(self, config: Config, device: torch.device, like: dict[str, Any] | None = None) -> None:
        names, pairs, rows, inventory = _in_time_order(config, check=splits_by_content(like))
        pa.default_memory_pool().release_unused()
        self.inputs = [{"kind": "id", "names": side, "width": config.model.dim} for side in names]
        if like:
            require_same_ids("user", like.get("names", []), names[0])
        self.device, self._item_count, split = device, len(names[1]), config.data.held_out

        # Each user's latest tenth is the test split, and the tenth before it the validation split.
        counts = np.bincount(pairs[:, 0])
        later = counts.cumsum()[pairs[:, 0]] - 1 - np.arange(len(pairs))
        tenth = np.where(counts > 2, np.ceil(counts * _HELD_OUT_SHARE), 0)[pairs[:, 0]]
        newest = tenth if split == "validation" else 0
        seen = np.flatnonzero(later >= newest + tenth)
        latest = np.flatnonzero((later >= newest) & (later < newest + tenth))
        train = seen[subset(len(seen), config.data.limit)]
        self._pairs = pairs[train]
        self.size, self.fingerprint = len(train), fingerprint(self._pairs)
        if splits_by_content(like):
            self.content = _content(self._pairs, len(counts), self._item_count)

        chosen = np.sort(pairs[seen, 0] * self._item_count + pairs[seen, 1])
        chosen = chosen[np.diff(chosen, prepend=-1) > 0]
        self._chosen_count = np.bincount(chosen // self._item_count, minlength=len(counts))
        self._first = self._chosen_count.cumsum() - self._chosen_count
        # For each chosen item, its user's offset plus the number of ignored items below it: ascending.
        self._gaps = chosen - (np.arange(len(chosen)) - self._first[chosen // self._item_count])
        # The past cannot be unseen, so a choice that repeats an earlier one leaves the score, not the training data.
        scored = latest[~among(pairs[latest, 0] * self._item_count + pairs[latest, 1], chosen)]
        log.info("The %s split has %s.", split, counted(len(scored), "choice"))
        if len(scored) < len(latest):
            log.warning("Left out of it: %s made earlier too.", counted(len(latest) - len(scored), "choice"))
        contents = Contents(hashed(*(text_keys(side)[column] for side, column in zip(names, pairs.T))), rows)
        self.census = Census(inventory, contents, rows[train], rows[scored], rows[scored], split, drawn=True)
        if len(scored):
            popularity = np.bincount(self._pairs[:, 1], minlength=self._item_count)
            users, items = (Items(len(side), self._upload, view) for view, side in enumerate(names))
            self.benchmark = Retrieval(users, items, pairs[scored], excluded=pairs[seen], popularity=popularity)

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
