"""A user's own images: a folder of files, or a container."""

import os
from pathlib import Path
from typing import Any

import torch

from moco.config.schema import Config
from moco.data.census import Contents
from moco.data.containers.finding import find_container
from moco.data.format_one import splits_by_content
from moco.data.holdout import Samples
from moco.data.readers import decode
from moco.data.readers.listing import list_folder
from moco.data.source import Source
from moco.data.sources.contained import open_container
from moco.data.sources.divided import source_of
from moco.data.sources.hold import Moments, hold_images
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
    return source_of(
        Samples(files.inventory, contents, listing.declared, listing.labels),
        listing.classes,
        data,
        lambda used, training: hold_images(
            [listing.paths[row] for row in used], config, device, like, moments, training
        )[0],
        lambda rows: [listing.paths[row][len(data.root or "") :].lstrip(os.sep) for row in rows],
        [row for row, path in enumerate(listing.paths) if path in files.skipped],
        by_content,
    )
