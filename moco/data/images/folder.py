"""A user's own image folder."""

import os
from typing import Any

import numpy as np
import torch

from moco.config.schema import Config
from moco.data.images import decode
from moco.data.images.hold import Moments, hold_images, unreadable
from moco.data.images.source import ImageSource
from moco.data.images.stores import IMAGENET
from moco.data.listing import list_folder, split_rows
from moco.data.source import Source, fingerprint
from moco.errors import MocoError


def open_folder(
    config: Config, device: torch.device, like: dict[str, Any] | None = None, moments: Moments = IMAGENET
) -> Source:
    data = config.data
    listing = list_folder(data, decode.SUFFIXES)
    if data.bad_files == "skip":
        listing = listing.without(unreadable(listing.paths, data))
        if not listing.training:
            raise MocoError(f"data.root: none of the images in {data.root} can be read.")
    train, held_out = split_rows(listing, data)
    used = train if held_out is None else np.concatenate([train, held_out])
    paths = [listing.paths[row] for row in used]
    images, spec = hold_images(paths, config, device, like, moments)
    names = [path[len(data.root or "") :].lstrip(os.sep) for path in paths[: len(train)]]
    return ImageSource(
        images,
        spec,
        np.arange(len(train)),
        None if held_out is None else np.arange(len(train), len(used)),
        None if listing.labels is None else listing.labels[used],
        listing.classes,
        fingerprint(names),
    )
