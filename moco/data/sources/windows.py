"""Recordings with the same channels, and the windows that they are cut into."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Data
from moco.data.notices import counted, some
from moco.data.readers.channels import refuse_doubtful
from moco.data.readers.recordings import in_order, read_recording
from moco.data.source import Items, Spec
from moco.errors import MocoError
from moco.system.device import upload

log = logging.getLogger("moco")
_BLOCK_ROWS = 4096


def read_alike(
    paths: Sequence[str], data: Data, like: Spec | None, quiet: bool = False
) -> tuple[list[np.ndarray], Spec]:
    """Each recording as (T, C), and what they have in common. `like` imposes its channels and window."""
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
    if not quiet:
        named = f" ({some(data.channels or found, 64)})" * bool(data.channels or found)
        log.info("Read %s%s.", counted(channels, "channel"), named)
        if unread := list(dict.fromkeys(name for recording in read for name in recording.unread)):
            log.info("Columns left out: %s (see data.channels).", some(unread, 20))
    if skipped := sum(recording.skipped for recording in read):
        log.info("Skipped %s between readings.", counted(skipped, "empty row"))
    return recordings, like or {"kind": "series", "channels": channels, "names": names, "window": window}


class Windows:
    """Recordings end to end on the device, cut into windows. A shorter rest at a recording's end starts none."""

    def __init__(self, recordings: Sequence[np.ndarray], spec: Spec, device: torch.device) -> None:
        """If `spec` has no mean and deviation, these recordings give them."""
        lengths, signal = np.array([len(recording) for recording in recordings]), np.concatenate(recordings)
        if "mean" not in spec:
            mean, std = signal.mean(0, dtype=np.float64).tolist(), signal.std(0, dtype=np.float64).tolist()
            spec = spec | {"mean": mean, "std": [value or 1.0 for value in std]}
        self.spec, window = spec, spec["window"]
        signal = np.ascontiguousarray(signal)
        # In double precision, a block at a time. Broadcasting over a few channels would be several times slower.
        means, stds = (np.tile(spec[name], (_BLOCK_ROWS, 1)) for name in ("mean", "std"))
        for start in range(0, len(signal), _BLOCK_ROWS):
            block = signal[start : start + _BLOCK_ROWS]
            block[:] = (block - means[: len(block)]) / stds[: len(block)]
        self.signal = torch.from_numpy(signal).to(device)
        self.window, self.recording = window, np.repeat(np.arange(len(recordings)), lengths // window)
        self.offset = np.concatenate([np.arange(length // window) * window for length in lengths])
        self._first, self._last = (lengths.cumsum() - lengths)[self.recording], (lengths - window)[self.recording]

    def announce(self) -> None:
        rest = len(self.signal) - len(self.offset) * self.window
        log.info("Cut %s. Rows past a last whole window: %s.", counted(len(self.offset), "window"), f"{rest:,}")

    def read(self, rows: np.ndarray, shift: np.ndarray | int = 0) -> Tensor:
        """(N, C, window). A shift stays inside the recording."""
        starts = self._first[rows] + np.clip(self.offset[rows] + shift, 0, self._last[rows])
        return self.signal.unfold(0, self.window, 1).mT[upload(starts, self.signal.device)].mT

    def items(self, labels: np.ndarray | None = None) -> Items:
        return Items(len(self.offset), self.read, labels=None if labels is None else labels[self.recording])
