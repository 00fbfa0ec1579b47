"""Plain sentences, whose two views differ by dropout alone, and pairs of sentences that belong together."""

import logging
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Columns, Config
from moco.data.census import Census
from moco.data.content import numbered, text_keys
from moco.data.format_one import splits_by_content
from moco.data.holdout import Samples, divide
from moco.data.readers.delimited import read_text
from moco.data.readers.records import Table
from moco.data.readers.splits import contents_of, joined, read_splits
from moco.data.readers.tables import is_tabbed, read_lines, read_table
from moco.data.source import Seeds, Similarity, Source, fingerprint
from moco.data.sources.tokens import Tokens, text_spec
from moco.errors import MocoError

log = logging.getLogger("moco")
_SCORED_PAIR = ("text", "second", "score")
_OPTIONAL = ("second", "negative", "score", "split")


def read_sentences(path: Path, config: Config, required: tuple[str, ...] = ("text",)) -> Table:
    """A .txt file of plain sentences has one a line."""
    if path.suffix.lower() == ".txt" and len(required) == 1 and not is_tabbed(text := read_text(path), config.columns):
        return read_lines(path, text, _OPTIONAL)
    return read_table(path, config.columns, required, _OPTIONAL, headless=_SCORED_PAIR)


def has_negatives(train: Table, config: Config, new: bool) -> bool:
    """The column is optional, unless a new run names it."""
    if new and not train.has("negative") and (name := config.columns.negative) != Columns().negative:
        raise MocoError(f"columns.negative={name}, but no training row of {config.data.root} has such a cell.")
    return train.has("negative")


def _read(config: Config, required: tuple[str, ...], views: tuple[str, ...]) -> tuple[Table, Samples]:
    root = Path(config.data.root or "")
    table, declared = joined(read_splits(root, lambda path: read_sentences(path, config, required), config.data))
    contents = contents_of(table, {column: table.keys(column) for column in views}, config.data)
    return table, Samples(table.inventory(declared), contents, declared)


def _not_held_out(texts: list[str], census: Census, by_content: bool) -> list[str]:
    """The other sentence of a training pair stays."""
    shared = np.isin(text_keys(texts), census.contents.of(census.held_out))
    if not shared.any():
        return texts
    if not by_content:
        log.warning("This run keeps its format-1 split, in which %d training sentences are held out too.", shared.sum())
        return texts
    if shared.all():
        raise MocoError("Every training sentence is also in a held-out split, so none is left to train on.")
    log.warning("Left out %s of %s training sentences that are also held out.", f"{shared.sum():,}", f"{len(texts):,}")
    return [text for text, held in zip(texts, shared) if not held]


class _Texts(Source):
    def _hold(self, config: Config, device: torch.device, columns: list[list[str]], held_out: Table) -> None:
        """`columns` are the texts of each view."""

        def tokens(texts: list[str]) -> Tokens:
            return Tokens(texts, config.model.backbone, config.data.max_tokens, device)

        self._columns = cache(lambda: [tokens(texts) for texts in columns])
        self.size, self.inputs = len(columns[0]), [text_spec(config.data.max_tokens)]
        self.fingerprint = fingerprint(columns)
        if held_out.has("score"):
            first, second = (tokens(held_out.texts(column)).items() for column in ("text", "second"))
            self.benchmark = Similarity(first, second, held_out.numbers("score"))

    def expect(self, reads: int) -> None:
        self._columns()  # evaluation has no use for their tokens

    def views(self, ids: np.ndarray, seeds: Seeds) -> list[Tensor]:
        columns = self._columns()
        return [columns[min(view, len(columns) - 1)](ids) for view in seeds]


class Sentences(_Texts):
    needs_dropout = True

    def __init__(self, config: Config, device: torch.device, like: Any = None) -> None:
        table, samples = _read(config, ("text",), ("text", "second"))
        self.census = census = divide(samples, config.data, splits_by_content(like), leave_out=False)
        train = table.take(census.train)
        texts = [text for pair in zip(train.texts("text"), train.cells["second"].to_pylist()) for text in pair if text]
        distinct = list(dict.fromkeys(texts))
        if len(distinct) < len(texts):
            log.info(
                "%d sentences are repeats, which would be false negatives. Each is used once.",
                len(texts) - len(distinct),
            )
        self._hold(
            config, device, [_not_held_out(distinct, census, splits_by_content(like))], table.take(census.scored)
        )


class SentencePairs(_Texts):
    def __init__(self, config: Config, device: torch.device, like: Any = None) -> None:
        table, samples = _read(config, ("text", "second"), ("text", "second", "negative"))
        census = divide(samples, config.data, splits_by_content(like))
        train = table.take(census.train)
        if train.has("score"):
            least, count = config.data.min_score, len(train)
            if least is None:
                raise MocoError("The training pairs have scores. Set data.min_score to say which count as similar.")
            census = replace(census, train=census.train[train.numbers("score") >= least])
            if not (train := table.take(census.train)):
                raise MocoError(f"No training pair reaches data.min_score={least:g}.")
            log.info("%d of %d pairs score at least data.min_score=%g, and are trained on.", len(train), count, least)
        columns = ["text", "second", *["negative"] * has_negatives(train, config, not like)]
        self.view_count, self.census = len(columns), census
        self.content = numbered(*map(train.keys, columns)) if splits_by_content(like) else None
        self._hold(config, device, [train.texts(column) for column in columns], table.take(census.scored))
