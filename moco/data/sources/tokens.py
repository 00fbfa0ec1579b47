"""Texts as tokens. They are kept end to end, and padded a batch at a time."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from moco.data.draws import subset
from moco.data.source import HEAD, PADDING, TAIL, WORD, Items
from moco.errors import MocoError
from moco.system.device import upload
from moco.system.pretrained import from_pretrained
from moco.system.ticker import Ticker

log = logging.getLogger("moco")
Span = tuple[int, int]  # characters
_AT_ONCE = 1024
_KEPT_BYTES = 1 << 27  # a column with more text is tokenised a batch at a time, and never held as tokens
_BYTES_A_TOKEN = 4  # about


@dataclass(frozen=True)
class Texts:
    """Some cells of a table, which stay where they are."""

    cells: pa.ChunkedArray
    rows: np.ndarray
    prefix: str = ""

    @classmethod
    def of(cls, texts: Sequence[str] | pa.ChunkedArray, prefix: str = "") -> "Texts":
        cells = texts if isinstance(texts, pa.ChunkedArray) else pa.chunked_array([pa.array(texts, pa.string())])
        return cls(cells, np.arange(len(cells)), prefix)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, ids: np.ndarray) -> list[str]:
        return [self.prefix + self.cells[row].as_py() for row in self.rows[ids].tolist()]

    def sizes(self) -> np.ndarray:
        return pc.binary_length(self.cells).to_numpy()[self.rows]


@dataclass(frozen=True)
class _Ragged:
    ids: np.ndarray  # of all tokens, end to end
    lengths: np.ndarray
    roles: np.ndarray | None = None  # None where all are words

    @cached_property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    def padded(self, rows: np.ndarray, width: int, padding: int) -> np.ndarray:
        present = np.arange(width) < self.lengths[rows, None]
        places = (self.starts[rows, None] + np.arange(width))[present]
        table = np.empty((len(rows), width, 2), np.int64)
        table[..., 0], table[..., 1] = padding, PADDING
        table[..., 0][present] = self.ids[places]
        table[..., 1][present] = WORD if self.roles is None else self.roles[places]
        return table


def _around_entities(offsets: np.ndarray, spans: Sequence[Span], limit: int) -> tuple[np.ndarray, np.ndarray]:
    """The tokens to keep, and their roles. A long text loses those farthest from both entities."""
    (starts, ends), roles = offsets.T, np.full(len(offsets), WORD, np.uint8)
    for role, (start, end) in zip((HEAD, TAIL), spans):
        roles[(starts < end) & (ends > start)] = role
    places = np.arange(len(roles))
    distance = np.abs(places[:, None] - places[roles != WORD]).min(1, initial=len(roles))
    distance[starts == ends] = -1  # special tokens stay
    kept = np.sort(np.argsort(distance, kind="stable")[:limit])
    return kept, roles[kept]


def load_tokenizer(model: str) -> tuple[Any, int]:
    """With the most tokens that the model can read."""
    settings = from_pretrained("AutoConfig", model)
    tokenizer = from_pretrained("AutoTokenizer", model, config=settings)
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:  # what transformers makes up in want of a vocabulary
        raise MocoError(f"The text model {model} has no tokeniser's files, so every word would be unknown.")
    positions = getattr(settings, "max_position_embeddings", None) or 0  # none, or -1, where there is no limit
    return tokenizer, min(tokenizer.model_max_length, positions) if positions > 0 else tokenizer.model_max_length


class Tokenizer:
    def __init__(self, model: str, limit: int, device: torch.device) -> None:
        self._tokenizer, self._most = load_tokenizer(model)
        self.model, self.limit, self.device = model, min(limit, self._most), device
        self.padding = self._tokenizer.pad_token_id or 0
        self._dtype = np.uint16 if len(self._tokenizer) <= 1 << 16 else np.int32
        self._turn = threading.Lock()  # each call sets the tokeniser's truncation

    def _split(self, texts: list[str], **options: Any) -> Any:
        with self._turn:
            return self._tokenizer(
                texts, split_special_tokens=True, return_attention_mask=False, return_token_type_ids=False, **options
            )

    def encode(self, texts: list[str], spans: Sequence[Sequence[Span]] | None = None) -> _Ragged:
        roles = None
        if spans is None:
            ids = self._split(texts, truncation=True, max_length=self.limit)["input_ids"]
        else:
            encoded = self._split(texts, return_offsets_mapping=True)
            marked = [
                _around_entities(np.array(own), two, self.limit) for own, two in zip(encoded["offset_mapping"], spans)
            ]
            ids = [np.array(whole)[kept] for whole, (kept, _) in zip(encoded["input_ids"], marked)]
            roles = np.concatenate([own for _, own in marked])
        return _Ragged(np.fromiter(chain.from_iterable(ids), self._dtype), np.fromiter(map(len, ids), np.int64), roles)

    def warn_of_cuts(self, texts: Texts, lengths: np.ndarray, rows: np.ndarray) -> None:
        """`lengths` are those of these rows, in tokens."""
        full = rows[lengths == self.limit]
        probed = full[subset(len(full), 4 * _AT_ONCE)]
        if not len(probed):
            return
        longer = self._split(texts.take(probed), truncation=True, max_length=self.limit + 1)["input_ids"]
        share = np.mean([len(ids) > self.limit for ids in longer]) * len(full) / len(rows)
        if share:
            advice = f"all that {self.model} reads" if self.limit == self._most else "data.max_tokens can raise"
            log.warning(
                "%s%d of %d texts (%.3g%%) are cut at %d tokens, which %s.",
                *("" if len(probed) == len(full) and len(rows) == len(texts) else "About ", round(share * len(texts))),
                *(len(texts), 100 * share, self.limit, f"is {advice}" if self.limit == self._most else advice),
            )


class Tokens:
    """Row i is text i as (L, 2): token ids and roles. Nothing is tokenised until it is asked for."""

    def __init__(self, texts: Texts, tokenizer: Tokenizer, spans: Sequence[Sequence[Span]] | None = None) -> None:
        self.texts, self.tokenizer, self.spans = texts, tokenizer, spans
        self.by_batch = bool(texts.sizes().sum() > _KEPT_BYTES)

    def _encode(self, rows: np.ndarray) -> _Ragged:
        return self.tokenizer.encode(self.texts.take(rows), self.spans and [self.spans[row] for row in rows])

    @cached_property
    def kept(self) -> tuple[_Ragged | None, int]:
        """The tokens of all texts, unless those are too many, and the width of a batch."""
        rows = subset(len(self.texts), 4 * _AT_ONCE if self.by_batch else None)
        ticker, parts = Ticker("Tokenising texts", len(rows)), []
        for start in range(0, len(rows), _AT_ONCE):
            parts.append(self._encode(rows[start : start + _AT_ONCE]))
            ticker.advance(_AT_ONCE)
        lengths = np.concatenate([part.lengths for part in parts])
        self.tokenizer.warn_of_cuts(self.texts, lengths, rows)
        if self.by_batch:
            return None, self.tokenizer.limit
        roles = np.concatenate([part.roles for part in parts]) if self.spans else None  # type: ignore[misc]
        return _Ragged(np.concatenate([part.ids for part in parts]), lengths, roles), int(lengths.max(initial=1))

    def on_host(self, rows: np.ndarray) -> np.ndarray:
        kept, width = self.kept
        if kept is None:
            kept, rows = self._encode(rows), np.arange(len(rows))
        return kept.padded(rows, width, self.tokenizer.padding)

    def __call__(self, rows: np.ndarray) -> Tensor:
        return upload(self.on_host(rows), self.tokenizer.device)

    def lengths(self) -> np.ndarray:
        kept, width = self.kept
        return np.minimum(self.texts.sizes() // _BYTES_A_TOKEN + 2, width) if kept is None else kept.lengths

    def items(self, labels: np.ndarray | None = None, view: int = 0) -> Items:
        return Items(len(self.texts), self, view, labels, self.lengths)
