"""From settings to a source: ours, or a user's data sets, views or source, each checked before it is trained on."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image

from moco.config.rules import label_user
from moco.config.schema import Config
from moco.data import earlier
from moco.data.content import fingerprint
from moco.data.draws import hashed
from moco.data.images.held import Transformed
from moco.data.known import Known
from moco.data.readers.datasets import read_datasets
from moco.data.source import Classification, Source
from moco.data.sources.images import ImageSource
from moco.data.spec import ImageSpec, InputSpec, TextSpec, spec_from
from moco.data.views.transforms import Transform
from moco.errors import MocoError
from moco.runs import record
from moco.runs.inherited import from_weights
from moco.system.seeding import not_repeating, seeded


def _transform(config: Config, size: int | None) -> Transform:
    part = config.views_part
    return Transform(part.load()(**config.arguments(part, SimpleNamespace(size=size))), str(part))


def _fitted_to_views(config: Config, known: Known) -> Config:
    """Evaluation must see images as foreign views make them: at their size, and under their normalisation."""
    data = config.data
    changes: dict[str, Any] = {}
    transform = _transform(config, data.size or 32)
    if moments := transform.moments:
        asked = {"mean": data.mean, "std": data.std} if data.mean else known.from_weights(ImageSpec, 0, {})
        if "mean" in asked and not np.allclose([asked["mean"], asked["std"]], moments, atol=1e-3):  # type: ignore[arg-type]
            raise MocoError(
                f"{transform.name} normalises by {moments}, but data.mean or the starting weights say {asked['mean']}."
            )
        changes |= {"mean": list(moments[0]), "std": list(moments[1])}
    if data.size is None and "size" not in [parameter.name for parameter in config.views_part.wants()]:
        grey = config.data_part.traits.grey or (moments and len(moments[0]) == 1)
        with seeded(0):
            sides = {transform(Image.new("L" if grey else "RGB", (side, side)), 0).shape[-1] for side in (256, 320)}
        if len(sides) == 1:  # or else it keeps the images' own
            changes["size"] = sides.pop()
    return config.model_copy(update={"data": data.model_copy(update=changes)})


def _check_source(source: Source, name: str) -> None:
    ids = np.arange(min(4, source.size))
    seeds = {view: hashed(view, ids) for view in range(source.view_count)}
    together, alone = source.views(ids, seeds), source.views(ids[-1:], {view: row[-1:] for view, row in seeds.items()})
    if len(together) != len(seeds):
        raise MocoError(f"{name} was asked for {len(seeds)} views, and gave {len(together)}.")
    for view, (batch, last) in enumerate(zip(together, alone)):
        spec = source.inputs[-1 if view else 0]
        wanted = (len(ids), *spec.shape)
        if not isinstance(batch, torch.Tensor) or (spec.kind != "text" and batch.shape != wanted):
            raise MocoError(f"{name} gave a view of shape {tuple(np.shape(batch))}; its `inputs` say {wanted}.")
        if not torch.allclose(batch[-1:], last, atol=1e-5):
            raise MocoError(f"{not_repeating(name)} A source is not seeded: each row follows from its own id and seed.")


def _adopt(source: Source, name: str, config: Config, known: Known) -> None:
    """A user's source describes its inputs in dicts."""
    if absent := [field for field in ("size", "inputs", "fingerprint") if not hasattr(source, field)]:
        raise MocoError(f"{name} must set {' and '.join(absent)}.")

    def adopted(side: int, given: Any) -> InputSpec:
        given = given.as_dict() if isinstance(given, InputSpec) else dict(given)
        if known.inputs:
            return spec_from(known.inputs[min(side, len(known.inputs) - 1)].as_dict() | given)
        return spec_from(known.from_weights(TextSpec, side, given) | given if given.get("kind") == "text" else given)

    source.inputs = [adopted(side, given) for side, given in enumerate(source.inputs)]
    _check_source(source, name)


def _open(config: Config, device: torch.device, known: Known) -> Source:
    part = config.data_part
    if part.kind == "dataset":
        offered = SimpleNamespace(root=config.data.root and Path(config.data.root))
        of_split = partial(part.load(), **config.arguments(part, offered, given=1))
        return ImageSource(read_datasets(of_split, str(part), config), config, device, known)
    like = known.inputs[0].as_dict() if known.inputs else None
    source = part.load()(
        **config.arguments(part, SimpleNamespace(config=config, device=device, like=like, known=known))
    )
    if part.foreign:
        _adopt(source, str(part), config, known)
    return source


def build_source(config: Config, device: torch.device, known: Known | None = None, views: bool = True) -> Source:
    """`known` is a trained encoder's: the data must then follow its inputs, and is divided by its rules.

    Without `views`, foreign ones are neither needed nor used.
    """
    known, foreign = known or Known(trains=True), views and config.views_part.foreign
    if not known.inputs:
        known = replace(known, from_weights=partial(from_weights, config))
    if foreign and not known.inputs:
        config = _fitted_to_views(config, known)
    source = _open(known.rules.applied(config), device, known)
    if source.splits and known.rules.by_content:
        source.fingerprint = fingerprint(source.splits.train.astype(np.int64), source.size)
    elif source.splits:
        source.fingerprint = earlier.training_fingerprint(config.data.name, source)
    source.known = known = replace(known, inputs=source.inputs, training=source.fingerprint)
    if known.fingerprint is None and known.rules.by_content:
        source.known = replace(known, fingerprint=record.data_fingerprint(source))
    if foreign:
        if not isinstance(source, ImageSource):
            raise MocoError(
                f"augment.views={config.augment.views} is for plain images, which {config.data_part} is not."
            )
        transform = _transform(config, source.images.augmenter.size)
        source.images, source.resident = Transformed(source.images, transform, config.data.workers), False
    return source


def training_source(config: Config, device: torch.device, saved: dict[str, Any] | None = None) -> Source:
    """The data of a new run, or of the one whose checkpoint is `saved`, if it is fit to train on."""
    folder = Path(config.out or "")
    known = replace(Known.from_saved(saved, folder), trains=True) if saved else None
    source = build_source(config, device, known)
    if known:
        record.require_same_data(folder, known, source)
    elif config.eval.metrics:
        record.require_unseen(config.model.weights, source)
    if (config.uses_labels or config.continual.tasks) and source.labels is None:
        raise MocoError(
            f"{label_user(config)} needs labels for all training samples, and {config.data.root or config.data.name} "
            "has none, or only some (see docs/data.md)."
        )
    if config.continual.tasks and isinstance(source.benchmark, Classification) and source.benchmark.unseen:
        raise MocoError("continual.tasks scores the classes that were trained on, and the held-out classes are others.")
    return source
