"""Image files made ready to read: on the device where they are small and alike, or else streamed."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from moco.config.schema import Config, Data
from moco.data.draws import subset
from moco.data.images import decode
from moco.data.images.augment import Augmenter
from moco.data.images.stores import IMAGENET, SMALL, Images, Resident, Streamed, image_spec, workers
from moco.errors import MocoError

log = logging.getLogger("moco")
T = TypeVar("T")
Moments = tuple[list[float], list[float]]
_RESIDENT_BYTES = 1 << 30
_PROBED = 64


def _each_file(action: Callable[[str], T], paths: Sequence[str], data: Data) -> Iterator[T]:
    for start in range(0, len(paths), 4096):
        yield from workers(data.workers).map(action, paths[start : start + 4096])


def unreadable(paths: list[str], data: Data) -> set[str]:
    def fails(path: str) -> bool:
        try:
            decode.decode(path, 3, shortest=1)
        except decode.BadImage as error:
            log.warning("Skipped: %s", str(error).splitlines()[0])
            return True
        return False

    bad = {path for path, failed in zip(paths, _each_file(fails, paths, data)) if failed}
    log.warning("data.bad_files=skip left out %d of %d files.", len(bad), len(paths))
    return bad


def _load_alike(paths: Sequence[str], channels: int, side: int) -> np.ndarray | None:
    """All the images, or None on meeting one of another size. Threads would only slow down files this small."""
    pixels = np.empty((len(paths), channels, side, side), dtype=np.uint8)
    for row, path in enumerate(paths):
        image = decode.decode(path, channels)
        if image.size != (side, side):
            return None
        pixels[row] = decode.as_array(image)
    return pixels


def hold_images(
    paths: Sequence[str], config: Config, device: torch.device, like: dict[str, Any] | None, moments: Moments = IMAGENET
) -> tuple[Images, dict[str, Any]]:
    """These files, resident or streamed, and the description of their views. `like` imposes a trained encoder's."""
    data, sizes = config.data, []
    for row in subset(len(paths), _PROBED):
        with decode.opened(paths[row]) as image:
            sizes.append(image.size)
    side = int(np.median([min(size) for size in sizes]))
    spec = like or image_spec(data, 3, min(224, max(8, side)), moments)
    augmenter = Augmenter(config.augment, spec, device)
    small = max(side, spec["size"]) <= SMALL and len(paths) * spec["channels"] * side**2 <= _RESIDENT_BYTES
    if data.stream is False or (data.stream is None and small):
        pixels = _load_alike(paths, spec["channels"], side) if set(sizes) == {(side, side)} else None
        if pixels is not None:
            return Resident(pixels, augmenter), spec if like else spec | {"centre_crop": 1.0}
        if data.stream is False:
            raise MocoError("data.stream=false needs square images that are all of one size.")
    return Streamed(paths, augmenter, spec["centre_crop"], data.workers), spec
