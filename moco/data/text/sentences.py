"""Plain sentences, whose two views differ by dropout alone, and pairs of sentences that belong together."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Config
from moco.data.delimited import read_text
from moco.data.records import Table
from moco.data.source import Seeds, Similarity, Source, fingerprint
from moco.data.splits import choose_rows, read_splits
from moco.data.tables import is_tabbed, read_lines, read_table
from moco.data.text.tokens import Tokens, text_spec
from moco.errors import MocoError

log = logging.getLogger("moco")
_SCORED_PAIR = ("text", "second", "score")
_OPTIONAL = ("second", "negative", "score", "split")


def read_sentences(path: Path, config: Config, required: tuple[str, ...] = ("text",)) -> Table:
    """A .txt file of plain sentences has one a line."""
    if path.suffix.lower() == ".txt" and len(required) == 1 and not is_tabbed(text := read_text(path), config.columns):
        return read_lines(path, text, _OPTIONAL)
    return read_table(path, config.columns, required, _OPTIONAL, headless=_SCORED_PAIR)


def _read_splits(config: Config, *required: str) -> tuple[Table, Table]:
    root = Path(config.data.root or "")
    return choose_rows(read_splits(root, lambda path: read_sentences(path, config, required), config.data), config.data)


class _Texts(Source):
    def _hold(self, config: Config, device: torch.device, columns: list[list[str]], held_out: Table) -> None:
        """`columns` are the texts of each view."""

        def tokens(texts: list[str]) -> Tokens:
            return Tokens(texts, config.model.backbone, config.data.max_tokens, device)

        self._columns = [tokens(texts) for texts in columns]
        self.size, self.inputs = len(columns[0]), [text_spec(config.data.max_tokens)]
        self.fingerprint = fingerprint(columns)
        if held_out.has("score"):
            first, second = (tokens(held_out.texts(column)).items() for column in ("text", "second"))
            self.benchmark = Similarity(first, second, held_out.numbers("score"))

    def views(self, ids: np.ndarray, seeds: Seeds) -> list[Tensor]:
        return [self._columns[min(view, len(self._columns) - 1)](ids) for view in seeds]


class Sentences(_Texts):
    needs_dropout = True

    def __init__(self, config: Config, device: torch.device, like: Any = None) -> None:
        train, held_out = _read_splits(config, "text")
        texts = [text for pair in zip(train.texts("text"), train.cells["second"].to_pylist()) for text in pair if text]
        distinct = list(dict.fromkeys(texts))
        if len(distinct) < len(texts):
            log.info(
                "%d sentences are repeats, which would be false negatives. Each is used once.",
                len(texts) - len(distinct),
            )
        self._hold(config, device, [distinct], held_out)


class SentencePairs(_Texts):
    def __init__(self, config: Config, device: torch.device, like: Any = None) -> None:
        train, held_out = _read_splits(config, "text", "second")
        if train.has("score"):
            least, count = config.data.min_score, len(train)
            if least is None:
                raise MocoError("The training pairs have scores. Set data.min_score to say which count as similar.")
            train = train.take(np.flatnonzero(train.numbers("score") >= least))
            log.info("%d of %d pairs score at least data.min_score=%g, and are trained on.", len(train), count, least)
        columns = ["text", "second", *["negative"] * train.has("negative")]
        self.view_count = len(columns)
        self._hold(config, device, [train.texts(column) for column in columns], held_out)
