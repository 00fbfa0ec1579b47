"""A run's record of its data: writing it, and asking it whether the data is the same and what was trained on."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from moco.config.schema import Config
from moco.data import earlier
from moco.data.content import among
from moco.data.images.formats import BadImage, Changed
from moco.data.known import Known, Rules
from moco.data.manifest import Manifest, note_unreadable, read_manifest, write_manifest
from moco.data.readers.files import samples_of
from moco.data.source import Classification, Retrieval, Source
from moco.data.table import Splits
from moco.errors import MocoError
from moco.runs import checkpoint
from moco.runs.folder import RunFolder
from moco.runs.migrations import RULES_OF_FORMAT_2

_SCHEME = "v3-"  # tells fingerprints from those of format 2, with which they cannot be compared


def data_fingerprint(source: Source) -> str:
    """Of all splits as they were read, so that settings such as `data.limit` and `data.held_out` leave it alone."""
    if not source.splits:
        return source.fingerprint
    scheme = _SCHEME if source.known.rules.whole_files else ""
    return f"{scheme}{source.splits.inventory.key:016x}"


def scored_split(source: Source, config: Config) -> str | None:
    if source.benchmark is None:
        return None
    return source.splits.split if source.splits else config.data.held_out


def describe(source: Source, config: Config) -> dict[str, Any]:
    """What a score is from, for summaries."""
    task, scored = source.benchmark, None
    if isinstance(task, Retrieval):
        scored = len(np.unique(task.relevant[:, 0])) if task.judged is None else task.queries.count
    elif task is not None:
        scored = task.held_out.count if isinstance(task, Classification) else task.first.count
    counts = {"train_samples": source.size, "scored_samples": scored}
    if scored and source.splits and source.splits.table.noun != "sample":  # rows are what is independent
        counts[f"scored_{source.splits.table.noun}s"] = len(source.splits.scored)
    return {"split": scored_split(source, config), "data_fingerprint": data_fingerprint(source), **counts}


def known_of(folder: RunFolder) -> Known:
    """Of a run whose checkpoint may have been removed to save room. Its manifest then tells the rules."""
    if folder.checkpoint.exists():
        return Known.from_saved(checkpoint.load(folder.checkpoint), folder.path)
    manifest = read_manifest(folder.path)
    if manifest is None:
        return Known()
    rules = Rules() if (manifest.fingerprint or "").startswith(_SCHEME) else RULES_OF_FORMAT_2
    return Known(rules=rules, fingerprint=manifest.fingerprint, manifest=manifest)


def changes(known: Known, source: Source) -> str:
    """How the data differs from what a stored run read, in words. Empty where it is the same, as far as is known."""
    if source.splits and known.manifest:
        return known.manifest.changes(source.splits.inventory)
    if source.splits and known.fingerprint:
        return "" if known.fingerprint == data_fingerprint(source) else "it has other samples"
    return "" if known.training in (None, source.fingerprint) else "it has other training samples"


def require_same_data(folder: Path, known: Known, source: Source) -> None:
    """Refuse to resume, or to stand by, a run whose data has changed."""
    changed = changes(known, source)
    if not changed and (known.training not in (None, source.fingerprint) or known.inputs not in ((), source.inputs)):
        changed = "it has other training samples"
    if changed:
        raise MocoError(
            f"The data has changed since {folder} was trained on it: {changed}.\nRestore it, or choose another `out`."
        )


def trained_on(splits: Splits, manifest: Manifest) -> np.ndarray:
    """The scored rows that hold anything that a run trained on, in this data or in other."""
    found = splits.table.contents.holding(splits.scored, manifest.trained)
    if manifest.partial_keys and "key" in splits.table.cells.column_names:
        compared = splits.table.contents.holding(splits.scored, splits.table.cells["key"].to_numpy())  # or are shared
        found |= compared & among(earlier.partial_keys(splits.table.take(splits.scored)), manifest.trained)
    return splits.scored[found]


def _of_weights(weights: str | None) -> Manifest | None:
    """Where `model.weights` is a run, or a checkpoint in one."""
    if not weights:
        return None
    path = Path(weights)
    return read_manifest(path.parent if path.suffix == ".pt" else path)


def require_unseen(weights: str | None, source: Source) -> None:
    splits, parent = source.splits, _of_weights(weights)
    if splits and parent and len(seen := trained_on(splits, parent)):
        raise MocoError(
            f"model.weights={weights} was trained on {len(seen):,} of the {len(splits.scored):,} samples of this "
            f"{splits.split} split, such as {splits.table.name(seen[0])}. Score another split (data.held_out), "
            "or start from a run that held this one out."
        )


def manifest_of(splits: Splits, known: Known) -> Manifest:
    return Manifest(splits.inventory, splits.trained_keys, known.fingerprint, splits.table.skipped.tolist())


def write_record(folder: Path, source: Source, weights: str | None = None) -> None:
    """With all that the starting weights were trained on, and any files that have been replaced since the start."""
    if source.splits:
        parent = _of_weights(weights) if source.known.rules.by_content else None
        write_manifest(
            folder, manifest_of(source.splits, source.known).including(parent).including(source.known.manifest)
        )


@contextmanager
def noting_unreadable(folder: Path, source: Source) -> Iterator[None]:
    """An image that stops the run may be replaced before it resumes, so note which it was."""
    try:
        yield
    except BadImage as error:
        if source.splits and source.splits.table.paths is not None and not isinstance(error, Changed):
            table, sample = source.splits.table, samples_of(source.splits.table)
            note_unreadable(folder, [table.name(row) for row in range(len(table)) if sample(row).name == error.name])
        raise
