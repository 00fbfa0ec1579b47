"""Images with captions: the first view is the image, the second its text."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Config
from moco.data.images.hold import hold_images
from moco.data.source import Items, Retrieval, Seeds, Source, fingerprint
from moco.data.splits import choose_rows, read_splits
from moco.data.tables import Record, read_table
from moco.data.text.tokens import Tokens, text_spec


def _image_path(record: Record) -> str:
    path = record.path.parent / record["image"].replace("\\", "/")
    if not path.is_file():
        raise record.error(f"the image {path} does not exist.")
    return str(path)


class Captions(Source):
    def __init__(self, config: Config, device: torch.device, like: dict[str, Any] | None = None) -> None:
        def tokens(texts: list[str]) -> Tokens:
            return Tokens(texts, config.model.text_backbone, config.data.max_tokens, device)

        root, required = Path(config.data.root or ""), ("image", "caption")
        splits = read_splits(root, lambda path: read_table(path, config.columns, required, ("split", "label")))
        train, held_out = choose_rows(splits, config.data)
        paths, rows = np.unique([_image_path(record) for record in (*train, *held_out)], return_inverse=True)
        self._images, spec = hold_images(paths.tolist(), config, device, like)
        self._rows, self._captions = rows[: len(train)], tokens([record["caption"] for record in train])
        self.size, self.inputs = len(train), [spec, text_spec(config.data.max_tokens)]
        self.fingerprint = fingerprint([(record["image"], record["caption"]) for record in train])
        if not held_out:
            return
        # An image may have several captions, and a caption several images.
        images, first, image_of = np.unique(rows[len(train) :], return_index=True, return_inverse=True)
        texts, text_of = np.unique([record["caption"] for record in held_out], return_inverse=True)
        labels = prompts = None
        if any("label" in record for record in held_out):
            classes, labels = np.unique([held_out[row]["label"] for row in first], return_inverse=True)
            prompts = tokens([config.data.prompt.replace("{}", name) for name in classes]).items(view=1)
        self.benchmark = Retrieval(
            Items(len(images), lambda index: self._images.plain(images[index]), labels=labels),
            tokens(texts.tolist()).items(view=1),
            np.stack([image_of, text_of], 1),
            both_ways=True,
            class_names=prompts,
        )

    def request(self, ids: np.ndarray, seeds: Seeds) -> Callable[[], list[Tensor]]:
        images = self._images.request(self._rows[ids], {0: seeds[0]}) if 0 in seeds else list
        return lambda: [*images(), *(self._captions(ids) for view in seeds if view)]

    def views(self, ids: np.ndarray, seeds: Seeds) -> list[Tensor]:
        return self.request(ids, seeds)()
