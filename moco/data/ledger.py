"""What a run remembers of its data: enough to name what has changed, and to know what it trained on."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch

from moco.config.schema import Config
from moco.data.census import Inventory
from moco.data.content import among
from moco.data.draws import hashed
from moco.data.format_one import STAMP, as_trained
from moco.data.source import Source, Spec
from moco.errors import MocoError
from moco.system.files import atomic

LEDGER = "trained_on.npz"
_UNREADABLE = "unreadable.txt"


@dataclass(frozen=True)
class Ledger:
    inventory: Inventory
    trained: np.ndarray  # keys of content
    stamp: str | None  # as in the description of the run's first input
    skipped: list[int]  # rows that could not be read at the start


def data_fingerprint(source: Source) -> str:
    """Of all splits as they were read, so that settings such as `data.limit` and `data.held_out` leave it alone."""
    return source.census.inventory.fingerprint if source.census else source.fingerprint


def open_source(
    opener: Callable[[Config, torch.device, Spec | None], Source],
    config: Config,
    device: torch.device,
    like: Spec | None,
) -> Source:
    """A stored run's data is read as it was in training. A new run's first input is stamped with its data."""
    source = opener(as_trained(config, like), device, like)
    if like is None or STAMP in like:
        first, *rest = source.inputs
        source.inputs = [first | {STAMP: like[STAMP] if like else data_fingerprint(source)}, *rest]
    return source


def describe(source: Source, config: Config) -> dict[str, str | None]:
    """What a score is from, for summaries."""
    split = None if source.benchmark is None else source.census.split if source.census else config.data.held_out
    return {"split": split, "data_fingerprint": data_fingerprint(source)}


def inherited_keys(weights: str | None) -> np.ndarray:
    """What `model.weights` were trained on, where they are a run or one of its checkpoints."""
    path = Path(weights or "")
    folder = path.parent if any(map(path.match, ("checkpoint.pt", "best.pt", "step-*.pt"))) else path
    return parent.trained if weights and (parent := read_ledger(folder)) else np.empty(0, dtype=np.uint64)


def require_unseen(weights: str | None, source: Source) -> None:
    census, keys = source.census, inherited_keys(weights)
    if census and len(keys) and len(seen := census.scored_among(keys)):
        raise MocoError(
            f"model.weights={weights} was trained on {len(seen):,} of the {len(census.scored):,} samples of this "
            f"{census.split} split, such as {census.inventory.name(seen[0])}. Score another split (data.held_out), "
            "or start from a run that held this one out."
        )


def write_ledger(folder: Path, source: Source, weights: str | None = None) -> None:
    if not source.census:
        return
    read, trained = source.census.inventory, source.census.trained_keys
    if STAMP in source.inputs[0]:  # a run of format 1 is scored as it was
        trained = np.concatenate([trained, (keys := inherited_keys(weights))[~among(keys, trained)]])
    if (earlier := read_ledger(folder)) and earlier.stamp == source.inputs[0].get(STAMP):  # files may be replaced
        trained = np.concatenate([trained, earlier.trained[~among(earlier.trained, trained)]])
    stamp, skipped = source.inputs[0].get(STAMP), list(source.census.skipped)
    about = json.dumps({"files": list(read.files), "unit": read.unit, "stamp": stamp, "skipped": skipped})
    text, places = np.frombuffer(about.encode(), np.uint8), np.array([read.file, read.number], dtype=np.int32)
    with atomic(folder / LEDGER) as out:
        np.savez(out, about=text, places=places, digests=read.digests, trained=trained)
    (folder / _UNREADABLE).unlink(missing_ok=True)


def read_ledger(folder: Path) -> Ledger | None:
    if not (path := folder / LEDGER).is_file():
        return None
    try:
        with np.load(path) as saved:
            about = json.loads(saved["about"].tobytes())
            file, number = saved["places"]
            read = Inventory(about["files"], file, number, about["unit"], saved["digests"])
            return Ledger(read, saved["trained"], about["stamp"], about["skipped"])
    except (ValueError, KeyError, EOFError, TypeError, BadZipFile) as error:
        raise MocoError(f"{path} is damaged, or is no run's record of its data. Restore it or move it.") from error


def _only_in(these: Inventory, others: Inventory) -> np.ndarray:
    def with_repeats(digests: np.ndarray) -> np.ndarray:
        """The second copy of a row differs from the first."""
        order = np.argsort(digests, kind="stable")
        copy = np.empty(len(order), dtype=np.int64)
        copy[order] = np.arange(len(order)) - np.searchsorted(digests[order], digests[order])
        return hashed(digests, copy)

    return np.flatnonzero(~among(with_repeats(these.digests), with_repeats(others.digests)))


def changes(before: Inventory, now: Inventory) -> str:
    """In words, or nothing."""
    if before.fingerprint == now.fingerprint:
        return ""
    gone, new = (dict.fromkeys(map(one.name, _only_in(one, other))) for one, other in ((before, now), (now, before)))
    kinds = {
        "removed": [name for name in gone if name not in new],
        "added": [name for name in new if name not in gone],
        "altered": [name for name in new if name in gone],
    }
    found = [
        f"{len(names):,} {kind} ({', '.join(names[:3])}{', …' * (len(names) > 3)})"
        for kind, names in kinds.items()
        if names
    ]
    return "; ".join(found) or "the same samples stand in another order"


@contextmanager
def noting_unreadable(folder: Path, source: Source) -> Iterator[None]:
    """An image that stops the run may be replaced before it goes on, so note which it was."""
    try:
        yield
    except MocoError as error:
        if census := source.census:
            message = str(error)
            rows = [row for row, path in enumerate(census.contents.images) if path in message]
            if rows:
                with suppress(OSError), (folder / _UNREADABLE).open("a", encoding="utf-8") as file:
                    file.writelines(f"{census.inventory.name(row)}\n" for row in rows)
        raise


def _only_mended(folder: Path, before: Inventory, now: Inventory) -> bool:
    if not (note := folder / _UNREADABLE).exists() or len(before.digests) != len(now.digests):
        return False
    unreadable = set(note.read_text(encoding="utf-8").splitlines())
    return all(now.name(row) in unreadable for row in np.flatnonzero(before.digests != now.digests).tolist())


def require_same_data(folder: Path, source: Source, saved: dict[str, Any] | None) -> None:
    """Refuse to go on with, or to stand by, a run whose data has changed. `saved` is its checkpoint."""
    advice = "Restore it, or choose another `out`."
    if source.census and (ledger := read_ledger(folder)):
        before, now = ledger.inventory, source.census.inventory
        if (changed := changes(before, now)) and not _only_mended(folder, before, now):
            raise MocoError(f"The data has changed since {folder} was trained on it: {changed}.\n{advice}")
    if saved and (saved["fingerprint"], saved["inputs"]) != (source.fingerprint, source.inputs):
        raise MocoError(f"The training data has changed since this run's checkpoint. {advice}")
