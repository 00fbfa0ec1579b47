"""What a run remembers of its data: enough to name what has changed, and to know what it trained on."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from moco.data.content import among, text_keys
from moco.data.draws import hashed
from moco.data.notices import some
from moco.data.table import Inventory
from moco.errors import MocoError
from moco.system.files import atomic

MANIFEST_FILE = "trained_on.npz"
_UNREADABLE = "trained_on.unreadable"  # a line for each image that stopped the run


@dataclass(frozen=True)
class Manifest:
    inventory: Inventory
    trained: np.ndarray  # keys of content
    fingerprint: str | None  # of the data when the run began, as in its checkpoints
    skipped: list[int]  # rows that could not be read at the start
    partial_keys: bool = False  # whether some of `trained` are from 8 KB of a file, as in format 2
    replaceable: Sequence[str] = ()  # images that stopped the run

    def including(self, other: "Manifest | None") -> "Manifest":
        """With what the other was trained on too."""
        if other is None:
            return self
        trained = np.concatenate([self.trained, other.trained[~among(other.trained, self.trained)]])
        return replace(self, trained=trained, partial_keys=self.partial_keys or other.partial_keys)

    def changes(self, now: Inventory) -> str:
        """How the data differs from what the run read, in words. Empty where it does not."""
        before = self.inventory
        if len(before.digests) == len(now.digests):
            differing = np.flatnonzero(before.digests != now.digests)
            if all(now.name(row) in self.replaceable for row in differing.tolist()):
                return ""
        gone, new = _only_in(before, now), _only_in(now, before)
        kinds = {
            "removed": [name for name in gone if name not in new],
            "added": [name for name in new if name not in gone],
            "altered": [name for name in new if name in gone],
        }
        found = [f"{len(names):,} {kind} ({some(names, 3)})" for kind, names in kinds.items() if names]
        return "; ".join(found) or "the same samples stand in another order"


def _only_in(these: Inventory, others: Inventory) -> dict[str, None]:
    """Their names, in order. Of equal samples, one that keeps its place is not the one that came or went."""

    def with_repeats(inventory: Inventory, rows: np.ndarray) -> np.ndarray:
        """The second copy of a row differs from the first."""
        digests = inventory.digests[rows]
        order = np.argsort(digests, kind="stable")
        copy = np.empty(len(order), dtype=np.int64)
        copy[order] = np.arange(len(order)) - np.searchsorted(digests[order], digests[order])
        return hashed(digests, copy)

    here, there = (hashed(text_keys(one.files)[one.file], one.number, one.digests) for one in (these, others))
    moved, others_moved = np.flatnonzero(~among(here, there)), np.flatnonzero(~among(there, here))
    rows = moved[~among(with_repeats(these, moved), with_repeats(others, others_moved))]
    return dict.fromkeys(map(these.name, rows))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    read = manifest.inventory
    about = {
        "files": list(read.files),
        "unit": read.unit,
        "stamp": manifest.fingerprint,
        "skipped": manifest.skipped,
        "partial_keys": manifest.partial_keys,
    }
    text, places = np.frombuffer(json.dumps(about).encode(), np.uint8), np.array([read.file, read.number], np.int32)
    with atomic(folder / MANIFEST_FILE) as out:
        np.savez(out, about=text, places=places, digests=read.digests, trained=manifest.trained)
    (folder / _UNREADABLE).unlink(missing_ok=True)


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST_FILE
    if not path.is_file():
        return None
    try:
        with np.load(path) as saved:
            about = json.loads(saved["about"].tobytes())
            file, number = saved["places"]
            read = Inventory(about["files"], file, number, about["unit"], saved["digests"])
            manifest = Manifest(
                read, saved["trained"], about["stamp"], about["skipped"], about.get("partial_keys", True)
            )
    except (ValueError, KeyError, EOFError, TypeError, BadZipFile) as error:
        raise MocoError(f"{path} is damaged, or is no run's record of its data. Restore it or move it.") from error
    note = folder / (_UNREADABLE if "partial_keys" in about else "unreadable.txt")
    return replace(manifest, replaceable=note.read_text("utf-8", "replace").splitlines() if note.is_file() else ())


def note_unreadable(folder: Path, names: Sequence[str]) -> None:
    """An image that stops the run may be replaced before it resumes."""
    with suppress(OSError), (folder / _UNREADABLE).open("a", encoding="utf-8") as file:
        file.writelines(f"{name}\n" for name in names)
