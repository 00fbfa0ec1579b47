"""Recordings of one or many channels, such as EEG. Splits are by recording, and samples are windows."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Config, Data
from moco.data.census import Contents
from moco.data.content import keys_of, numbered, whole_keys
from moco.data.draws import hashed, uniform
from moco.data.format_one import splits_by_content
from moco.data.holdout import Samples, divide
from moco.data.readers.listing import Listing, list_folder
from moco.data.readers.recordings import SUFFIXES
from moco.data.source import Classification, Items, Seeds, Source, Spec, fingerprint
from moco.data.sources.windows import Windows, read_alike
from moco.errors import MocoError
from moco.system.device import upload


def _refuse_splits_as_classes(classes: list[str]) -> None:
    train, test = (
        [name for name in classes if re.search(rf"(?<![a-z])({words})", name.lower())]
        for words in ("train", "test|val|eval|dev|hold|held")
    )
    if train and test and train != test:
        raise MocoError(
            f"The folders {train[0]} and {test[0]} look like splits, not classes. If they are, set "
            f"data.train_names={train[0]} data.test_names={test[0]}. If not, rename one."
        )


def _read(listing: Listing, data: Data, like: Spec | None) -> tuple[dict[int, np.ndarray], Spec]:
    """Recordings by their row. The training folder decides the channels."""
    train = np.flatnonzero(listing.declared == 0).tolist()
    values, spec = read_alike([listing.paths[row] for row in train], data, like)
    recordings, needed = dict(zip(train, values)), set(listing.needed.tolist())
    for row in np.flatnonzero(listing.declared).tolist():
        with suppress(*[MocoError] * (row not in needed)):  # what cannot be read will never be scored
            (recordings[row],), _ = read_alike([listing.paths[row]], data, spec, quiet=True)
    return recordings, spec


def _cut(recording: np.ndarray, window: int) -> np.ndarray:
    """(N, window, C)"""
    return np.ascontiguousarray(recording[: len(recording) // window * window]).reshape(-1, window, recording.shape[1])


def _contents(recordings: dict[int, np.ndarray], window: int) -> Contents:
    """Each recording whole, and its windows. Those that mostly stand still recur by chance, and show no copying."""
    keys = []
    for recording in recordings.values():
        windows = _cut(recording, window)
        lively = (windows[:, 1:] != windows[:, :-1]).any(2).mean(1) >= 0.5
        keys.append(keys_of([np.ascontiguousarray(recording), *windows[lively]]))
    return Contents(np.concatenate(keys), np.repeat(list(recordings), list(map(len, keys))))


class Series(Source):
    def __init__(self, config: Config, device: torch.device, like: Spec | None = None) -> None:
        data, by_content = config.data, splits_by_content(like)
        listing = list_folder(data, SUFFIXES, bare_classes=True)
        if not like and not listing.has_splits:
            _refuse_splits_as_classes(listing.classes)
        (recordings, spec), labels = _read(listing, data, like), listing.labels
        inventory = listing.inventory(whole_keys(listing.paths))
        samples = Samples(inventory, _contents(recordings, spec["window"]), listing.declared, labels)
        draw_test = labels is not None and not listing.has_splits
        self.census = census = divide(
            samples, data, by_content, draw_test=draw_test, draw_validation=labels is not None
        )
        train = [recordings[row] for row in census.train]
        self._windows = Windows(train, spec, device)
        self._windows.announce()
        everything = self._windows.items(None if labels is None else labels[census.train])
        self.size, self.inputs, self.labels = everything.count, [self._windows.spec], everything.labels
        self.augment, self.classes = config.augment, listing.classes
        self.fingerprint = fingerprint([Path(listing.paths[row]).name for row in census.train], self.size)
        if by_content:
            self.content = numbered(keys_of(window for values in train for window in _cut(values, spec["window"])))
        if labels is not None and len(census.scored):
            unseen = Windows([recordings[row] for row in census.scored], self._windows.spec, device)
            self.benchmark = Classification(everything, unseen.items(labels[census.scored]), listing.classes)

    def _view(self, ids: np.ndarray, seeds: np.ndarray) -> Tensor:
        from scipy.special import ndtri

        augment, window = self.augment, self._windows.window
        shift, length, place = uniform(seeds, 3).T
        views = self._windows.read(ids, np.round((2 * shift - 1) * augment.shift * window).astype(np.int64))
        length = np.round(length * augment.mask * window)
        inside = np.arange(window) - np.floor(place * (window - length + 1))[:, None]
        kept = (inside < 0) | (inside >= length[:, None])
        noise = ndtri(uniform(hashed(seeds, 1), views[0].numel()).clip(1e-12)).astype(np.float32).reshape(views.shape)
        return (views + augment.noise * upload(noise, views.device)) * upload(kept[:, None], views.device)

    def views(self, ids: np.ndarray, seeds: Seeds) -> list[Tensor]:
        return [self._view(ids, row) for row in seeds.values()]

    def samples(self, view: int = 0) -> Items:
        return Items(self.size, self._windows.read, view, self.labels)
