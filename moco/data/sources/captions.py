"""Images with captions: the first view is the image, the second its text."""

import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Config
from moco.data.content import file_keys, glance_keys, numbered
from moco.data.format_one import splits_by_content
from moco.data.holdout import Samples, divide
from moco.data.readers.decode import SUFFIXES
from moco.data.readers.records import Table, distinct
from moco.data.readers.splits import contents_of, joined, read_splits
from moco.data.readers.tables import read_table
from moco.data.source import Items, Retrieval, Seeds, Source, fingerprint
from moco.data.sources.hold import hold_images
from moco.data.sources.tokens import Tokens, text_spec


def _image_files(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The paths that the rows name, each once, and which of them each row has."""
    names = zip(table.files, table.texts("image"))
    paths = [str(table.paths[file].parent / name.replace("\\", "/")) for file, name in names]
    return np.unique(np.array(paths, dtype=object), return_inverse=True)


class Captions(Source):
    def __init__(self, config: Config, device: torch.device, like: dict[str, Any] | None = None) -> None:
        def tokens(texts: list[str]) -> Tokens:
            return Tokens(texts, config.model.text_backbone, config.data.max_tokens, device)

        root, required = Path(config.data.root or ""), ("image", "caption")
        splits = read_splits(
            root,
            lambda path: read_table(path, config.columns, required, ("split", "label")),
            config.data,
            used=lambda path: path.is_dir() or path.suffix.lower() in SUFFIXES,
        )
        table, declared = joined(splits)
        files, file_of = _image_files(table)
        glances, by_content = glance_keys(files.tolist()), splits_by_content(like)
        keys = {"image": file_keys(files.tolist(), glances)[file_of], "caption": table.keys("caption")}
        contents = contents_of(table, keys, config.data, files[file_of].tolist())
        samples = Samples(table.inventory(declared, glances[file_of]), contents, declared)
        self.census = census = divide(samples, config.data, by_content)
        self.content = numbered(*(column[census.train] for column in keys.values())) if by_content else None
        train, held_out = table.take(census.train), table.take(census.scored)
        used = np.concatenate([census.train, census.scored])
        if (missing := next((row for row in used if not os.path.isfile(files[file_of[row]])), None)) is not None:
            raise table.error(missing, f"the image {files[file_of[missing]]} does not exist.")
        if by_content:  # copies of an image are one image, also among the candidates of a search
            _, first, copy_of = np.unique(keys["image"][used], return_index=True, return_inverse=True)
            file_of[used] = file_of[used][first][copy_of]
        needed, rows = np.unique(file_of[used], return_inverse=True)
        training = np.unique(rows[: len(train)]).tolist()
        self._images, spec = hold_images(files[needed].tolist(), config, device, like, training=training)
        self._rows, self._captions = rows[: len(train)], cache(partial(tokens, train.texts("caption")))
        self.size, self.inputs = len(train), [spec, text_spec(config.data.max_tokens)]
        self.fingerprint = fingerprint([(record["image"], record["caption"]) for record in train])
        if not held_out:
            return
        # An image may have several captions, and a caption several images.
        images, first, image_of = np.unique(rows[len(train) :], return_index=True, return_inverse=True)
        texts, text_of = distinct(held_out.column("caption"))
        labels = prompts = None
        if held_out.has("label"):
            classes, labels = distinct(held_out.take(first).column("label"))
            prompts = tokens([config.data.prompt.replace("{}", name) for name in classes]).items(view=1)
        self.benchmark = Retrieval(
            Items(len(images), lambda index: self._images.plain(images[index]), labels=labels),
            tokens(texts).items(view=1),
            np.stack([image_of, text_of], 1),
            both_ways=True,
            class_names=prompts,
        )

    def expect(self, reads: int) -> None:
        self._images.expect(self._rows, reads)
        self._captions()  # evaluation has no use for their tokens

    def request(self, ids: np.ndarray, seeds: Seeds) -> Callable[[], list[Tensor]]:
        images = self._images.request(self._rows[ids], {0: seeds[0]}) if 0 in seeds else list
        return lambda: [*images(), *(self._captions()(ids) for view in seeds if view)]

    def views(self, ids: np.ndarray, seeds: Seeds) -> list[Tensor]:
        return self.request(ids, seeds)()

    def samples(self, view: int = 0) -> Items:
        return super().samples(view) if view else Items(self.size, lambda ids: self._images.plain(self._rows[ids]))

    def image_sizes(self, ids: np.ndarray) -> list[tuple[int, int]]:
        return list(map(self._images.size, self._rows[ids].tolist()))
