"""`moco preview`: everything that training would do first, with nothing kept but a picture."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from moco.config.parse import amend
from moco.config.schema import Config
from moco.data.draws import subset
from moco.data.notices import counted, some
from moco.data.source import PADDING, Source
from moco.data.spec import IdSpec, ImageSpec, InputSpec, SeriesSpec, TextSpec
from moco.distributed.job import Job
from moco.errors import MocoError
from moco.evaluation.colour import colour_accuracy
from moco.runs import shortcut
from moco.runs.budget import decide_alone
from moco.runs.build import build_trainer
from moco.runs.sheets.sheet import drawn
from moco.runs.sheets.views import first_views, views_sheet
from moco.system.device import choose_device, device_name
from moco.system.files import atomic
from moco.system.printing import duration
from moco.training.step import Learner
from moco.training.timing import time_steps

log = logging.getLogger("moco")
_PROBED = 64  # samples whose sizes and values are looked at
_TIMED_SECONDS = 3


def _splits(source: Source) -> str:
    trained = f"{counted(source.size, 'sample')} to train on"
    if not (splits := source.splits):
        return trained
    read, unit = len(splits.inventory.digests), splits.inventory.unit or "file"
    parts = {
        "for training": len(splits.train),
        f"in the {splits.split} split": len(splits.scored),
        "held out and not scored": len(splits.validation) + len(splits.test) - len(splits.scored),
        "unreadable": len(splits.table.skipped),
    }
    parts["not used"] = read - sum(parts.values())
    shares = ", ".join(f"{count:,} {use}" for use, count in parts.items() if count > 0)
    if source.size != len(splits.train):  # as where a recording gives many windows
        shares += f"; {trained}"
    return f"{counted(read, unit)}: {shares}"


def _classes(source: Source) -> str:
    if source.labels is None:
        return f"{len(source.classes):,}, though not all training samples have one" if source.classes else "no labels"
    labels, counts = np.unique(source.labels, return_counts=True)
    names = [f"{source.classes[label] if source.classes else label} {count:,}" for label, count in zip(labels, counts)]
    span = " to ".join(dict.fromkeys([f"{counts.min():,}", f"{counts.max():,}"]))
    return f"{len(labels):,}, with {span} training samples each: {some(names, 12)}"


def _images(source: Source, spec: ImageSpec) -> str:
    view = f"views of {spec.size} × {spec.size} pixels in {counted(spec.channels, 'band')}"
    if not (sizes := sorted(source.image_sizes(subset(source.size, _PROBED)), key=math.prod)):
        return view
    span = " to ".join(dict.fromkeys(f"{width} × {height}" for width, height in (sizes[0], sizes[-1])))
    black, white = spec.range or (0, 255)
    return f"{span} (of {len(sizes)} looked at), from black at {black:g} to white at {white:g}; {view}"


def _input(source: Source, spec: InputSpec, batch: Tensor, view: int) -> Iterator[tuple[str, str]]:
    if isinstance(spec, IdSpec):
        yield "Items" if view else "Users", f"{len(spec.names):,}"
    elif isinstance(spec, TextSpec):
        lengths = (batch[..., 1] != PADDING).sum(1)
        span = f"{lengths.min()} to {lengths.max()} tokens, median {lengths.median()}"
        yield f"View {view + 1}", f"{span} (of {len(batch)} looked at); cut at {spec.max_tokens}"
    elif isinstance(spec, ImageSpec | SeriesSpec):
        if isinstance(spec, ImageSpec):
            yield "Images", _images(source, spec)
        else:
            yield "Windows", f"{spec.window} readings of {counted(spec.channels, 'channel')}"
        moments = (f"{name} {some([f'{value:.3g}' for value in getattr(spec, name)])}" for name in ("mean", "std"))
        yield "Scaled by", "; ".join(moments)
        yield (
            "Values",
            f"{batch.min():.2f} to {batch.max():.2f} in the views, mean {batch.mean():.2f}, std {batch.std():.2f}",
        )


def _facts(learner: Learner) -> Iterator[tuple[str, str]]:
    source = learner.planner.source
    yield "Data", _splits(source)
    yield "Classes", _classes(source)
    for view, batch in first_views(learner, _PROBED)[1].items():
        spec = source.inputs[-1 if view else 0]
        if view < len(source.inputs) or spec.kind == "text":
            yield from _input(source, spec, batch, view)


def _say(title: str, fact: str) -> None:
    log.info("%-10s %s", title, fact)


def preview(config: Config, out: Path, timed: bool = True) -> None:
    if not timed and "train.steps" in config.open_settings:
        raise MocoError("train.minutes is turned into steps by timing some. Leave out --no-timing.")
    config, _, source = decide_alone(config if timed else amend(config, {"data.cache": "none"}))
    device = choose_device(config.train.device)
    trainer = build_trainer(config, device, Job(), source=source)
    order = trainer.order
    epoch = order.stages[0].steps_per_epoch
    for title, fact in list(_facts(trainer.learner)):
        _say(title, fact)
    by_colour = colour_accuracy(source, shortcut.IMAGES)
    if by_colour is not None:
        among = min(source.size, shortcut.IMAGES)
        _say("Colour", f"alone finds the positive among {among:,} images for {by_colour:.0f}% of queries")
    if too_easy := shortcut.too_easy(config, by_colour, source.size, source.inputs[0].shape):
        log.warning("%s", too_easy)
    _say("Steps", f"{epoch:,} an epoch and {order.steps:,} in all, of {order.batch_size:,} samples")
    picture = drawn(views_sheet(config, trainer.learner))
    with atomic(out) as file:
        picture.save(file, "PNG")
    log.info("Wrote %s", out)
    if timed:
        log.info("Timing a few steps on %s in %s.", device_name(device), config.train.precision)
        seconds = time_steps(trainer, _TIMED_SECONDS, config.staleness.every).of_run(order.steps)
        times = f"about {duration(seconds * epoch / order.steps)} an epoch and {duration(seconds)} in all"
        _say("Time", f"{times}, without evaluation")
