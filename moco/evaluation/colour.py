"""How often colour alone matches the two views of an image. It needs no encoder and no label."""

import numpy as np
import torch
from torch import Tensor

from moco.data.draws import hashed, subset
from moco.data.source import Source
from moco.data.sources.images import ImageSource
from moco.data.spec import ImageSpec

_AT_ONCE, _BINS, _SIDE = 128, 16, 32
_LEAST_IMAGES = 64


def _histograms(views: Tensor, spec: ImageSpec) -> Tensor:
    """(N, bands × bins): the square roots of each band's histogram, whose dot product measures their overlap."""
    stride = max(1, views.shape[-1] // _SIDE)
    views = views[..., ::stride, ::stride].float().cpu().flatten(2)  # (N, C, pixels)
    values = views * torch.tensor(spec.std)[:, None] + torch.tensor(spec.mean)[:, None]
    bins = (values * _BINS).long().clamp_(0, _BINS - 1)
    counts = torch.zeros(*bins.shape[:2], _BINS).scatter_add_(2, bins, torch.ones_like(values))
    return (counts / bins.shape[2]).sqrt().flatten(1)


def colour_accuracy(source: Source, images: int) -> float | None:
    """Percent of queries whose own key has the nearest colour histogram, among so many `images` at most.

    None unless the samples are plain images.
    """
    if not isinstance(source, ImageSource) or source.size < _LEAST_IMAGES:
        return None
    ids, spec = subset(source.size, images), source.images.augmenter.spec
    batches = (
        source.views(part, {view: hashed(view, part) for view in (0, 1)})
        for part in np.split(ids, range(_AT_ONCE, len(ids), _AT_ONCE))
    )
    queries, keys = map(torch.cat, zip(*([_histograms(view, spec) for view in views] for views in batches)))
    return 100 * float(((queries @ keys.T).argmax(1) == torch.arange(len(ids))).float().mean())
