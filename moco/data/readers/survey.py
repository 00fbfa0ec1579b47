"""What a set of images needs: how many bands, whether any has more than 8 bits, and their range and moments."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from moco.config.schema import Data
from moco.data.containers.container import Container
from moco.data.draws import subset
from moco.data.readers import decode, depth, stored
from moco.data.readers.sample import Sample
from moco.data.readers.stand_ins import StandIns
from moco.data.sources.stores import workers
from moco.errors import MocoError

log = logging.getLogger("moco")
T = TypeVar("T")
U = TypeVar("U")
_PHOTOS = (".jpg", ".jpeg", ".jpe", ".jfif")  # always of 8 bits and one frame
_MEASURED, _GLANCED = 256, 8  # files


def each_file(action: Callable[[U], T], paths: Sequence[U], data: Data) -> Iterator[T]:
    for start in range(0, len(paths), 4096):
        yield from workers(data.workers).map(action, paths[start : start + 4096])


def _header(sample: Sample) -> tuple[int, bool]:
    with stored.opened(sample) as file:
        return file.bands, file.deep


def _unless_photo(sample: Sample) -> tuple[int, bool]:
    return (0, False) if isinstance(sample, str) and sample.lower().endswith(_PHOTOS) else _header(sample)


def _extremes(sample: Sample) -> tuple[float, float]:
    bands = np.asarray(stored.read(sample))
    return (0, 255) if bands.dtype == np.uint8 else (float(bands.min()), float(bands.max()))


@dataclass(frozen=True)
class Survey:
    files: StandIns
    training: np.ndarray  # the rows that decide
    data: Data
    bands: np.ndarray  # of each row; 0 for a JPEG file, which is not opened for this
    deep: np.ndarray

    @classmethod
    def of(cls, files: StandIns, training: Sequence[int], data: Data) -> "Survey":
        """Headers alone, which threads would only slow down. A lost file counts as its stand-in."""
        samples = files.paths
        if isinstance(samples, Container):  # its index knows most
            bands, deep = samples.numbers("bands", 0), samples.numbers("deep", False)
        else:
            bands, deep = np.zeros(len(samples), np.int16), np.zeros(len(samples), bool)
        for row in map(int, np.flatnonzero(bands == 0)):
            bands[row], deep[row] = files.read(_unless_photo, row)
        return cls(files, np.fromiter(training, np.int64, len(training)), data, bands, deep)

    def band_count(self) -> int:
        """Of the training images. Grey ones may stand among RGB ones."""
        bands = self.bands[self.training]
        if len(many := self.training[~np.isin(bands, (0, 1, 3))]):
            if len(others := np.flatnonzero(self.bands != self.bands[many[0]])):
                counts = [(self.files.paths[row], self.files.read(_header, row)[0]) for row in (many[0], others[0])]
                raise MocoError(
                    "{} has {} bands, and {} has {}. ".format(*counts[0], *counts[1])
                    + "Save all images with the same bands."
                )
            return int(self.bands[many[0]])
        photos = (self.files.read(_header, row)[0] for row in self.training[bands == 0])
        return 3 if 3 in bands or 3 in photos else 1

    def _require_overlap(self, rows: np.ndarray, limits: Sequence[float]) -> None:
        some = rows[subset(len(rows), _GLANCED)]
        if all(depth.share_outside(np.asarray(self.files.read(stored.read, row)), limits) > 0.9 for row in some):
            low, high = self.files.read(_extremes, some[0])
            raise MocoError(
                f"{self.files.paths[some[0]]} runs from {low:g} to {high:g}. It and others lie almost wholly outside "
                f"{limits[0]:g} to {limits[1]:g}, the range in use. Set data.range to the values of black and white "
                "in these files."
            )

    def _each(self, action: Callable[[Sample], T], rows: Any) -> Iterator[T]:
        return each_file(partial(self.files.read, action), rows, self.data)

    def with_range(self, spec: dict[str, Any]) -> dict[str, Any]:
        """`spec` with the range of the training images, unless it has one."""
        deep, trained = np.flatnonzero(self.deep), self.training[self.deep[self.training]]
        if not len(deep):
            return spec
        if spec["range"] is None and len(trained):
            extremes = np.fromiter(self._each(_extremes, trained), (float, 2))
            low, high = float(extremes.min()), float(extremes.max())
            spec = spec | {"range": [low, high if high > low else low + 1]}
        else:
            self.files.read(partial(decode.decode, channels=spec["channels"], spec=spec), deep[0])  # or it says why not
            self._require_overlap(deep, spec["range"])
        what = "have over 8 bits" if spec["channels"] in (1, 3) else f"have {spec['channels']} bands"
        log.info("%d of %d images %s: %g is black and %g white.", len(deep), len(self.deep), what, *spec["range"])
        return spec

    def moments(self, spec: dict[str, Any]) -> dict[str, list[float]]:
        """Of each band, on a fixed draw of the training images."""

        def of(sample: Sample) -> np.ndarray:
            pixels = decode.as_array(decode.decode(sample, spec["channels"], spec=spec)).astype(np.float64) / 255
            return np.stack([pixels.mean((1, 2)), pixels.var((1, 2))])

        means, variances = np.stack(list(self._each(of, self.training[subset(len(self.training), _MEASURED)])), 1)
        deviations = np.sqrt(variances.mean(0) + means.var(0))
        return {"mean": means.mean(0).tolist(), "std": np.where(deviations > 1e-9, deviations, 1).tolist()}
