"""Recordings of one or many channels, such as EEG. Splits are by recording, and samples are windows."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Config, Data
from moco.data.content import keys_of, numbered
from moco.data.draws import hashed, uniform
from moco.data.known import Fields, Known
from moco.data.notices import counted, some
from moco.data.readers.channels import refuse_doubtful
from moco.data.readers.files import ending_in, endings_of, list_files, loose_files
from moco.data.readers.recordings import SUFFIXES, in_order, read_recordings
from moco.data.source import Items, Seeds, Source
from moco.data.spec import SeriesSpec
from moco.data.split import split
from moco.data.table import SPLITS, TEST, TRAIN, VALIDATION, Contents, SampleTable
from moco.errors import MocoError
from moco.system.device import upload

log = logging.getLogger("moco")
_BLOCK_ROWS = 4096


def list_recordings(root: Path, data: Data) -> SampleTable:
    names, endings = list_files(root, data), endings_of(SUFFIXES, data)
    return replace(loose_files(root, names, ending_in(names, endings), endings), noun="recording")


def read_alike(
    paths: Sequence[Path], data: Data, spec: SeriesSpec | None, quiet: bool = False
) -> tuple[list[np.ndarray], SeriesSpec]:
    """Each recording as (T, C), and what they have in common. `spec` imposes its channels and window."""
    read = list(read_recordings(paths, data, spec.names if spec else ()))
    found = next((recording.names for recording in read if recording.names), [])
    first = spec is None
    spec = spec or SeriesSpec(channels=read[0].values.shape[1], names=found, window=data.window)
    order = [] if data.channels else spec.names  # the setting has put them in order, under whatever names
    recordings = [in_order(str(path), recording, order) for path, recording in zip(paths, read)]
    for path, recording in zip(paths, recordings):
        if recording.shape[1] != spec.channels or len(recording) < spec.window:
            raise MocoError(
                f"{path} has {len(recording)} rows of {recording.shape[1]} channels. "
                f"It needs {spec.channels} channels, and at least data.window={spec.window} rows."
            )
    if first and not data.channels:
        refuse_doubtful(str(paths[0]), recordings, spec.names)
    if not quiet:
        named = f" ({some(data.channels or found, 64)})" if data.channels or found else ""
        log.info("Read %s of %s%s.", counted(len(paths), "recording"), counted(spec.channels, "channel"), named)
        if unread := list(dict.fromkeys(name for recording in read for name in recording.unread)):
            log.info("Columns left out: %s (see data.channels).", some(unread, 20))
    if skipped := sum(recording.skipped for recording in read):
        log.info("Skipped %s between readings.", counted(skipped, "empty row"))
    return recordings, spec


class Windows:
    """Recordings end to end on the device, cut into windows. A shorter rest at a recording's end starts none."""

    def __init__(self, recordings: Sequence[np.ndarray], spec: SeriesSpec, device: torch.device) -> None:
        lengths, signal = np.array([len(recording) for recording in recordings]), np.concatenate(recordings)
        window, signal = spec.window, np.ascontiguousarray(signal)
        # In double precision, a block at a time. Broadcasting over a few channels would be several times slower.
        means, stds = (np.tile(values, (_BLOCK_ROWS, 1)) for values in (spec.mean, spec.std))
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


def _refuse_splits_as_classes(classes: Sequence[str]) -> None:
    train, test = (
        [name for name in classes if re.search(rf"(?<![a-z])({words})", name.lower())]
        for words in ("train", "test|val|eval|dev|hold|held")
    )
    if train and test and train != test:
        raise MocoError(
            f"The folders {train[0]} and {test[0]} look like splits, not classes. If they are, set "
            f"data.train_names={train[0]} data.test_names={test[0]}. If not, rename one."
        )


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
    def __init__(self, config: Config, device: torch.device, known: Known) -> None:
        self._data, self._known, self.augment = config.data, known, config.augment
        table = list_recordings(Path(config.data.root or ""), config.data)
        self.splits = splits = split(table, self._identify, config.data, known, bare_classes=True)
        if splits.drawn and not known.inputs:
            _refuse_splits_as_classes(splits.table.classes)
        labels, recordings = splits.table.labels, self._recordings
        del self._recordings
        if not all(row in recordings for row in splits.scored.tolist()):
            raise self._errors[splits.split]
        train = [recordings[row] for row in splits.train]

        def measure(given: Fields) -> SeriesSpec:
            signal = np.concatenate(train)
            mean, std = signal.mean(0, dtype=np.float64).tolist(), signal.std(0, dtype=np.float64).tolist()
            return replace(self._layout, **given, mean=mean, std=[value or 1.0 for value in std])

        spec = known.resolve(SeriesSpec, config.data, measure=measure)
        self._windows = Windows(train, spec, device)
        self._windows.announce()
        trained = self._windows.items(None if labels is None else labels[splits.train])
        self.size, self.inputs, scored = trained.count, [spec], trained.take(np.arange(0))
        if known.rules.by_content:
            self.content = numbered(keys_of(window for values in train for window in _cut(values, spec.window)))
        if labels is not None and len(splits.scored):
            scored = Windows([recordings[row] for row in splits.scored], spec, device).items(labels[splits.scored])
        self.set_classes(splits, trained, scored)

    def _read(self, paths: list[Path], rows: list[int]) -> None:
        values, _ = read_alike([paths[row] for row in rows], self._data, self._layout, quiet=True)
        self._recordings.update(zip(rows, values))

    def _identify(self, table: SampleTable) -> SampleTable:
        """Training recordings decide the channels. A bad held-out one matters only if it is scored."""
        paths, data = [Path(table.base, name) for name in np.asarray(table.paths)], self._data
        train = np.flatnonzero(table.declared == TRAIN).tolist()
        values, self._layout = read_alike([paths[row] for row in train], data, self._known.stored(SeriesSpec, data))
        self._recordings, self._errors = dict(zip(train, values)), dict[str, MocoError]()
        for held_out in (VALIDATION, TEST):
            rows = np.flatnonzero(table.declared == held_out).tolist()
            try:
                self._read(paths, rows)
            except MocoError as error:
                self._errors[SPLITS[held_out]] = error
                for row in rows:  # the content of the others must still stay out of training
                    with suppress(MocoError):
                        self._read(paths, [row])
        digests = keys_of(path.read_bytes() for path in paths)
        return replace(table, digests=digests, contents=_contents(self._recordings, self._layout.window))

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
