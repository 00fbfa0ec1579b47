"""Which passages are right for which question, where a question may have several."""

import torch
from torch import Tensor

_APART = 1 << 31  # more than any id


class Answers:
    def __init__(self, pairs: Tensor) -> None:
        """`pairs` (M, 2) are the ids of a question and of a right passage."""
        self._keys = (pairs[:, 0] * _APART + pairs[:, 1]).sort().values

    def _known(self, questions: Tensor, passages: Tensor) -> Tensor:
        keys = (questions * _APART + passages).contiguous()
        return self._keys[torch.searchsorted(self._keys, keys).clamp_max(len(self._keys) - 1)] == keys

    def between(self, first: Tensor, second: Tensor) -> Tensor:
        """(N, K), for pairs (N, 2) and (K, 2): where the passage of either is right for the question of the other."""
        return self._known(first[:, :1], second[:, 1]) | self._known(second[:, 0], first[:, 1:])
