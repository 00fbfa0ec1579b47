"""Images as a source: a user's files or data sets, or a public set."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.config.registry import find
from moco.config.schema import Augment, Config, Data
from moco.data.content import numbered
from moco.data.images import decode, formats
from moco.data.images.held import Images, Resident, Streamed
from moco.data.images.survey import ImageFiles, Survey, each_row
from moco.data.known import Fields, Known
from moco.data.notices import counted, some
from moco.data.readers import public
from moco.data.readers.files import index_files, samples_of
from moco.data.readers.images import FEW_LOST, SHARE_LOST, read_images, refuse_masks
from moco.data.source import Draws, Items, Seeds, Source
from moco.data.spec import IMAGENET, SMALL, ImageSpec, usual_centre_crop
from moco.data.split import inventory_of, split
from moco.data.table import SPLITS, TRAIN, Contents, SampleTable
from moco.data.views.augment import Augmenter, needing_rgb
from moco.errors import MocoError, first_line
from moco.system.kernels import has_triton

log = logging.getLogger("moco")
_RESIDENT_BYTES = 1 << 30
_MOMENTS = {
    "digits": {"mean": [0.305], "std": [0.376]},
    "fashion-mnist": {"mean": [0.286], "std": [0.353]},
    "cifar10": {"mean": [0.4914, 0.4822, 0.4465], "std": [0.2023, 0.1994, 0.2010]},
    "cifar100": {"mean": [0.5071, 0.4865, 0.4409], "std": [0.2673, 0.2564, 0.2762]},
}


def _reading(data: Data, known: Known) -> ImageSpec:
    """Enough of a description to open a file by."""
    return known.stored(ImageSpec, data) or ImageSpec(channels=3, size=1)


def unreadable(table: SampleTable, rows: np.ndarray, data: Data, known: Known, quiet: bool = False) -> np.ndarray:
    spec, sample = _reading(data, known), samples_of(table)

    def fails(row: int) -> bool:
        try:
            with formats.opened(sample(row), spec) as file:
                image = file.read(1)
                if spec.pixels == "pillow" and not isinstance(image, np.ndarray):
                    decode.eight_bit(image, 3)
        except formats.BadImage as error:
            if not quiet:
                log.warning("Skipped: %s", first_line(error))
            return True
        return False

    return rows[np.fromiter(each_row(fails, rows, data), bool, len(rows))]


def _lost_since_the_start(table: SampleTable, data: Data, known: Known) -> np.ndarray | None:
    """None unless the only change to a stored run's data is that a few training files can no longer be read."""
    now = inventory_of(table, known).digests
    if not known.manifest or len(known.manifest.inventory.digests) != len(now):
        return None
    lost = np.flatnonzero(now != known.manifest.inventory.digests)
    if len(lost) > max(FEW_LOST, SHARE_LOST * len(now)) or table.declared[lost].any():
        return None
    return lost if len(unreadable(table, lost, data, known, quiet=True)) == len(lost) else None


def with_keys(table: SampleTable) -> SampleTable:
    """Files of their own are looked at here; packed images were when their container was indexed."""
    if table.paths is not None:
        index = index_files(table.base, table.paths.tolist())
        table = table.with_cells(**dict(zip(index.column_names, index.columns)))
    keys = table.cells["key"].to_numpy()
    return replace(table, digests=keys, contents=Contents.one_each(keys))


def require_files(table: SampleTable, rows: np.ndarray) -> None:
    if table.paths is not None and len(missing := rows[table.cells["state"].to_numpy()[rows] == 0]):
        path = table.paths[missing[0]]
        if table.unit and not os.path.isfile(path):
            raise table.error(
                missing[0], f"the image {path} does not exist. Paths start from the table's folder. See data.bad_files."
            )


def skipping_bad_files(table: SampleTable, data: Data, known: Known) -> SampleTable:
    """A run resumes with the training samples that it began with. Any that fail later get a stand-in."""
    lost = _lost_since_the_start(table, data, known)
    checked = table.declared >= TRAIN if lost is None else table.declared > TRAIN
    skipped = unreadable(table, np.flatnonzero(checked), data, known, quiet=lost is not None)
    if lost is not None and known.manifest:
        skipped = np.union1d(skipped, np.array(known.manifest.skipped, np.int64))
        table = replace(table, lost=lost)
        if len(lost):
            names = some([table.name(row) for row in lost])
            log.warning("Resuming without %s lost since the run began: %s.", counted(len(lost), "file"), names)
    log.warning("data.bad_files=skip left out %d of %d files.", len(skipped), len(table))
    if gone := set(table.declared[skipped].tolist()) - set(np.delete(table.declared, skipped).tolist()):
        raise MocoError(f"data.root: none of the {SPLITS[min(gone)]} images in {data.root} can be read.")
    return replace(table, skipped=skipped)


