"""Finding a user's files, their splits and their classes."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moco.config.schema import Data
from moco.data.holdout import SPLIT_NAMES, carve, training_rows
from moco.errors import MocoError


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def find_files(folder: Path, suffixes: tuple[str, ...]) -> list[str]:
    """Every such file below `folder`, in any letter case, sorted. A linked folder is followed once."""

    def refuse(error: OSError) -> None:
        raise MocoError(f"Cannot list {error.filename}: {error.strerror}.")

    found, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=refuse):
        if os.path.realpath(parent) in visited:
            folders.clear()
            continue
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if not _hidden(name))
        found += [os.path.join(parent, name) for name in names if name.lower().endswith(suffixes) and not _hidden(name)]
    if not found:
        raise MocoError(f"{folder} holds no files ending in {', '.join(suffixes)}.")
    return sorted(found)


def split_folders(root: Path) -> dict[str, Path]:
    if not root.is_dir():
        raise MocoError(f"data.root: {root} is not a folder. If it is an archive, unpack it.")
    found: dict[str, Path] = {}
    for folder in sorted(filter(Path.is_dir, root.iterdir())):
        for split in (split for split, names in SPLIT_NAMES.items() if folder.name.lower() in names):
            if split in found:
                raise MocoError(f"{found[split]} and {folder} both look like the {split} split. Rename one.")
            found[split] = folder
    if found and "train" not in found:
        raise MocoError(f"{root} has a held-out folder ({next(iter(found.values())).name}) but no train folder.")
    return found


def _class_names(paths: list[str], folder: Path) -> list[str] | None:
    """The top folder of each file, or None if the files are not sorted into any."""
    parts = [path[len(str(folder)) + 1 :].partition(os.sep) for path in paths]
    loose = [path for path, (_, inside, _) in zip(paths, parts) if not inside]
    if loose and len(loose) < len(paths):
        raise MocoError(f"{loose[0]} lies beside the class folders of {folder}. Move it into one, or away.")
    return None if loose else [name for name, _, _ in parts]


@dataclass
class Listing:
    paths: list[str]  # training files, then held-out ones
    training: int  # how many of them are training files
    labels: np.ndarray | None
    classes: list[str]

    def without(self, bad: set[str]) -> "Listing":
        kept = np.array([path not in bad for path in self.paths])
        labels = None if self.labels is None else self.labels[kept]
        return Listing([p for p in self.paths if p not in bad], int(kept[: self.training].sum()), labels, self.classes)


def list_folder(data: Data, suffixes: tuple[str, ...], bare_classes: bool = False) -> Listing:
    """Class folders count as labels under `train/`. With `bare_classes` they do in a root without splits too."""
    root = Path(data.root or "")
    splits = split_folders(root)
    folder = splits.get("train", root)
    paths = find_files(folder, suffixes)
    names = _class_names(paths, folder) if splits or bare_classes else None
    classes = sorted(set(names or ()))
    if names is None or len(classes) < 2:
        return Listing(paths, len(paths), None, [])
    index = {name: label for label, name in enumerate(classes)}
    labels = np.array([index[name] for name in names])

    held_out: list[str] = []
    wanted = ("validation",) if data.held_out == "validation" else ("test", "validation")
    for other in (splits[split] for split in wanted if split in splits):
        if any(not _hidden(child.name) for child in other.iterdir()):
            files = find_files(other, suffixes)
            if held_names := _class_names(files, other):  # a flat test folder has no answers
                if unknown := sorted(set(held_names) - set(classes)):
                    raise MocoError(
                        f"{other / unknown[0]} is not a class of {folder}. Class folders must match by name."
                    )
                held_out, labels = files, np.concatenate([labels, [index[name] for name in held_names]])
                break
    if not splits:
        train, test = carve(len(paths), labels, share=0.2)
        if data.held_out == "validation":
            test = test[:0]
        rows = np.concatenate([train, test])
        return Listing([paths[row] for row in rows], len(train), labels[rows], classes)
    return Listing(paths + held_out, len(paths), labels, classes)


def split_rows(listing: Listing, data: Data) -> tuple[np.ndarray, np.ndarray | None]:
    """Rows of the listing to train on and to evaluate on."""
    own = np.arange(listing.training, len(listing.paths))
    labels = None if listing.labels is None else listing.labels[: listing.training]
    train, carved = training_rows(listing.training, labels, data, has_validation=len(own) > 0 or labels is None)
    return train, own if len(own) else carved
