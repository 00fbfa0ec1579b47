"""Images with captions: the first view is the image, the second its text."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Config, Data
from moco.data.content import cell_keys, numbered, unique
from moco.data.draws import hashed
from moco.data.images.formats import SUFFIXES
from moco.data.known import Known
from moco.data.readers.images import with_paths
from moco.data.readers.tables import read_table, read_tables
from moco.data.source import Items, Retrieval, Seeds, Source
from moco.data.sources.images import hold_images, require_files, skipping_bad_files, with_keys
from moco.data.sources.text import contents_of, require_shareable
from moco.data.sources.tokens import Texts, Tokenizer, Tokens
from moco.data.spec import TextSpec
from moco.data.split import split
from moco.data.table import SampleTable, distinct, filled

_COLUMNS = ("image", "caption")


def _keys(table: SampleTable) -> dict[str, np.ndarray]:
    return {"image": table.cells["key"].to_numpy(), "caption": cell_keys(table.cells["caption"])}


def _identify(table: SampleTable, data: Data, known: Known) -> SampleTable:
    table = with_keys(table)
    contents = contents_of(_keys(table), {name: filled(table.cells[name]) for name in _COLUMNS}, data)
    table = replace(table, digests=table.cell_digests() + hashed(table.digests), contents=contents)
    return skipping_bad_files(table, data, known) if data.bad_files == "skip" and known.rules.checks_files else table


class Captions(Source):
    def __init__(self, config: Config, device: torch.device, known: Known) -> None:
        data = config.data
        require_shareable(data, _COLUMNS)
        table = read_tables(
            data,
            lambda path: read_table(path, config.columns, _COLUMNS, ("split", "label")),
            used=lambda path: path.is_dir() or path.suffix.lower() in SUFFIXES,
        )
        self.splits = splits = split(
            with_paths(table), partial(_identify, data=data, known=known), data, known, "pairs"
        )
        table, self.size, used = splits.table, len(splits.train), np.concatenate([splits.train, splits.scored])
        require_files(table, np.setdiff1d(used, table.lost))
        train, held_out = table.take(splits.train), table.take(splits.scored)
        if known.rules.by_content:  # copies of an image are one image, also among the candidates of a search
            self.content = numbered(*_keys(train).values())
            _, first, copy_of = np.unique(table.cells["key"].to_numpy()[used], return_index=True, return_inverse=True)
            used = used[first][copy_of]
        _, first, rows = np.unique(np.asarray(table.paths)[used], return_index=True, return_inverse=True)
        self._rows = rows[: self.size]  # of `_images`
        self._images = hold_images(table.take(used[first]), unique(self._rows), config, device, known)
        spec = known.resolve(TextSpec, data, side=1)
        self.inputs, tokenizer = (
            [self._images.augmenter.spec, spec],
            Tokenizer(config.model.text_backbone, spec, device),
        )
        self._captions = Tokens(Texts.of(train.column("caption")), tokenizer)
        if not len(held_out):
            return
        # An image may have several captions, and a caption several images.
        images, first, image_of = np.unique(rows[self.size :], return_index=True, return_inverse=True)
        texts, text_of = distinct(held_out.column("caption"))
        labels = prompts = None
        if held_out.has("label"):
            classes, labels = distinct(held_out.column("label", first))
            prompts = Tokens(Texts.of([data.prompt.replace("{}", name) for name in classes]), tokenizer).items(view=1)
        self.benchmark = Retrieval(
            Items(len(images), lambda index: self._images.plain(images[index]), labels=labels),
            Tokens(Texts.of(texts), tokenizer).items(view=1),
            np.stack([image_of, text_of], 1),
            both_ways=True,
            class_names=prompts,
        )

    def expect(self, reads: int) -> None:
        self._images.expect(self._rows, reads)
        self._captions.lengths()  # evaluation has no use for their tokens

    def request(self, ids: np.ndarray, seeds: Seeds) -> Callable[[], list[Tensor]]:
        images = self._images.request(self._rows[ids], {0: seeds[0]}) if 0 in seeds else list
        return lambda: [*images(), *(self._captions(ids) for view in seeds if view)]

    def views(self, ids: np.ndarray, seeds: Seeds) -> list[Tensor]:
        return self.request(ids, seeds)()

    def samples(self, view: int = 0) -> Items:
        return super().samples(view) if view else Items(self.size, lambda ids: self._images.plain(self._rows[ids]))

    def image_sizes(self, ids: np.ndarray) -> list[tuple[int, int]]:
        return list(map(self._images.size, self._rows[ids].tolist()))
