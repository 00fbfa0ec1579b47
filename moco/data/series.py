"""Recordings of one or many channels, such as EEG. Splits are by recording, and samples are windows."""

import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Config, Data
from moco.data.channels import refuse_doubtful
from moco.data.draws import hashed, uniform
from moco.data.listing import list_folder, split_folders, split_rows
from moco.data.notices import counted, some
from moco.data.recordings import SUFFIXES, in_order, read_recording
from moco.data.source import Classification, Items, Seeds, Source, fingerprint
from moco.device import upload
from moco.errors import MocoError

log = logging.getLogger("moco")


class Windows:
    """Recordings end to end on the device, cut into windows. A shorter rest at a recording's end starts none."""

    def __init__(self, paths: list[str], data: Data, device: torch.device, like: dict[str, Any] | None) -> None:
        window = like["window"] if like else data.window
        read = [read_recording(Path(path), data, like["names"] if like else ()) for path in paths]
        found = next((recording.names for recording in read if recording.names), [])
        names = like["names"] if like else found
        order = [] if data.channels else names  # the setting has put them in order, under whatever names
        recordings = [in_order(path, recording, order) for path, recording in zip(paths, read)]
        channels = like["channels"] if like else recordings[0].shape[1]
        for path, recording in zip(paths, recordings):
            if recording.shape[1] != channels or len(recording) < window:
                raise MocoError(
                    f"{path} has {len(recording)} rows of {recording.shape[1]} channels. "
                    f"It needs {channels} channels, and at least data.window={window} rows."
                )
        if not like and not data.channels:
            refuse_doubtful(paths[0], recordings, names)
        self._names, self._skipped = data.channels or found, sum(recording.skipped for recording in read)
        self._unread = list(dict.fromkeys(name for recording in read for name in recording.unread))
        lengths, signal = np.array([len(recording) for recording in recordings]), np.concatenate(recordings)
        self.spec = like or {
            "kind": "series",
            "channels": channels,
            "names": names,
            "window": window,
            "mean": signal.mean(0, dtype=np.float64).tolist(),
            "std": [value or 1.0 for value in signal.std(0, dtype=np.float64).tolist()],
        }
        self.signal = torch.from_numpy((signal - self.spec["mean"]) / self.spec["std"]).float().to(device)
        self.window, self.recording = window, np.repeat(np.arange(len(paths)), lengths // window)
        self.offset = np.concatenate([np.arange(length // window) * window for length in lengths])
        self._first, self._last = (lengths.cumsum() - lengths)[self.recording], (lengths - window)[self.recording]

    def announce(self) -> None:
        channels = counted(self.spec["channels"], "channel") + f" ({some(self._names, 64)})" * bool(self._names)
        rest = len(self.signal) - len(self.offset) * self.window
        log.info("%s of %s. Rows past a last whole window: %d.", counted(len(self.offset), "window"), channels, rest)
        if self._unread:
            log.info("Columns left out: %s (see data.channels).", some(self._unread, 20))
        if self._skipped:
            log.info("Skipped %s between readings.", counted(self._skipped, "empty row"))

    def read(self, rows: np.ndarray, shift: np.ndarray | int = 0) -> Tensor:
        """(N, C, window). A shift stays inside the recording."""
        starts = self._first[rows] + np.clip(self.offset[rows] + shift, 0, self._last[rows])
        return self.signal[upload(starts[:, None] + np.arange(self.window), self.signal.device)].mT

    def items(self, labels: np.ndarray | None = None) -> Items:
        return Items(len(self.offset), self.read, labels=None if labels is None else labels[self.recording])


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


class Series(Source):
    def __init__(self, config: Config, device: torch.device, like: dict[str, Any] | None = None) -> None:
        listing = list_folder(config.data, SUFFIXES, bare_classes=True)
        if not like and not split_folders(Path(config.data.root or ""), config.data):
            _refuse_splits_as_classes(listing.classes)
        train, held_out = split_rows(listing, config.data)
        self._windows = Windows([listing.paths[row] for row in train], config.data, device, like)
        self._windows.announce()
        everything = self._windows.items(None if listing.labels is None else listing.labels[train])
        self.size, self.inputs, self.labels = everything.count, [self._windows.spec], everything.labels
        self.augment = config.augment
        self.fingerprint = fingerprint([Path(listing.paths[row]).name for row in train], self.size)
        if listing.labels is not None and held_out is not None:
            unseen = Windows([listing.paths[row] for row in held_out], config.data, device, self._windows.spec)
            self.benchmark = Classification(everything, unseen.items(listing.labels[held_out]), listing.classes)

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
