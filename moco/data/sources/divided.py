"""From a user's images, wherever they are kept, to a source: the split, and all that follows from it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from moco.config.schema import Data
from moco.data.census import SPLITS
from moco.data.content import numbered
from moco.data.holdout import Samples, divide
from moco.data.source import Source, fingerprint
from moco.data.sources.images import ImageSource
from moco.data.sources.stores import Images
from moco.errors import MocoError


def source_of(
    samples: Samples,
    classes: list[str],
    data: Data,
    hold: Callable[[np.ndarray, range], Images],
    identify: Callable[[np.ndarray], Any],
    skipped: Sequence[int] = (),
    by_content: bool = True,
) -> Source:
    """`hold` gets the rows in use, and the places among them that are trained on.

    `identify` gives what the training rows are known by on resuming. `skipped` rows cannot be read.
    """
    declared, labels = samples.declared.copy(), samples.labels
    declared[list(skipped)] = -1
    if lost := set(np.unique(samples.declared).tolist()) - {-1, *np.unique(declared).tolist()}:
        raise MocoError(f"data.root: none of the {SPLITS[min(lost)]} images in {data.root} can be read.")
    census = divide(replace(samples, declared=declared), data, by_content, draw_validation=labels is not None)
    count, used = len(census.train), np.concatenate([census.train, census.scored])
    images = hold(used, range(count))
    source = ImageSource(
        images,
        images.augmenter.spec,
        np.arange(count),
        np.arange(count, len(used)) if len(census.scored) else None,
        None if labels is None else labels[used],
        classes,
        fingerprint(identify(census.train)),
    )
    source.census = replace(census, skipped=list(skipped))
    source.content = numbered(census.contents.keys[census.train]) if by_content else None
    return source
