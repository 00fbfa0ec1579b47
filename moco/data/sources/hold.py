"""Images made ready to read: on the device where they are small and alike, or else streamed."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from moco.config.registry import find
from moco.config.schema import Config, Data
from moco.data.draws import subset
from moco.data.notices import counted
from moco.data.readers import decode, stored
from moco.data.readers.items import Rows
from moco.data.readers.sample import Sample
from moco.data.readers.stand_ins import StandIns
from moco.data.readers.survey import Survey, each_file
from moco.data.source import Spec
from moco.data.sources.photographs import Photographs
from moco.data.sources.stores import IMAGENET, SMALL, Images, Resident, Streamed, for_photographs, image_spec
from moco.data.views.augment import Augmenter, needing_rgb
from moco.errors import MocoError

log = logging.getLogger("moco")
Moments = tuple[list[float], list[float]]
_RESIDENT_BYTES = 1 << 30
_PROBED = 64


def _reads_whole(like: Spec | None, data: Data) -> bool:
    """Format-1 runs read what Pillow gives, and go on doing so."""
    return like is None or "range" in like or data.range is not None


def unreadable_rows(paths: Sequence[Sample], data: Data, like: Spec | None = None, quiet: bool = False) -> np.ndarray:
    read = stored.read if _reads_whole(like, data) else partial(decode.decode, channels=3)

    def fails(path: Sample) -> bool:
        try:
            read(path, shortest=1)
        except stored.BadImage as error:
            if not quiet:
                log.warning("Skipped: %s", str(error).splitlines()[0])
            return True
        return False

    bad = np.flatnonzero(np.fromiter(each_file(fails, paths, data), bool))
    if not quiet:
        log.warning("data.bad_files=skip left out %d of %d files.", len(bad), len(paths))
    return bad


def unreadable(paths: list[str], data: Data, like: Spec | None = None, quiet: bool = False) -> set[str]:
    return {paths[row] for row in unreadable_rows(paths, data, like, quiet)}


def stays_resident(data: Data, spec: Spec, count: int, side: int, alike: bool) -> bool:
    if data.stream is False and not alike:
        raise MocoError("data.stream=false needs square images that are all of one size.")
    needed = count * spec["channels"] * side**2 * (4 if spec.get("range") else 1)
    small = max(side, spec["size"]) <= SMALL and needed <= _RESIDENT_BYTES
    return alike and (small if data.stream is None else not data.stream)


def streamed(files: StandIns | Rows, spec: Spec, config: Config, device: torch.device, new: bool) -> Streamed:
    """A run without a `decoded_side`, as all of format 1 are, goes on with the pixels that it began with."""
    if new:
        side = {} if spec["range"] else {"decoded_side": decode.needed_side(config.augment, spec["size"])}
        spec = for_photographs(spec, config.data) | side
    augmenter = Augmenter(config.augment, spec, device)
    if "decoded_side" in spec and not spec["range"]:
        return Photographs(files, augmenter, config.data)
    return Streamed(files, augmenter, config.data.workers)


def _load_alike(files: StandIns, spec: Spec, side: int) -> np.ndarray | None:
    """All the images, or None on meeting one of another size. Threads would only slow down files this small."""
    pixels = np.empty((len(files.paths), spec["channels"], side, side), np.float32 if spec.get("range") else np.uint8)
    for row in range(len(pixels)):
        image = files.read(partial(decode.decode, channels=spec["channels"], spec=spec), row)
        if image.size != (side, side):
            return None
        pixels[row] = decode.as_array(image)
    return pixels


def _wants_rgb(config: Config) -> bool:
    """Whether grey images must be repeated into three bands."""
    if config.data.rgb or config.data.mean:  # which starting weights bring
        return config.data.rgb or len(config.data.mean or ()) == 3
    part = find("model.backbone", config.model.backbone)
    fixed = part and part.foreign and not {"channels", "spec"} & {parameter.name for parameter in part.wants()}
    return bool(config.model.weights or config.model.pretrained or config.views_part.foreign or fixed)


def _new_spec(survey: Survey, config: Config, size: int, moments: Moments) -> Spec:
    data, model, bands = config.data, config.model, survey.band_count()
    channels = 3 if bands == 1 and _wants_rgb(config) else bands
    if data.mean and len(data.mean) != channels:
        if model.weights:
            raise MocoError(
                f"The images have {counted(bands, 'band')}, and model.weights or data.mean is for {len(data.mean)}. "
                "Start from weights with the same bands, or from published ones (model.pretrained=true)."
            )
        if model.pretrained and len(data.mean) == 3:
            log.warning("The weights are for RGB: timm repeats their first layer over the %d bands.", bands)
            data = data.model_copy(update={"mean": None, "std": None})
    spec = survey.with_range(image_spec(data, channels, size, moments if channels == 3 else ([0] * bands, [1] * bands)))
    # A photograph's moments would leave little contrast where a few bright pixels set the range.
    if not data.mean and (channels != 3 or survey.deep[survey.training].all()):
        log.info("The mean and deviation of %s are measured on the training images.", counted(channels, "band"))
        return spec | survey.moments(spec)
    return spec


def hold_images(
    paths: Sequence[Sample],
    config: Config,
    device: torch.device,
    like: Spec | None,
    moments: Moments = IMAGENET,
    training: Sequence[int] = (),
    groups: np.ndarray | None = None,
) -> tuple[Images, Spec]:
    """These samples, resident or streamed, and the description of their views. `like` imposes a trained encoder's.

    `training` are the rows that are trained on. They alone decide the bands, the range and the moments.
    `groups` are the classes, where folders do not tell them.
    """
    data, whole = config.data, _reads_whole(like, config.data)
    files = StandIns(paths, training if data.bad_files == "skip" else (), groups)

    def shape_of(path: Sample) -> tuple[tuple[int, int], int]:
        with stored.opened(path, whole) as file:
            return file.size, file.bands

    sizes, bands = zip(*(files.read(shape_of, row) for row in subset(len(paths), _PROBED)))
    side = int(np.median([min(size) for size in sizes]))
    spec = like or _new_spec(Survey.of(files, training, data), config, min(224, max(8, side)), moments)
    if like and whole:
        spec = Survey.of(files, training, data).with_range(like | {"range": data.range or like.get("range")})
    if spec["channels"] == 1 and 3 in bands:
        log.warning("The encoder reads one band, so colour images are made grey.")
    if len(training) and spec["channels"] != 3 and (idle := needing_rgb(config.augment)):
        log.info("Left out %s: they need RGB, and the views have %s.", idle, counted(spec["channels"], "band"))
    if stays_resident(data, spec, len(paths), side, alike=set(sizes) == {(side, side)}):
        if (pixels := _load_alike(files, spec, side)) is not None:
            return Resident(pixels, Augmenter(config.augment, spec, device)), spec
        stays_resident(data, spec, len(paths), side, alike=False)  # which data.stream=false refuses
    images = streamed(files, spec, config, device, new=not like)
    return images, images.augmenter.spec
