"""From settings to a source: ours, or a user's data sets, views or source, each checked before it is trained on."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image

from moco.config.schema import Config
from moco.data.draws import hashed
from moco.data.ledger import open_source
from moco.data.source import Source, Spec
from moco.data.sources.datasets import open_datasets
from moco.data.sources.images import ImageSource
from moco.data.sources.transformed import Transformed
from moco.data.views.transforms import Transform
from moco.errors import MocoError
from moco.models.backbones import blank_input
from moco.runs.inherited import with_pooling, with_preprocessing
from moco.runs.prefixes import with_prefixes
from moco.system.seeding import not_repeating, seeded


def _transform(config: Config, size: int | None) -> Transform:
    part = config.views_part
    return Transform(part.load()(**config.arguments(part, SimpleNamespace(size=size))), str(part))


def _fitted_to_views(config: Config) -> Config:
    """Evaluation must see images as foreign views make them: at their size, and under their normalisation."""
    data = config.data
    changes: dict[str, Any] = {}
    transform = _transform(config, data.size or 32)
    if moments := transform.moments:
        if data.mean and not np.allclose([data.mean, data.std], moments, atol=1e-3):  # type: ignore[arg-type]
            raise MocoError(
                f"{transform.name} normalises by {moments}, but data.mean or the starting weights say {data.mean}."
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
    if absent := [field for field in ("size", "inputs", "fingerprint") if not hasattr(source, field)]:
        raise MocoError(f"{name} must set {' and '.join(absent)}.")
    ids = np.arange(min(4, source.size))
    seeds = {view: hashed(view, ids) for view in range(source.view_count)}
    together, alone = source.views(ids, seeds), source.views(ids[-1:], {view: row[-1:] for view, row in seeds.items()})
    if len(together) != len(seeds):
        raise MocoError(f"{name} was asked for {len(seeds)} views, and gave {len(together)}.")
    for view, (batch, last) in enumerate(zip(together, alone)):
        spec = source.inputs[-1 if view else 0]
        wanted = (len(ids), *blank_input(spec).shape[1:])
        if not isinstance(batch, torch.Tensor) or (spec["kind"] != "text" and batch.shape != wanted):
            raise MocoError(f"{name} gave a view of shape {tuple(np.shape(batch))}; its `inputs` say {wanted}.")
        if not torch.allclose(batch[-1:], last, atol=1e-5):
            raise MocoError(f"{not_repeating(name)} A source is not seeded: each row follows from its own id and seed.")


def _open(config: Config, device: torch.device, like: Spec | None) -> Source:
    part = config.data_part
    if part.kind == "dataset":
        offered = SimpleNamespace(root=config.data.root and Path(config.data.root))
        return open_datasets(
            partial(part.load(), **config.arguments(part, offered, given=1)), str(part), config, device, like
        )
    source = part.load()(**config.arguments(part, SimpleNamespace(config=config, device=device, like=like)))
    if part.foreign:
        _check_source(source, str(part))
    return source


def build_source(config: Config, device: torch.device, like: Spec | None = None, views: bool = True) -> Source:
    """`like` is a trained encoder's description of its first input, which other data must then follow.

    Without `views`, foreign ones are neither needed nor used.
    """
    read, foreign = with_prefixes(with_preprocessing(config, like), like), views and config.views_part.foreign
    source = open_source(_open, _fitted_to_views(read) if foreign and like is None else read, device, like)
    source.inputs = with_pooling(config, source.inputs, like)
    if foreign:
        if not isinstance(source, ImageSource):
            raise MocoError(
                f"augment.views={config.augment.views} is for plain images, which {config.data_part} is not."
            )
        transform = _transform(config, source.inputs[0]["size"])
        source.images, source.resident = Transformed(source.images, transform, config.data.workers), False
    return source
