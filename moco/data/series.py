"""Recordings of one or many channels, such as EEG. Splits are by recording, and samples are windows."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Config
from moco.data.draws import hashed, uniform
from moco.data.listing import list_folder, split_rows
from moco.data.recordings import SUFFIXES, in_order, read_recording
from moco.data.source import Classification, Items, Seeds, Source, fingerprint
from moco.device import upload
from moco.errors import MocoError


class Windows:
    """Recordings end to end on the device, cut into windows. A shorter rest at a recording's end starts none."""

    def __init__(self, paths: list[str], window: int, device: torch.device, like: dict[str, Any] | None) -> None:
        read = [read_recording(Path(path)) for path in paths]
        names = like["names"] if like else read[0][1]
        recordings = [in_order(path, recording, names) for path, recording in zip(paths, read)]
        channels = like["channels"] if like else recordings[0].shape[1]
        for path, recording in zip(paths, recordings):
            if recording.shape[1] != channels or len(recording) < window:
                raise MocoError(
                    f"{path} has {len(recording)} rows of {recording.shape[1]} channels. "
                    f"It needs {channels} channels, and at least data.window={window} rows."
                )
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

    def read(self, rows: np.ndarray, shift: np.ndarray | int = 0) -> Tensor:
        """(N, C, window). A shift stays inside the recording."""
        starts = self._first[rows] + np.clip(self.offset[rows] + shift, 0, self._last[rows])
        return self.signal[upload(starts[:, None] + np.arange(self.window), self.signal.device)].mT

    def items(self, labels: np.ndarray | None = None) -> Items:
        return Items(len(self.offset), self.read, labels=None if labels is None else labels[self.recording])


class Series(Source):
    def __init__(self, config: Config, device: torch.device, like: dict[str, Any] | None = None) -> None:
        listing, window = list_folder(config.data, SUFFIXES, bare_classes=True), config.data.window
        train, held_out = split_rows(listing, config.data)
        self._windows = Windows([listing.paths[row] for row in train], window, device, like)
        everything = self._windows.items(None if listing.labels is None else listing.labels[train])
        self.size, self.inputs, self.labels = everything.count, [self._windows.spec], everything.labels
        self.augment = config.augment
        self.fingerprint = fingerprint([Path(listing.paths[row]).name for row in train], self.size)
        if listing.labels is not None and held_out is not None:
            unseen = Windows([listing.paths[row] for row in held_out], window, device, self._windows.spec)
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
