"""Several texts in one row of a transformer's input, each attending to itself alone, so that little is padding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.system.device import upload

# Models that take any mask and any positions, and whether they count positions on from their padding token's id.
_AFTER_PADDING = {
    **dict.fromkeys(("bert", "distilbert", "electra"), False),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert", "mpnet"), True),
}
_WIDTHS = 32  # a row's width is a multiple of it: each new shape costs a CPU's matrix library time and memory


def starts(lengths: np.ndarray, width: int) -> np.ndarray:
    """Where each text begins, in rows of `width` laid end to end: longest first, into the first row with room."""
    used, found = np.zeros_like(lengths), np.empty_like(lengths)
    for text in np.argsort(-lengths, kind="stable").tolist():
        row = (used <= width - lengths[text]).argmax()
        found[text] = row * width + used[row]
        used[row] += lengths[text]
    return found


def packed_states(model: Any, tokens: Tensor, lengths: np.ndarray) -> Tensor:
    """The states (N, L, F) of tokens (N, L) that are padded on the right. Those of padding mean nothing."""
    width, device = tokens.shape[1] + -tokens.shape[1] % _WIDTHS, tokens.device
    texts, positions = np.nonzero(np.arange(tokens.shape[1]) < lengths[:, None])
    places = starts(lengths, width)[texts] + positions
    # For each place of the packed rows, its text and its position there. Spare places attend to one another.
    layout = np.zeros((2, (places.max() // width + 1) * width), dtype=np.int64)
    layout[0], layout[:, places] = -1, (texts, positions)
    text, position = upload(layout, device).view(2, -1, width)
    apart = (text[:, :, None] != text[:, None])[:, None]
    mask = torch.zeros(apart.shape, device=device).masked_fill_(apart, torch.finfo(torch.float32).min)
    first = model.embeddings.padding_idx + 1 if _AFTER_PADDING[model.config.model_type] else 0
    states = model(input_ids=tokens[text, position], position_ids=position + first, attention_mask=mask)
    origins = np.zeros(tokens.shape, dtype=np.int64)
    origins[texts, positions] = places
    rows = states.last_hidden_state.flatten(0, 1)
    return rows.index_select(0, upload(origins.ravel(), device)).unflatten(0, tokens.shape)


@torch.no_grad()
def can_pack(model: Any) -> bool:
    """Whether packed texts get the states of padded ones. A trial decides, since releases of transformers differ."""
    if model.config.model_type not in _AFTER_PADDING or getattr(model.config, "is_decoder", False):
        return False
    tokens = torch.arange(4, 10, device=model.device).view(2, 3) % model.config.vocab_size
    training = model.training
    try:
        with torch.autocast(model.device.type, enabled=False):
            apart = model.eval()(input_ids=tokens).last_hidden_state
            packed = packed_states(model, tokens, np.array([3, 3]))
    except (ValueError, RuntimeError):  # it takes no mask of pairs of tokens
        return False
    finally:
        model.train(training)
    return bool((packed - apart).norm() <= 0.01 * apart.norm())
