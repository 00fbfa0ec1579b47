"""A transformer as a backbone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moco.data.source import HEAD, PADDING, TAIL
from moco.models.packing import first_position, packed_states
from moco.models.pooling import POOLINGS, Dense, mean
from moco.system.pretrained import from_pretrained, whole_model

_WORTH_PACKING = 0.85  # the share of a padded batch that is text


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
        self, name: str, pretrained: bool, pooling: Sequence[str], dense: Sequence[dict[str, Any]] = ()
    ) -> None:
        super().__init__()
        self.model = _transformer(name, pretrained)
        if getattr(self.model, "pooler", None) is not None:
            self.model.pooler.requires_grad_(False)  # unused, but the stock model has it
        if dense:  # inside the model, so that exports and warm starts carry them
            self.model.after_pooling = nn.Sequential(*(Dense(**layer) for layer in dense))
        self.pooling, self.drop_rate = list(pooling), _drop_rate(self.model)
        self._first_position = first_position(self.model)

    def _states(self, tokens: Tensor, present: Tensor, lengths: np.ndarray) -> Tensor:
        """Evaluation sorts its texts by length, and has nothing to gain from packing."""
        if self.training and self._first_position is not None and lengths.sum() < _WORTH_PACKING * tokens.numel():
            return packed_states(self.model, tokens, lengths, self._first_position)
        return self.model(input_ids=tokens, attention_mask=present.long()).last_hidden_state

    def forward(self, inputs: Tensor) -> Tensor:
        lengths = (inputs[..., 1] != PADDING).sum(1).cpu().numpy()  # transformers would read the mask back anyway
        tokens, roles = inputs[:, : lengths.max()].unbind(-1)
        present = roles != PADDING
        states = self._states(tokens, present, lengths).float()
        if self.pooling == ["entities"]:  # a text without the entity, such as a description, gives all its tokens
            masks = [torch.where((roles == role).any(1, keepdim=True), roles == role, present) for role in (HEAD, TAIL)]
            return torch.cat([mean(states, mask) for mask in masks], 1)
        features = torch.cat([POOLINGS[mode](states, present) for mode in self.pooling], 1)
        return self.model.after_pooling(features) if hasattr(self.model, "after_pooling") else features
