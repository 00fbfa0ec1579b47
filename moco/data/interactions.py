"""Users and the items they chose. The views are a user, a chosen item, and an item that the user ignored."""

import logging
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Config
from moco.data.draws import subset, uniform
from moco.data.source import Items, Retrieval, Seeds, Source, fingerprint
from moco.data.splits import table_files
from moco.data.tables import Record, is_number, read_table
from moco.device import upload
from moco.errors import MocoError

log = logging.getLogger("moco")
_HELD_OUT_SHARE = 0.1


def _time(record: Record) -> float:
    if is_number(record["time"]):
        return record.number("time")
    try:
        moment = datetime.fromisoformat(record["time"])
    except ValueError:
        raise record.error(f"the time {record['time']!r} is neither a number nor a date like 2024-01-31.") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _read(config: Config) -> list[Record]:
    files, least = table_files(Path(config.data.root or "")), config.data.min_score
    files = [path for path in files if path.stem.lower() == "ratings"] or files
    if len(files) != 1:
        raise MocoError(f"{config.data.root} has {len(files)} tables. Set data.root to the file to read.")
    records = read_table(files[0], config.columns, ("user", "item", "time", *["rating"] * (least is not None)))
    if least is None:
        return records
    liked = [record for record in records if record.number("rating") >= least]
    if not liked:
        raise MocoError(f"No rating reaches data.min_score={least:g}.")
    log.info("%d of %d ratings are at least data.min_score=%g, and count as chosen.", len(liked), len(records), least)
    return liked


class Interactions(Source):
    view_count = 3

    def __init__(self, config: Config, device: torch.device, like: dict[str, Any] | None = None) -> None:
        records, self.device = _read(config), device
        names, indices = zip(*(np.unique([r[side] for r in records], return_inverse=True) for side in ("user", "item")))
        self.inputs = [{"kind": "id", "names": side.tolist(), "width": config.model.dim} for side in names]
        if like and like != self.inputs[0]:
            raise MocoError("This encoder knows only the users and items that it was trained on.")
        (users, items), self._item_count = indices, len(names[1])
        order = np.lexsort((items, [_time(record) for record in records], users))
        pairs = np.stack([users, items], 1)[order]

        # Each user's latest tenth is the test split, and the tenth before it the validation split.
        counts = np.bincount(users)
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
