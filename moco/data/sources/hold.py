"""Image files made ready to read: on the device where they are small and alike, or else streamed."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from moco.config.schema import Config, Data
from moco.data.draws import subset
from moco.data.readers import decode, stored
from moco.data.readers.decode import Spec
from moco.data.readers.stand_ins import StandIns
from moco.data.readers.survey import each_file, with_range
from moco.data.sources.stores import IMAGENET, SMALL, Images, Resident, Streamed, for_photographs, image_spec
from moco.data.views.augment import Augmenter
from moco.errors import MocoError

log = logging.getLogger("moco")
Moments = tuple[list[float], list[float]]
_RESIDENT_BYTES = 1 << 30
_PROBED = 64


def _reads_whole(like: Spec | None, data: Data) -> bool:
    """Format-1 runs read what Pillow gives, and go on doing so."""
    return like is None or "range" in like or data.range is not None


def unreadable(paths: list[str], data: Data, like: Spec | None = None, quiet: bool = False) -> set[str]:
    read = stored.read if _reads_whole(like, data) else partial(decode.decode, channels=3)

    def fails(path: str) -> bool:
        try:
            read(path, shortest=1)
        except stored.BadImage as error:
            if not quiet:
                log.warning("Skipped: %s", str(error).splitlines()[0])
            return True
        return False

    bad = {path for path, failed in zip(paths, each_file(fails, paths, data)) if failed}
    if not quiet:
        log.warning("data.bad_files=skip left out %d of %d files.", len(bad), len(paths))
    return bad


def stays_resident(data: Data, spec: Spec, count: int, side: int, alike: bool) -> bool:
    if data.stream is False and not alike:
        raise MocoError("data.stream=false needs square images that are all of one size.")
    needed = count * spec["channels"] * side**2 * (4 if spec.get("range") else 1)
    small = max(side, spec["size"]) <= SMALL and needed <= _RESIDENT_BYTES
    return alike and (small if data.stream is None else not data.stream)


def _load_alike(files: StandIns, spec: Spec, side: int) -> np.ndarray | None:
    """All the images, or None on meeting one of another size. Threads would only slow down files this small."""
    pixels = np.empty((len(files.paths), spec["channels"], side, side), np.float32 if spec.get("range") else np.uint8)
    for row in range(len(pixels)):
        image = files.read(partial(decode.decode, channels=spec["channels"], spec=spec), row)
        if image.size != (side, side):
            return None
        pixels[row] = decode.as_array(image)
    return pixels


def hold_images(
    paths: Sequence[str],
    config: Config,
    device: torch.device,
    like: Spec | None,
    moments: Moments = IMAGENET,
    training: Sequence[int] = (),
) -> tuple[Images, Spec]:
    """These files, resident or streamed, and the description of their views. `like` imposes a trained encoder's.

    `training` are the rows that are trained on. They alone decide the range of images with more than 8 bits.
    """
    data, whole = config.data, _reads_whole(like, config.data)
    files = StandIns(paths, training if data.bad_files == "skip" else ())

    def size_of(path: str) -> tuple[int, int]:
        with stored.opened(path, whole) as file:
            return file.size

    sizes = [files.read(size_of, row) for row in subset(len(paths), _PROBED)]
    side = int(np.median([min(size) for size in sizes]))
    spec = like or image_spec(data, 3, min(224, max(8, side)), moments)
    if whole:
        spec = spec | {"range": data.range or spec.get("range")}
        spec = with_range(spec, files, training, data, own_moments=not like and not data.mean)
    if stays_resident(data, spec, len(paths), side, alike=set(sizes) == {(side, side)}):
        if (pixels := _load_alike(files, spec, side)) is not None:
            return Resident(pixels, Augmenter(config.augment, spec, device)), spec
        stays_resident(data, spec, len(paths), side, alike=False)  # which data.stream=false refuses
    spec = spec if like else for_photographs(spec, data)
    return Streamed(files, Augmenter(config.augment, spec, device), data.workers), spec
