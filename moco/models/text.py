"""A transformer as a backbone: the states of tokens, pooled into one feature a text."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moco.data.source import HEAD, PADDING, PREFIX, TAIL
from moco.models.packing import can_pack, packed_states
from moco.system.pretrained import from_pretrained, whole_model

_WORTH_PACKING = 0.85  # the share of a padded batch that is text


def _mean(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights[..., None]).sum(1) / weights.sum(1, keepdim=True).clamp_min(1)


def _positions(mask: Tensor) -> Tensor:
    """Counted from 1, and 0 outside the mask."""
    return mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)


def _at_largest(states: Tensor, scores: Tensor) -> Tensor:
    return states.take_along_dim(scores.argmax(1)[:, None, None], 1)[:, 0]


# From states (N, L, F) and the mask (N, L) of the tokens to pool, under sentence-transformers' names.
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": _mean,
    "cls": lambda states, mask: _at_largest(states, mask.int()),
    "max": lambda states, mask: states.masked_fill(~mask[..., None], torch.finfo(states.dtype).min).amax(1),
    "mean_sqrt_len_tokens": lambda states, mask: _mean(states, mask) * mask.sum(1, keepdim=True).sqrt(),
    "weightedmean": lambda states, mask: _mean(states, _positions(mask)),
    "lasttoken": lambda states, mask: _at_largest(states, _positions(mask)),
}
ACTIVATIONS = {name: getattr(nn, name) for name in ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")}


class Dense(nn.Module):
    def __init__(self, activation: str, **shape: Any) -> None:
        super().__init__()
        self.linear, self.activation = nn.Linear(**shape), ACTIVATIONS[activation]()

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.linear(features))


def _transformer(name: str, pretrained: bool) -> Any:
    settings = from_pretrained("AutoConfig", name)
    import transformers

    # Of T5 and its kin, the encoder alone.
    encodes = type(settings) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    loader = "AutoModelForTextEncoding" if encodes else "AutoModel"
    return whole_model(loader, name, settings, pretrained)


def _drop_rate(model: nn.Module) -> float:
    """BART and others keep a number where BERT has a dropout layer."""
    names = ("dropout", "attention_dropout", "activation_dropout")
    rates = [getattr(layer, name, None) for layer in model.modules() for name in names]
    return max((rate for rate in rates if isinstance(rate, float)), default=0.0)


class TextBackbone(nn.Module):
    """Reads (N, L, 2): each token's id and role.

    `pooling` names modes whose results go side by side, or is `["entities"]`: the head's mean and the tail's.
    """

    def __init__(
        self,
        name: str,
        pretrained: bool,
        pooling: Sequence[str],
        dense: Sequence[dict[str, Any]] = (),
        truncate_dim: int | None = None,
    ) -> None:
        super().__init__()
        self.model = _transformer(name, pretrained)
        if getattr(self.model, "pooler", None) is not None:
            self.model.pooler.requires_grad_(False)  # unused, but the stock model has it
        if dense:  # inside the model, so that exports and warm starts carry them
            self.model.after_pooling = nn.Sequential(*(Dense(**layer) for layer in dense))
        self.pooling, self.truncate_dim, self.drop_rate = list(pooling), truncate_dim, _drop_rate(self.model)

    @cached_property
    def _packs(self) -> bool:
        return can_pack(self.model)

    def _states(self, tokens: Tensor, present: Tensor, lengths: np.ndarray) -> Tensor:
        """Evaluation sorts its texts by length, and has nothing to gain from packing."""
        if self.training and lengths.sum() < _WORTH_PACKING * tokens.numel() and self._packs:
            return packed_states(self.model, tokens, lengths)
        return self.model(input_ids=tokens, attention_mask=present.long()).last_hidden_state

    def forward(self, inputs: Tensor) -> Tensor:
        lengths = (inputs[..., 1] != PADDING).sum(1).cpu().numpy()  # transformers would read the mask back anyway
        tokens, roles = inputs[:, : lengths.max()].unbind(-1)
        present = roles != PADDING
        states = self._states(tokens, present, lengths).float()
        if self.pooling == ["entities"]:  # a text without the entity, such as a description, gives all its tokens
            masks = [torch.where((roles == role).any(1, keepdim=True), roles == role, present) for role in (HEAD, TAIL)]
            return torch.cat([_mean(states, mask) for mask in masks], 1)
        pooled = present & (roles != PREFIX)
        features = torch.cat([POOLINGS[mode](states, pooled) for mode in self.pooling], 1)
        if hasattr(self.model, "after_pooling"):
            features = self.model.after_pooling(features)
        return features[:, : self.truncate_dim]
