"""What a set of image files needs: whether any has more than 8 bits, and then their range, mean and deviation."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from moco.config.schema import Data
from moco.data.draws import subset
from moco.data.readers import decode, depth, stored
from moco.data.readers.stand_ins import StandIns
from moco.data.sources.stores import workers
from moco.errors import MocoError

log = logging.getLogger("moco")
T = TypeVar("T")
_PHOTOS = (".jpg", ".jpeg", ".jpe", ".jfif")  # always of 8 bits and one frame
_MEASURED, _GLANCED = 256, 8  # files


def each_file(action: Callable[[str], T], paths: Sequence[str], data: Data) -> Iterator[T]:
    for start in range(0, len(paths), 4096):
        yield from workers(data.workers).map(action, paths[start : start + 4096])


def _if_deep(path: str) -> str | None:
    if path.lower().endswith(_PHOTOS):
        return None
    with stored.opened(path) as file:
        return path if file.deep else None


def _extremes(path: str) -> tuple[float, float]:
    bands = np.asarray(stored.read(path))
    return float(bands.min()), float(bands.max())


def _moments(paths: Sequence[str], spec: dict[str, Any], data: Data) -> dict[str, list[float]]:
    def of(path: str) -> np.ndarray:
        pixels = decode.as_array(decode.decode(path, spec["channels"], spec=spec)).astype(np.float64) / 255
        return np.stack([pixels.mean((1, 2)), pixels.var((1, 2))])

    means, variances = np.stack(list(each_file(of, [paths[row] for row in subset(len(paths), _MEASURED)], data)), 1)
    deviations = np.sqrt(variances.mean(0) + means.var(0))
    return {"mean": means.mean(0).tolist(), "std": np.where(deviations > 1e-9, deviations, 1).tolist()}


def _require_overlap(paths: Sequence[str], limits: Sequence[float]) -> None:
    some = [paths[row] for row in subset(len(paths), _GLANCED)]
    if all(depth.share_outside(np.asarray(stored.read(path)), limits) > 0.9 for path in some):
        low, high = _extremes(some[0])
        raise MocoError(
            f"{some[0]} runs from {low:g} to {high:g}. It and others lie almost wholly outside {limits[0]:g} to "
            f"{limits[1]:g}, the range in use. Set data.range to the values of black and white in these files."
        )


def with_range(
    spec: dict[str, Any], files: StandIns, training: Sequence[int], data: Data, own_moments: bool
) -> dict[str, Any]:
    """`spec` with the range of the training files, unless it has one."""
    # Headers alone, which threads would only slow down. A lost file counts as its stand-in.
    found = [files.read(_if_deep, row) for row in range(len(files.paths))]
    deep, trained = list(filter(None, found)), list(filter(None, (found[row] for row in training)))
    if not deep:
        return spec
    if spec["range"] is None and trained:
        extremes = np.array(list(each_file(_extremes, trained, data)))
        low, high = float(extremes.min()), float(extremes.max())
        spec = spec | {"range": [low, high if high > low else low + 1]}
    else:
        _require_overlap(deep, depth.require_range(deep[0], spec["range"]))
    log.info("%d of %d images have over 8 bits: %g is black and %g white.", len(deep), len(found), *spec["range"])
    # A photograph's moments would leave little contrast where a few bright pixels set the range.
    return spec | _moments(trained, spec, data) if own_moments and 0 < len(trained) == len(training) else spec