def _identify(table: SampleTable, data: Data, known: Known) -> SampleTable:
    if not table.unit and table.paths is not None and known.rules.checks_files and not data.files:
        refuse_masks(table.base, table.paths)
    sizes = np.bincount(table.declared[table.declared >= 0])
    classes = [] if table.labels is None else [table.classes[label] for label in np.setdiff1d(table.labels, [-1])]
    log.info(
        "Images: %s, %s.",
        ", ".join(f"{count:,} {name}" for name, count in zip(SPLITS, sizes) if count),
        f"in {len(classes):,} classes ({some(classes)})" if classes else "without labels",
    )
    table = with_keys(table)
    if data.bad_files == "skip":
        return skipping_bad_files(table, data, known)
    require_files(table, np.flatnonzero(table.declared >= 0))
    return table


def _wants_rgb(given: Fields, table: SampleTable, config: Config) -> bool:
    """Whether grey images are repeated into three bands."""
    if config.data.rgb or "mean" in given:  # which starting weights bring
        return config.data.rgb or len(given["mean"]) == 3
    if table.unit in ("image", "item"):  # code that was written for a data set expects its own bands
        return False
    part = find("model.backbone", config.model.backbone)
    fixed = part and part.foreign and not {"channels", "spec"} & {parameter.name for parameter in part.wants()}
    return bool(config.model.weights or config.model.pretrained or config.views_part.foreign or fixed)


def _measured(given: Fields, survey: Survey, config: Config) -> ImageSpec:
    table, bands = survey.files.table, survey.band_count()
    channels = 3 if bands == 1 and _wants_rgb(given, table, config) else bands
    if "mean" in given and len(given["mean"]) == 1 and channels == 3 and bands == 1:
        given = given | {name: 3 * given[name] for name in ("mean", "std")}
    if "mean" in given and not len(given["mean"]) == len(given["std"]) == channels:
        if config.model.weights:
            raise MocoError(
                f"The images have {counted(bands, 'band')}, and model.weights or data.mean is for "
                f"{len(given['mean'])}. Start from weights with the same bands, or from published ones "
                "(model.pretrained=true)."
            )
        if not config.model.pretrained or len(given["mean"]) != 3:
            raise MocoError(f"data.mean and data.std need {channels} values each, one for each channel.")
        log.warning("The weights are for RGB: timm repeats their first layer over the %d bands.", bands)
        given = {name: value for name, value in given.items() if name not in ("mean", "std")}
    published = _MOMENTS.get(config.data.name, {})
    usual = published if len(published.get("mean", ())) == channels else IMAGENET if channels == 3 else {}
    size = min(224, max(16 if table.unit == "image" else 8, survey.side))
    defaults: Fields = {"channels": channels, "size": size, "bits": survey.bits, **usual}
    spec = survey.with_range(ImageSpec(**defaults | given))
    # A photograph's moments would leave little contrast where a few bright pixels set the range.
    if "mean" not in given and (not usual or survey.all_deep):
        log.info("The mean and deviation of %s are measured on the training images.", counted(channels, "band"))
        return replace(spec, **survey.moments(spec))
    return spec


def _load_alike(files: ImageFiles, spec: ImageSpec, side: int) -> np.ndarray | None:
    """All the images, or None on meeting one of another size. Threads would only slow down files this small."""
    table = files.table
    pixels = np.empty((len(table), spec.channels, side, side), np.float32 if spec.range else np.uint8)
    waiting = np.ones(len(table), bool)
    for index, file in enumerate(table.files):  # an array of bytes needs no decoding
        shapes = {(bands, side, side) for bands in {1, 3} if bands <= spec.channels <= 3 and spec.channels != 2}
        if file.pixels is not None and file.pixels.dtype == np.uint8 and file.pixels.shape[1:] in shapes:
            own = table.file == index
            pixels[own], waiting[own] = file.pixels[table.number[own]], False
    for row in np.flatnonzero(waiting).tolist():
        image = files.read(partial(decode.decode, spec=spec), row)
        if image.size != (side, side):
            return None
        pixels[row] = decode.as_array(image)
    return pixels


def _resident_pixels(survey: Survey, spec: ImageSpec, stream: bool | None) -> np.ndarray | None:
    side, count = survey.side, len(survey.files.table)
    small = (
        max(side, spec.size) <= SMALL and count * spec.channels * side**2 * (4 if spec.range else 1) <= _RESIDENT_BYTES
    )
    if stream or (stream is None and not small):
        return None
    pixels = _load_alike(survey.files, spec, side) if {size for size, _ in survey.probed} == {(side, side)} else None
    if pixels is None and stream is False:
        raise MocoError("data.stream=false needs square images that are all of one size.")
    return pixels


