"""`moco preview`: everything that training would do first, with nothing kept but a picture."""

import logging
import math
import time
from collections.abc import Iterator
from itertools import islice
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
from moco.runs.build import build_trainer, with_precision
from moco.runs.sheets.sheet import drawn
from moco.runs.sheets.views import first_views, views_sheet
from moco.system.device import choose_device, device_name, tune_process
from moco.system.files import atomic
from moco.training.step import Learner

log = logging.getLogger("moco")
_PROBED = 64  # samples whose sizes and values are looked at
_STEADY = {"staleness.every": 0, "augment.grow_from": 1, "train.head_steps": 0}  # or the first steps are untypical
_CAPTURED_BY = 16  # steps
_TIMED_SECONDS = 3  # after the first step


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


def seconds_a_step(learner: Learner) -> tuple[float, int]:
    """Of the last of ever longer rounds, and its number of steps. The earlier ones warm up, compile and capture."""
    steps = learner.planner.order.steps
    plans, taken, spent = learner.plans(range(steps)), 0, 0.0
    while True:
        count, began = min(max(1, taken), steps - taken), time.perf_counter()
        for plan in islice(plans, count):
            plan.logged = False
            learner.step(plan)
        learner.check()  # which waits for a GPU
        seconds = time.perf_counter() - began
        if taken:  # the first step is far slower than the rest
            spent += seconds
        taken += count
        warming = learner.capture.graphs is not None and taken < _CAPTURED_BY
        if taken == steps or (spent > _TIMED_SECONDS and not warming):
            return seconds / count, count


def duration(seconds: float) -> str:
    size, unit = next(pair for pair in ((3600, "h"), (60, "min"), (1, "s")) if seconds >= 2 * pair[0] or pair[0] == 1)
    return f"{float(f'{seconds / size:.2g}'):g} {unit}"


def _say(title: str, fact: str) -> None:
    log.info("%-10s %s", title, fact)


def preview(config: Config, out: Path, timed: bool = True) -> None:
    device = choose_device(config.train.device)
    config = amend(with_precision(config, device), _STEADY | ({} if timed else {"data.cache": "none"}))
    tune_process(device, config.train.precision)
    learner = build_trainer(config, device, Job()).learner
    order = learner.planner.order
    epoch = order.stages[0].steps_per_epoch
    for title, fact in list(_facts(learner)):
        _say(title, fact)
    _say("Steps", f"{epoch:,} an epoch and {order.steps:,} in all, of {order.batch_size:,} samples")
    picture = drawn(views_sheet(config, learner))
    with atomic(out) as file:
        picture.save(file, "PNG")
    log.info("Wrote %s", out)
    if timed:
        log.info("Timing a few steps on %s in %s.", device_name(device), config.train.precision)
        try:
            seconds, count = seconds_a_step(learner)
        finally:
            learner.capture.release()
        times = f"about {duration(seconds * epoch)} an epoch and {duration(seconds * order.steps)} in all"
        _say("Time", f"{times}, without evaluation (from {counted(count, 'step')})")
