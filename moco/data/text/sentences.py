"""Plain sentences, whose two views differ by dropout alone, and pairs of sentences that belong together."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Config
from moco.data.source import Seeds, Similarity, Source, fingerprint
from moco.data.splits import choose_rows, read_splits
from moco.data.tables import Record, read_table, read_text
from moco.data.text.tokens import Tokens, text_spec
from moco.errors import MocoError

log = logging.getLogger("moco")
_SCORED_PAIR = ("text", "second", "score")


def read_sentences(path: Path, config: Config, required: tuple[str, ...] = ("text",)) -> list[Record]:
    """A .txt file of plain sentences has one a line."""
    if path.suffix.lower() == ".txt" and len(required) == 1 and "\t" not in (text := read_text(path)):
        return [Record(path, n, {"text": line.strip()}) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    return read_table(path, config.columns, required, ("second", "negative", "score", "split"), headless=_SCORED_PAIR)


class _Texts(Source):
    def _hold(self, config: Config, device: torch.device, columns: list[list[str]], held_out: list[Record]) -> None:
        """`columns` are the texts of each view."""

        def tokens(texts: list[str]) -> Tokens:
            return Tokens(texts, config.model.backbone, config.data.max_tokens, device)

        self._columns = [tokens(texts) for texts in columns]
        self.size, self.inputs = len(columns[0]), [text_spec(config.data.max_tokens)]
        self.fingerprint = fingerprint(columns)
        if any("score" in record for record in held_out):
            first, second = (tokens([record[column] for record in held_out]).items() for column in ("text", "second"))
            self.benchmark = Similarity(first, second, np.array([record.number("score") for record in held_out]))

    def views(self, ids: np.ndarray, seeds: Seeds) -> list[Tensor]:
        return [self._columns[min(view, len(self._columns) - 1)](ids) for view in seeds]


class Sentences(_Texts):
    needs_dropout = True

    def __init__(self, config: Config, device: torch.device, like: Any = None) -> None:
        splits = read_splits(Path(config.data.root or ""), lambda path: read_sentences(path, config))
        train, held_out = choose_rows(splits, config.data)
        texts = [
            record[column] for record in train for column in ("text", "second") if column == "text" or column in record
        ]
        distinct = list(dict.fromkeys(texts))
        if len(distinct) < len(texts):
            log.info(
                "%d sentences are repeats, which would be false negatives. Each is used once.",
                len(texts) - len(distinct),
            )
        self._hold(config, device, [distinct], held_out)


class SentencePairs(_Texts):
    def __init__(self, config: Config, device: torch.device, like: Any = None) -> None:
        splits = read_splits(
            Path(config.data.root or ""), lambda path: read_sentences(path, config, ("text", "second"))
        )
        train, held_out = choose_rows(splits, config.data)
        if any("score" in record for record in train):
            least, count = config.data.min_score, len(train)
            if least is None:
                raise MocoError("The training pairs have scores. Set data.min_score to say which count as similar.")
            train = [record for record in train if record.number("score") >= least]
            log.info("%d of %d pairs score at least data.min_score=%g, and are trained on.", len(train), count, least)
        columns = ["text", "second", *["negative"] * any("negative" in record for record in train)]
        self.view_count = len(columns)
        self._hold(config, device, [[record[column] for record in train] for column in columns], held_out)