def _streamed(files: ImageFiles, augmenter: Augmenter, data: Data) -> Streamed:
    images = Streamed(files, augmenter, data)
    if images.bytewise and has_triton(augmenter.device):
        from moco.data.images import gpu

        if gpu.crops_there(augmenter):
            return gpu.OnGpu(files, augmenter, data)
    return images


def hold_images(table: SampleTable, training: np.ndarray, config: Config, device: torch.device, known: Known) -> Images:
    """`training` are the rows that are trained on. They alone decide the bands, the range and the moments."""
    data, files = config.data, ImageFiles(table, training, config.data)
    survey, pixels, stream = Survey(files, _reading(data, known)), None, data.stream
    if table.unit == "image":  # a public set is in memory anyway, and a run that began there stays there
        stream = bool(stream and (not known.inputs or _reading(data, known).decoded_side))

    def measure(given: Fields) -> ImageSpec:
        nonlocal pixels
        spec = _measured(given, survey, config)
        if (pixels := _resident_pixels(survey, spec, stream)) is not None:
            return spec
        side = None if spec.range else decode.needed_side(config.augment, spec.size)
        return replace(spec, decoded_side=side, centre_crop=given.get("centre_crop", usual_centre_crop(spec.size)))

    spec = known.resolve(ImageSpec, data, measure=measure)
    if known.inputs:
        spec = survey.with_range(spec)
        pixels = _resident_pixels(survey, spec, stream)
    if spec.channels == 1 and any(bands == 3 for _, bands in survey.probed):
        log.warning("The encoder reads one band, so colour images are made grey.")
    if len(training) and spec.channels != 3 and (idle := needing_rgb(config.augment)):
        log.info("Left out %s: they need RGB, and the views have %s.", idle, counted(spec.channels, "band"))
    augmenter = Augmenter(config.augment, spec, device)
    return _streamed(files, augmenter, data) if pixels is None else Resident(pixels, augmenter)


class ImageSource(Source):
    """`images` holds the training rows, and then the scored ones."""

    def __init__(self, table: SampleTable, config: Config, device: torch.device, known: Known) -> None:
        self.splits = splits = split(table, partial(_identify, data=config.data, known=known), config.data, known)
        self.size = len(splits.train)
        used = splits.table.take(np.concatenate([splits.train, splits.scored]))
        self.images = hold_images(used, np.arange(self.size), config, device, known)
        self.inputs, self.resident = [self.images.augmenter.spec], self.images.resident
        if known.rules.by_content:
            self.content = numbered(splits.table.contents.keys[splits.train])
        everything = Items(len(used), self.images.plain, labels=used.labels)
        self.set_classes(splits, *(everything.take(rows) for rows in np.split(np.arange(len(used)), [self.size])))

    def set_augment(self, augment: Augment, data: Data) -> None:
        """For a new run, as if the source had been opened with these views."""
        images, spec = self.images, self.images.augmenter.spec
        if augment == images.augmenter.augment:
            return
        if spec.decoded_side:
            spec = replace(spec, decoded_side=decode.needed_side(augment, spec.size))
        augmenter = Augmenter(augment, spec, images.augmenter.device)
        if isinstance(images, Streamed):
            self.images = _streamed(images.files, augmenter, data)
        else:
            images.augmenter = augmenter
        self.inputs = [spec]
        self.known = replace(self.known, inputs=self.inputs)

    def views(self, ids: np.ndarray, seeds: Seeds) -> list[Tensor]:
        return self.images.request(ids, seeds)()

    def expect(self, reads: int) -> None:
        self.images.expect(np.arange(self.size), reads)

    def request(self, ids: np.ndarray, seeds: Seeds) -> Callable[[], list[Tensor]]:
        return self.images.fetch(ids, seeds)

    def draw(self, ids: np.ndarray, seeds: np.ndarray, view: int) -> Draws:
        return self.images.draw(ids, seeds, view)

    def make(self, fetched: Any, draws: Draws, view: int) -> Tensor:
        return self.images.make(fetched, draws, view)

    def samples(self, view: int = 0) -> Items:
        return Items(self.size, self.images.plain, view, self.labels)

    def image_sizes(self, ids: np.ndarray) -> list[tuple[int, int]]:
        return list(map(self.images.size, ids.tolist()))


def open_folder(config: Config, device: torch.device, known: Known) -> Source:
    return ImageSource(read_images(Path(config.data.root or ""), config, known), config, device, known)


def open_digits(config: Config, device: torch.device, known: Known) -> Source:
    return ImageSource(public.read_digits(), config, device, known)


def open_fashion(config: Config, device: torch.device, known: Known) -> Source:
    return ImageSource(public.read_fashion(config.data.root), config, device, known)


def open_cifar(config: Config, device: torch.device, known: Known) -> Source:
    if config.data.root and Path(config.data.root, "train").is_dir():
        return open_folder(config, device, known)
    return ImageSource(public.read_cifar(config.data.name, config.data.root), config, device, known)
