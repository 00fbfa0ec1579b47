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
from moco.data.source import HEAD, PADDING, PREFIX, TAIL, WORD, Items
from moco.data.spec import TextSpec, Use
from moco.errors import MocoError
from moco.system.device import upload
from moco.system.pretrained import from_pretrained, whole_model
from moco.system.printing import Ticker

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

    @classmethod
    def of(cls, texts: Sequence[str] | pa.ChunkedArray) -> "Texts":
        cells = texts if isinstance(texts, pa.ChunkedArray) else pa.chunked_array([pa.array(texts, pa.string())])
        return cls(cells, np.arange(len(cells)))

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, ids: np.ndarray) -> list[str]:
        return [self.cells[row].as_py() for row in self.rows[ids].tolist()]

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


def _readable_tokens(model: str, settings: Any, stated: int) -> int:
    """`stated` is the tokeniser's limit, which is huge where it has none."""
    positions = getattr(settings, "max_position_embeddings", None) or 0  # none, or -1, where there is no limit
    if not 0 < positions <= stated:
        return stated
    with torch.device("meta"):
        layers = whole_model("AutoModel", model, settings, pretrained=False)
    # RoBERTa and its kin number their positions from the padding token's id onwards.
    table = getattr(getattr(layers, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return positions if padding is None else positions - padding - 1


def load_tokenizer(model: str) -> tuple[Any, int]:
    """The tokeniser, and the most tokens that the model can read."""
    settings = from_pretrained("AutoConfig", model)
    tokenizer = from_pretrained("AutoTokenizer", model, config=settings)
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:  # what transformers makes up without a vocabulary
        raise MocoError(f"The text model {model} has no tokeniser's files, so every word would be unknown.")
    return tokenizer, _readable_tokens(model, settings, tokenizer.model_max_length)


class Tokenizer:
    """A model's tokeniser, with the prefixes and limits of a `TextSpec`."""

    def __init__(self, model: str, spec: TextSpec, device: torch.device) -> None:
        self._tokenizer, self._readable = load_tokenizer(model)
        self.model, self.spec, self.device = model, spec, device
        self.padding = self._tokenizer.pad_token_id or 0
        self._dtype = np.uint16 if len(self._tokenizer) <= 1 << 16 else np.int32
        self._lock = threading.Lock()  # each call sets the tokeniser's truncation

    def limit(self, use: Use) -> int:
        return min(self.spec.limit(use), self._readable)

    def _split(self, texts: list[str], use: Use, **options: Any) -> Any:
        prefix = self.spec.prefix(use)
        options |= {"return_attention_mask": False, "return_token_type_ids": False}
        if self.spec.split_special_tokens:
            options["split_special_tokens"] = True
        with self._lock:
            return self._tokenizer([prefix + text for text in texts], **options)

    def _prefix_length(self, use: Use) -> int:
        """As sentence-transformers counts it: with the opening token, and without the closing one."""
        ids = self._split([""], use)["input_ids"][0]
        return len(ids) - (ids[-1] in self._tokenizer.all_special_ids)

    def encode(self, texts: list[str], use: Use, spans: Sequence[Sequence[Span]] | None = None) -> _Ragged:
        limit, roles = self.limit(use), None
        if spans is None:
            ids = self._split(texts, use, truncation=True, max_length=limit)["input_ids"]
            if self.spec.prefix(use) and not self.spec.pools_prefix:
                places = np.concatenate([np.arange(len(own)) for own in ids])
                roles = np.where(places < self._prefix_length(use), PREFIX, WORD).astype(np.uint8)
        else:
            encoded = self._split(texts, use, return_offsets_mapping=True)
            marked = [_around_entities(np.array(own), two, limit) for own, two in zip(encoded["offset_mapping"], spans)]
            ids = [np.array(whole)[kept] for whole, (kept, _) in zip(encoded["input_ids"], marked)]
            roles = np.concatenate([own for _, own in marked])
        return _Ragged(np.fromiter(chain.from_iterable(ids), self._dtype), np.fromiter(map(len, ids), np.int64), roles)

    def warn_of_cuts(self, texts: Texts, use: Use, lengths: np.ndarray, rows: np.ndarray) -> None:
        """`lengths` are those of these rows, in tokens."""
        limit = self.limit(use)
        full = rows[lengths == limit]
        probed = full[subset(len(full), 4 * _AT_ONCE)]
        if not len(probed):
            return
        longer = self._split(texts.take(probed), use, truncation=True, max_length=limit + 1)["input_ids"]
        share = np.mean([len(ids) > limit for ids in longer]) * len(full) / len(rows)
        if share:
            exact = len(probed) == len(full) and len(rows) == len(texts)
            at_most = limit in (self._readable, self.spec.limits.get(use))
            log.warning(
                "%s%d of %d texts (%.3g%%) are cut at %d tokens, which %s.",
                *("" if exact else "About ", round(share * len(texts)), len(texts), 100 * share, limit),
                f"is all that {self.model} reads" if at_most else "data.max_tokens can raise",
            )


class Tokens:
    """Row i is text i as (L, 2): token ids and roles. Nothing is tokenised until it is asked for."""

    def __init__(
        self, texts: Texts, tokenizer: Tokenizer, spans: Sequence[Sequence[Span]] | None = None, use: Use = "text"
    ) -> None:
        self.texts, self.tokenizer, self.spans = texts, tokenizer, spans
        spec = tokenizer.spec  # only a retriever tells questions from passages
        self.use: Use = "text" if spec.query_prefix is None and spec.passage_prefix is None else use
        self.by_batch = bool(texts.sizes().sum() > _KEPT_BYTES)

    def _encode(self, rows: np.ndarray) -> _Ragged:
        return self.tokenizer.encode(self.texts.take(rows), self.use, self.spans and [self.spans[row] for row in rows])

    @cached_property
    def kept(self) -> tuple[_Ragged | None, int]:
        """The tokens of all texts, unless those are too many, and the width of a batch."""
        rows = subset(len(self.texts), 4 * _AT_ONCE if self.by_batch else None)
        ticker, parts = Ticker("Tokenising texts", len(rows)), []
        for start in range(0, len(rows), _AT_ONCE):
            parts.append(self._encode(rows[start : start + _AT_ONCE]))
            ticker.advance(_AT_ONCE)
        lengths = np.concatenate([part.lengths for part in parts])
        self.tokenizer.warn_of_cuts(self.texts, self.use, lengths, rows)
        if self.by_batch:
            return None, self.tokenizer.limit(self.use)
        ids, roles = [part.ids for part in parts], [part.roles for part in parts if part.roles is not None]
        kept = _Ragged(np.concatenate(ids), lengths, np.concatenate(roles) if roles else None)
        return kept, int(lengths.max(initial=1))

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
