"""Texts as a table of tokens on the device."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.data.source import HEAD, TAIL, WORD, Items
from moco.errors import MocoError
from moco.system.device import upload
from moco.system.pretrained import from_pretrained

log = logging.getLogger("moco")
Span = tuple[int, int]  # characters
_AT_ONCE = 4096


def text_spec(max_tokens: int, entities: bool = False) -> dict[str, Any]:
    return {"kind": "text", "max_tokens": max_tokens, "entities": entities}


def _around_entities(tokens: np.ndarray, offsets: np.ndarray, spans: Sequence[Span], limit: int) -> np.ndarray:
    """Mark the entities' tokens. A long text loses the tokens farthest from both, so neither is ever cut off."""
    starts, ends = offsets.T
    for role, (start, end) in zip((HEAD, TAIL), spans):
        tokens[(starts < end) & (ends > start), 1] = role
    places = np.arange(len(tokens))
    marked = places[tokens[:, 1] != WORD]
    distance = np.abs(places[:, None] - marked).min(1, initial=len(tokens))
    distance[starts == ends] = -1  # special tokens stay
    return tokens[np.sort(np.argsort(distance, kind="stable")[:limit])]


def load_tokenizer(model: str) -> tuple[Any, int]:
    """With the most tokens that the model can read."""
    tokenizer, settings = from_pretrained("AutoTokenizer", model), from_pretrained("AutoConfig", model)
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:  # what transformers makes up in want of a vocabulary
        raise MocoError(f"The text model {model} has no tokeniser's files, so every word would be unknown.")
    positions = getattr(settings, "max_position_embeddings", None) or 0  # none, or -1, where there is no limit
    return tokenizer, min(tokenizer.model_max_length, positions) if positions > 0 else tokenizer.model_max_length


class Tokens:
    """Row i is text i as (L, 2): token ids and roles."""

    def __init__(
        self,
        texts: Sequence[str],
        model: str,
        limit: int,
        device: torch.device,
        spans: Sequence[Sequence[Span]] | None = None,
    ) -> None:
        tokenizer, most = load_tokenizer(model)
        limit, cut = min(limit, most), 0
        table = np.zeros((len(texts), limit, 2), dtype=np.int32)
        table[..., 0] = tokenizer.pad_token_id or 0
        options = {"return_offsets_mapping": True} if spans else {"truncation": True, "max_length": limit}
        for first in range(0, len(texts), _AT_ONCE):
            some = list(texts[first : first + _AT_ONCE])
            encoded = tokenizer(some, split_special_tokens=True, **options)
            if full := [text for text, ids in zip(some, encoded["input_ids"]) if len(ids) >= limit]:
                longer = tokenizer(full, split_special_tokens=True, truncation=True, max_length=limit + 1)
                cut += sum(len(ids) > limit for ids in longer["input_ids"])
            for index, ids in enumerate(encoded["input_ids"]):
                tokens = np.stack([ids, np.full(len(ids), WORD)], 1)
                if spans:
                    tokens = _around_entities(
                        tokens, np.array(encoded["offset_mapping"][index]), spans[first + index], limit
                    )
                table[first + index, : len(tokens)] = tokens
        if cut:
            advice = f"which is all that {model} reads" if limit == most else "which data.max_tokens can raise"
            share = 100 * cut / len(texts)
            log.warning("%d of %d texts (%.3g%%) are cut at %d tokens, %s.", cut, len(texts), share, limit, advice)
        self.lengths = (table[..., 1] > 0).sum(1)
        self._table = torch.from_numpy(table[:, : self.lengths.max(initial=1)].copy()).to(device)

    def __call__(self, rows: np.ndarray) -> Tensor:
        return self._table[upload(rows, self._table.device)].long()

    def items(self, labels: np.ndarray | None = None, view: int = 0) -> Items:
        return Items(len(self._table), self, view, labels, self.lengths)
