"""A user's own images: a folder of files, or a container."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from moco.config.schema import Config
from moco.data.census import SPLITS, Contents
from moco.data.containers.finding import find_container
from moco.data.content import numbered
from moco.data.format_one import splits_by_content
from moco.data.holdout import Samples, divide
from moco.data.readers import decode
from moco.data.readers.listing import list_folder
from moco.data.source import Source, fingerprint
from moco.data.sources.contained import open_container
from moco.data.sources.hold import Moments, hold_images
from moco.data.sources.images import ImageSource
from moco.data.sources.lost import usable_files
from moco.data.sources.stores import IMAGENET
from moco.errors import MocoError


def open_folder(
    config: Config, device: torch.device, like: dict[str, Any] | None = None, moments: Moments = IMAGENET
) -> Source:
    data, by_content = config.data, splits_by_content(like)
    root = Path(data.root or "")
    if container := find_container(root, config):
        return open_container(container, config, device, like, moments)
    if root.is_file():
        raise MocoError(
            f"data.root: {root} is not a folder, nor a .parquet, .tar, .npy, .npz, .csv, .tsv or .jsonl file. "
            "If it is another archive, unpack it."
        )
    files = usable_files(list_folder(data, decode.SUFFIXES), config, like)
    listing, contents = files.listing, Contents.single(files.keys, files.listing.paths)
    declared = np.where([path in files.skipped for path in listing.paths], -1, listing.declared)
    if lost := set(listing.declared.tolist()) - set(declared.tolist()):
        raise MocoError(f"data.root: none of the {SPLITS[min(lost)]} images in {data.root} can be read.")
    samples = Samples(files.inventory, contents, declared, listing.labels)
    census = divide(samples, data, by_content, draw_validation=listing.labels is not None)
    count, used = len(census.train), np.concatenate([census.train, census.scored])
    paths = [listing.paths[row] for row in used]
    images, spec = hold_images(paths, config, device, like, moments, range(count))
    source = ImageSource(
        images,
        spec,
        np.arange(count),
        np.arange(count, len(used)) if len(census.scored) else None,
        None if listing.labels is None else listing.labels[used],
        listing.classes,
        fingerprint([path[len(data.root or "") :].lstrip(os.sep) for path in paths[:count]]),
    )
    source.census = replace(census, skipped=np.flatnonzero(declared < 0).tolist())
    source.content = numbered(contents.keys[census.train]) if by_content else None
    return source
