"""A series as an image of one row. Only images have a channels-last layout, in which both passes are faster."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RowConv(nn.Conv1d):
    """With the weights of `Conv1d`. From (N, C, T) or (N, C, 1, T), to the latter."""

    def forward(self, input: Tensor) -> Tensor:
        row = (input[:, :, None] if input.ndim == 3 else input).contiguous(memory_format=torch.channels_last)
        return F.conv2d(row, self.weight[:, :, None], self.bias, (1, self.stride[0]), (0, int(self.padding[0])))
