"""What a set of images needs: how many bands, at what size, and their range, mean and deviation."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from moco.config.schema import Data
from moco.data.draws import subset
from moco.data.images import decode, formats
from moco.data.images.decoded import workers
from moco.data.images.formats import BadImage
from moco.data.notices import counted
from moco.data.readers.files import samples_of
from moco.data.spec import ImageSpec
from moco.data.table import Sample, SampleTable
from moco.errors import MocoError

log = logging.getLogger("moco")
_PROBED, _MEASURED, _GLANCED = 64, 256, 8  # images
_REACH = 16  # where this many files around one are lost too, more is wrong than a stand-in should hide


def each_row[T](action: Callable[[int], T], rows: np.ndarray, data: Data) -> Iterator[T]:
    for start in range(0, len(rows), 4096):
        yield from workers(data.workers).map(action, rows[start : start + 4096])


class ImageFiles:
    """The images of a table. With `data.bad_files=skip`, a lost training image shows a neighbour of its class."""

    def __init__(self, table: SampleTable, training: np.ndarray, data: Data) -> None:
        self.table, self.training, self.data, self.sample = table, training, data, samples_of(table)
        self._lost: set[int] = set()

    def _stand_ins(self, row: int) -> np.ndarray:
        """The nearest first. Nothing that is held out is ever one."""
        labels = self.table.labels
        alike = self.training if labels is None else self.training[labels[self.training] == labels[row]]
        return alike[np.argsort(np.abs(alike - row), kind="stable")[1 : _REACH + 1]]

    def read[T](self, action: Callable[[Sample], T], row: int) -> T:
        try:
            return action(self.sample(row))
        except BadImage as error:
            if self.data.bad_files != "skip" or not len(self.training):
                raise
            if row not in self.training:
                advice = "It is held out, so no file may stand in for it. Restore it."
                raise BadImage(error.name, error.problem, advice) from error
            for other in map(self.sample, self._stand_ins(row)):
                with suppress(BadImage):
                    result = action(other)
                    if row not in self._lost:
                        self._lost.add(row)
                        log.warning("%s %s. %s stands in for it.", error.name, error.problem, other)
                    return result
            raise BadImage(error.name, error.problem, "No file near it can stand in. Restore them.") from error


def _header(sample: Sample, spec: ImageSpec) -> formats.Opened:
    with formats.opened(sample, spec) as file:
        return file


def _extremes(sample: Sample, spec: ImageSpec) -> tuple[float, float, int]:
    """With the number of values that are missing."""
    bands = np.asarray(formats.read(sample, spec))
    if bands.dtype == np.uint8:
        return 0, 255, 0
    return np.fmin.reduce(bands, None), np.fmax.reduce(bands, None), int(np.isnan(bands).sum())


class Survey:
    """Only the training images decide. `spec` says how files are read, and need not be whole yet."""

    def __init__(self, files: ImageFiles, spec: ImageSpec) -> None:
        self.files, self.training = files, files.training
        self._header = partial(files.read, partial(_header, spec=spec))

    @cached_property
    def probed(self) -> list[tuple[tuple[int, int], int]]:
        """The size and the bands of a fixed draw."""
        return [(file.size, file.bands) for file in map(self._header, subset(len(self.files.table), _PROBED))]

    @property
    def side(self) -> int:
        return int(np.median([min(size) for size, _ in self.probed]))

    @cached_property
    def _headers(self) -> dict[str, np.ndarray]:
        """From the index where there is one. A lost file counts as its stand-in, and a JPEG file is not opened."""
        table, found = self.files.table, {}
        for name, dtype in (("bands", np.int16), ("deep", bool), ("bits", np.int8)):
            indexed = name in table.cells.column_names
            found[name] = table.cells[name].to_numpy().astype(dtype) if indexed else np.zeros(len(table), dtype)
        for row in np.flatnonzero(found["bands"] == 0).tolist():
            if table.paths is None or not table.paths[row].lower().endswith(formats.PHOTOS):
                file = self._header(row)
                found["bands"][row], found["deep"][row], found["bits"][row] = file.bands, file.deep, file.bits
        return found

    @property
    def all_deep(self) -> bool:
        return bool(self._headers["deep"][self.training].all())

    @property
    def bits(self) -> int | None:
        return int(self._headers["bits"][self.training].max()) or None

    def band_count(self) -> int:
        """Grey images may stand among RGB ones."""
        bands = self._headers["bands"]
        many = self.training[~np.isin(bands[self.training], (0, 1, 3))]
        if not len(many):
            return 3 if 3 in bands[self.training] else 1
        if len(others := np.flatnonzero(bands != bands[many[0]])):
            rows = int(many[0]), int(others[0])
            first, second = (f"{self.files.sample(row)} has {self._header(row).bands}" for row in rows)
            raise MocoError(f"{first} bands, and {second}. Save all images with the same bands.")
        return int(bands[many[0]])

    def _each[T](self, action: Callable[..., T], rows: np.ndarray, spec: ImageSpec) -> Iterator[T]:
        return each_row(partial(self.files.read, partial(action, spec=spec)), rows, self.files.data)

    def _require_overlap(self, rows: np.ndarray, spec: ImageSpec, limits: Sequence[float]) -> None:
        rows = rows[subset(len(rows), _GLANCED)]
        if all(decode.share_outside(np.asarray(bands), limits) > 0.9 for bands in self._each(formats.read, rows, spec)):
            ((low, high, _),) = self._each(_extremes, rows[:1], spec)
            raise MocoError(
                f"{self.files.sample(rows[0])} runs from {low:g} to {high:g}. It and others lie almost wholly outside "
                f"{limits[0]:g} to {limits[1]:g}, the range in use. Set data.range to the values of black and white "
                "in these files."
            )

    def with_range(self, spec: ImageSpec) -> ImageSpec:
        """With that of the training images, unless it has one."""
        deep = np.flatnonzero(self._headers["deep"])
        if not len(deep) or (spec.pixels == "pillow" and not spec.range):
            return spec
        trained = self.training[self._headers["deep"][self.training]]
        measures = spec.range is None and len(trained) > 0
        looked_at = trained if measures else deep[subset(len(deep), _PROBED)]
        lows, highs, missing = np.array(list(self._each(_extremes, looked_at, spec)), float).T
        if missing.any():
            log.warning(
                "%s in %s of the %s images that were looked at are NaN or no-data. "
                "They count in no statistic, and get their band's mean.",
                *(counted(int(missing.sum()), "value"), f"{np.count_nonzero(missing):,}", f"{len(missing):,}"),
            )
        if measures:
            low, high = float(np.fmin.reduce(lows)), float(np.fmax.reduce(highs))
            if np.isnan(low):
                raise MocoError(
                    f"{self.files.sample(trained[0])} and the other training images hold only NaN or no-data."
                )
            spec = replace(spec, range=[low, high if high > low else low + 1])
        else:
            list(self._each(decode.decode, deep[:1], spec))  # or it says why not
            self._require_overlap(deep, spec, spec.range or ())
        what = "have over 8 bits" if spec.channels in (1, 3) else f"have {spec.channels} bands"
        log.info(
            "%d of %d images %s: %g is black and %g white.", len(deep), len(self.files.table), what, *spec.range or ()
        )
        return spec

    def moments(self, spec: ImageSpec) -> dict[str, Any]:
        """Of each band, on a fixed draw. Every image counts alike, less the share of it that is missing."""

        def of(sample: Sample, spec: ImageSpec) -> np.ndarray:
            pixels = decode.as_array(decode.decode(sample, spec)).astype(np.float64) / 255
            present = np.ma.masked_invalid(pixels.reshape(len(pixels), -1))
            return np.stack([present.mean(1).filled(0), present.var(1).filled(0), present.count(1) / pixels[0].size])

        rows = self.training[subset(len(self.training), _MEASURED)]
        means, variances, shares = np.stack(list(self._each(of, rows, replace(spec, mean=[np.nan]))), 1)
        weights = shares + 1e-300  # a band may have no value at all
        mean = np.average(means, 0, weights)
        deviations = np.sqrt(np.average(variances + (means - mean) ** 2, 0, weights))
        return {"mean": mean.tolist(), "std": np.where(deviations > 1e-9, deviations, 1).tolist()}
