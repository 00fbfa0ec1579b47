"""Finding a user's files, their splits and their classes."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moco.config.schema import Data
from moco.data.census import SPLITS, Inventory
from moco.data.content import text_keys
from moco.data.draws import hashed
from moco.data.holdout import split_called
from moco.data.notices import counted, is_hidden, is_note, leave_out, printable, some
from moco.errors import MocoError

log = logging.getLogger("moco")


def walk(folder: Path) -> Iterator[str]:
    """Every file below `folder` that is not hidden. A linked folder is followed once."""

    def refuse(error: OSError) -> None:
        raise MocoError(f"Cannot list {error.filename}: {error.strerror}.")

    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=refuse):
        if os.path.realpath(parent) in visited:
            folders.clear()
            continue
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        yield from (os.path.join(parent, name) for name in names if not is_hidden(name))


def _walk(folder: Path) -> list[str]:
    return sorted(walk(folder))


def endings_of(suffixes: tuple[str, ...], data: Data) -> tuple[str, ...]:
    return tuple("." + suffix.lower().lstrip("*.") for suffix in data.suffixes) if data.suffixes else suffixes


def find_files(folder: Path, suffixes: tuple[str, ...], data: Data) -> list[str]:
    """The files below `folder` with these endings, or those of `data.suffixes`. The others are counted and named."""
    suffixes = endings_of(suffixes, data)
    found: list[str] = []
    others: list[str] = []
    for path in _walk(folder):
        (found if path.lower().endswith(suffixes) else others).append(path)
    others = [path for path in others if not is_note(os.path.basename(path))]
    endings = ", ".join(sorted({os.path.splitext(path)[1].lower() or "no ending" for path in others})[:8])
    if not found:
        only = f", only {counted(len(others), 'other file')} ({endings})" * bool(others)
        raise MocoError(f"{folder} holds no files ending in {', '.join(suffixes)}{only}. See data.suffixes.")
    leave_out(others, f"of a type that is not read ({endings})")
    return found


def split_folders(root: Path, data: Data) -> dict[str, Path]:
    if not root.is_dir():
        raise MocoError(f"data.root: {root} is not a folder. If it is an archive, unpack it.")
    found: dict[str, Path] = {}
    for folder in sorted(filter(Path.is_dir, root.iterdir())):
        if split := split_called([folder.name], data):
            if split in found:
                raise MocoError(f"{found[split]} and {folder} both look like the {split} split. Rename one.")
            found[split] = folder
    if found and "train" not in found:
        raise MocoError(
            f"{root} has a held-out folder ({next(iter(found.values())).name}) but no train folder. "
            "Name it in data.train_names."
        )
    return found


def _class_names(paths: list[str], folder: Path) -> list[str] | None:
    """The top folder of each file, or None if the files are not sorted into any."""
    parts = [path[len(str(folder)) + 1 :].partition(os.sep) for path in paths]
    loose = [path for path, (_, inside, _) in zip(paths, parts) if not inside]
    if loose and len(loose) < len(paths):
        raise MocoError(f"{loose[0]} lies beside the class folders of {folder}. Move it into one, or away.")
    return None if loose else [name for name, _, _ in parts]


@dataclass(frozen=True)
class Listing:
    root: Path
    paths: list[str]
    declared: np.ndarray  # the split of each, as an index into SPLITS
    labels: np.ndarray | None  # -1 in a held-out folder that is not scored
    classes: list[str]
    has_splits: bool

    @property
    def needed(self) -> np.ndarray:
        """The rows that may be trained on or scored."""
        return np.arange(len(self.paths)) if self.labels is None else np.flatnonzero(self.labels >= 0)

    def inventory(self, glances: np.ndarray) -> Inventory:
        start = len(os.path.join(self.root, ""))
        names, rows = [path[start:] for path in self.paths], np.arange(len(self.paths))
        return Inventory(names, rows, np.zeros_like(rows), "", hashed(text_keys(names), glances))


def _held_out(
    splits: dict[str, Path], classes: list[str], suffixes: tuple[str, ...], data: Data
) -> tuple[Path | None, list[str], list[str]]:
    """The folder to evaluate on, its files and the class of each."""
    wanted = ("validation",) if data.held_out == "validation" else ("test", "validation")
    for folder in (splits[split] for split in wanted if split in splits):
        if any(not is_hidden(child.name) for child in folder.iterdir()):
            files = find_files(folder, suffixes, data)
            if names := _class_names(files, folder):  # a flat test folder has no answers
                if unknown := sorted(set(names) - set(classes)):
                    raise MocoError(
                        f"{folder / unknown[0]} is not a class of {splits['train']}. Class folders must match by name."
                    )
                return folder, files, names
    return None, [], []


def _in_class_folders(folder: Path, suffixes: tuple[str, ...]) -> list[str]:
    return [path for path in _walk(folder) if path.lower().endswith(suffixes) and os.path.dirname(path) != str(folder)]


def _name_the_unread(root: Path, splits: dict[str, Path], scored: Path | None) -> None:
    for split, folder in splits.items():
        if split != "train" and folder != scored:
            log.info("Left out %s: it is neither trained on nor scored.", folder)
    rest = sorted(path for path in root.iterdir() if path not in splits.values() and not is_hidden(path.name))
    folders = [f"{path} ({counted(len(_walk(path)), 'file')})" for path in rest if path.is_dir()]
    leave_out(folders, "named for no split (see data.train_names and data.test_names)", "folder")
    leave_out([path for path in rest if not path.is_dir() and not is_note(path.name)], "beside the split folders")


def list_folder(data: Data, suffixes: tuple[str, ...], bare_classes: bool = False) -> Listing:
    """Class folders count as labels under `train/`. With `bare_classes` they do in a root without splits too."""
    root = Path(data.root or "")
    splits = split_folders(root, data)
    folder = splits.get("train", root)
    paths = find_files(folder, suffixes, data)
    names = (_class_names(paths, folder) if splits or bare_classes else None) or []
    classes = sorted(set(names)) if len(set(names)) > 1 else []
    shown = [printable(name) for name in classes]
    labelled = f"in {len(classes)} classes ({some(shown)})" if classes else "without labels"
    log.info("Read %s: %s %s.", folder, counted(len(paths), "file"), labelled)
    scored, held_out, held_names = _held_out(splits, classes, suffixes, data) if classes else (None, [], [])
    if scored:
        log.info("Read %s: %s.", scored, counted(len(held_out), "file"))
    if splits:
        _name_the_unread(root, splits, scored)
    index = {name: label for label, name in enumerate(classes)}
    labels, declared = [index[name] for name in names if classes], [0] * len(paths)
    for split in (split for split in SPLITS[1:] if split in splits and classes):
        # The split that is not scored is listed too, since its content must stay out of training.
        files = held_out if splits[split] == scored else _in_class_folders(splits[split], endings_of(suffixes, data))
        labels += [index[name] for name in held_names] if splits[split] == scored else [-1] * len(files)
        paths, declared = paths + files, declared + [SPLITS.index(split)] * len(files)
    return Listing(root, paths, np.array(declared), np.array(labels) if classes else None, shown, bool(splits))
