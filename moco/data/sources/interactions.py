"""Users and the items they chose. The views are a user, a chosen item, and an item that the user ignored."""

import logging
import re
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from moco.config.schema import Config, Data
from moco.data.content import text_keys, unique
from moco.data.draws import hashed, uniform
from moco.data.evidence import weigh
from moco.data.known import Known, Rules
from moco.data.notices import counted, some
from moco.data.readers.numbers import NUMBER, numbers_in
from moco.data.readers.tables import find_tables, read_table, with_ids
from moco.data.source import Items, Retrieval, Seeds, Source
from moco.data.spec import IdSpec
from moco.data.split import split_by_time
from moco.data.table import NO_SPLIT, TRAIN, Contents, SampleTable, distinct
from moco.errors import MocoError
from moco.system.device import upload

log = logging.getLogger("moco")
SIDES = ("user", "item")


def _seconds(table: SampleTable, row: int, cell: str) -> float:
    # Spreadsheets drop leading zeros, as in 2020/1/5 9:31. With the year first, the order is not in doubt.
    padded = re.sub(r"(?<=[-/ T])(?=\d([-/: T]|$))", "0", cell).replace("/", "-")
    try:
        moment = datetime.fromisoformat(cell if "W" in cell else padded)  # the day of an ISO week has one digit
    except ValueError:
        raise table.error(row, f"the time {cell[:40]!r} is neither a number nor a date like 2024-01-31.") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _times(table: SampleTable, data: Data) -> np.ndarray:
    numeric = pc.ascii_is_decimal(table.column("time")).to_numpy()
    if not numeric.all():
        numeric = pc.match_substring_regex(table.cells["time"], NUMBER).to_numpy()
    if numeric.all():
        return numbers_in(table, "time", data)
    times, dates = np.empty(len(table)), table.take(np.flatnonzero(~numeric))
    times[numeric] = numbers_in(table, "time", data, np.flatnonzero(numeric))
    times[~numeric] = [_seconds(dates, row, cell) for row, cell in enumerate(dates.texts("time"))]
    return times


def _require_order(table: SampleTable, order: np.ndarray, users: np.ndarray, times: np.ndarray) -> None:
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


def _read(config: Config, rules: Rules) -> tuple[SampleTable, np.ndarray]:
    """With the rows that count as chosen."""
    root, data = Path(config.data.root or ""), config.data
    files = find_tables(root, data, called="ratings")
    required = (*SIDES, "time") if data.min_score is None else (*SIDES, "time", "rating")
    optional = ("rating", "split") if rules.weighs_names else ("rating",)
    table = SampleTable.joined([read_table(path, config.columns, required, optional) for path in files]).below(root)
    declared = weigh(table, data) if rules.weighs_names else np.zeros(len(table), np.int8)
    if (declared == NO_SPLIT).all():
        declared[:] = TRAIN
    table = replace(table, digests=table.cell_digests() + declared.astype(np.uint64), declared=declared)
    rows = np.flatnonzero(declared >= 0)
    if data.min_score is not None:
        rows = rows[numbers_in(table, "rating", data)[rows] >= data.min_score]
        if not len(rows):
            raise MocoError(f"No rating reaches data.min_score={data.min_score:g}.")
        log.info(
            "%d of %d ratings are at least data.min_score=%g, and count as chosen.",
            len(rows),
            len(table),
            data.min_score,
        )
    return table, rows


def _require_same_ids(side: str, trained: list[str], found: list[str]) -> None:
    if trained != found:
        differing = sorted(set(trained) ^ set(found))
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

    def __init__(self, config: Config, device: torch.device, known: Known) -> None:
        data, (table, rows) = config.data, _read(config, known.rules)
        chosen = with_ids(table.take(rows), data, *SIDES)
        names, columns = zip(*(distinct(chosen.column(side)) for side in SIDES))
        times = _times(chosen, data)
        order = np.lexsort((columns[1], times, columns[0]))
        if known.rules.by_content and not table.declared.any():
            _require_order(chosen, order, columns[0], times)
        specs = [known.resolve(IdSpec, data, side, names=names[side], width=config.model.dim) for side in (0, 1)]
        for side, spec, found in zip(SIDES, specs, names):
            _require_same_ids(side, spec.names, found)
        self.inputs, self.device, self._item_count = specs, device, len(names[1])

        pairs = np.empty((len(table), 2), np.int64)  # (user, item), by row
        pairs[rows, 0], pairs[rows, 1] = columns
        keys = hashed(*(text_keys(side)[column[order]] for side, column in zip(names, columns)))
        cells = pa.table({"user": pa.nulls(len(table))})  # the text is not needed any more
        table = replace(table, contents=Contents(keys, rows[order]), cells=cells)
        del chosen
        splits, past = split_by_time(table, columns[0][order], data)
        pa.default_memory_pool().release_unused()
        self.splits, self.pairs, self.size, seen = splits, pairs[splits.train], len(splits.train), pairs[past]
        if known.rules.by_content:
            self.content = _content(self.pairs, len(names[0]), self._item_count)

        codes = unique(seen[:, 0] * self._item_count + seen[:, 1])
        self._chosen_count = np.bincount(codes // self._item_count, minlength=len(names[0]))
        self._first = self._chosen_count.cumsum() - self._chosen_count
        # For each chosen item, its user's offset plus the number of ignored items below it: ascending.
        self._gaps = codes - (np.arange(len(codes)) - self._first[codes // self._item_count])
        if len(splits.scored):
            popularity = np.bincount(self.pairs[:, 1], minlength=self._item_count)
            users, items = (Items(len(side), self._upload, view) for view, side in enumerate(names))
            self.benchmark = Retrieval(users, items, pairs[splits.scored], excluded=seen, popularity=popularity)

    def _upload(self, indices: np.ndarray) -> Tensor:
        return upload(indices, self.device)

    def _ignored(self, users: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """For each user, a uniform draw from the items not chosen in training."""
        nth = (uniform(seeds, 1)[:, 0] * (self._item_count - self._chosen_count[users])).astype(np.int64)
        passed = np.searchsorted(self._gaps, users * self._item_count + nth, side="right") - self._first[users]
        return (nth + passed) % self._item_count  # a user who chose everything wraps round

    def views(self, ids: np.ndarray, seeds: Seeds) -> list[Tensor]:
        pairs = self.pairs[ids]
        return [
            self._upload(pairs[:, view] if view < 2 else self._ignored(pairs[:, 0], row)) for view, row in seeds.items()
        ]
