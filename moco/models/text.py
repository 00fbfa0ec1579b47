"""A transformer as a backbone."""

import torch
from torch import Tensor, nn

from moco.pretrained import from_pretrained

PADDING, WORD, HEAD, TAIL = range(4)  # the roles of tokens


class TextBackbone(nn.Module):
    """Reads (N, L, 2): each token's id and role. `pooling` is mean, cls, or entities (head and tail side by side)."""

    def __init__(self, name: str, pretrained: bool, pooling: str) -> None:
        super().__init__()
        if pretrained:
            self.model = from_pretrained("AutoModel", name, dtype=torch.float32)
        else:
            settings = from_pretrained("AutoConfig", name)
            from transformers import AutoModel

            self.model = AutoModel.from_config(settings, trust_remote_code=False, dtype=torch.float32)
        if getattr(self.model, "pooler", None) is not None:
            self.model.pooler.requires_grad_(False)  # unused, but the stock model has it
        self.pooling = pooling

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.is_cpu:  # on a GPU, finding the longest text would make the host wait
            inputs = inputs[:, : int((inputs[..., 1] != PADDING).sum(1).max())]
        tokens, roles = inputs.unbind(-1)
        states = self.model(input_ids=tokens, attention_mask=(roles != PADDING).long()).last_hidden_state.float()
        if self.pooling == "cls":
            return states[:, 0]
        masks = [roles != PADDING]
        if self.pooling == "entities":  # a text without the entity, such as a description, gives all its tokens
            masks = [
                torch.where((roles == role).any(1, keepdim=True), roles == role, masks[0]) for role in (HEAD, TAIL)
            ]
        return torch.cat([(states * m[..., None]).sum(1) / m.sum(1, keepdim=True).clamp_min(1) for m in masks], 1)
