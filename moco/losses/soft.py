"""Soft targets: a query should be as similar to the stored keys as its own key is.

The cross-entropy with the key's softmax needs only that softmax's mean key, which InfoNCE's tiled pass gives.
"""

from dataclasses import replace

import torch
from torch import Tensor

from moco.losses.candidates import Candidates
from moco.losses.infonce import against_negatives


def sce(
    queries: Tensor, keys: Tensor, candidates: Candidates, temperature: float, key_temperature: float, softness: float
) -> Tensor:
    """The share `softness` of the target lies on the negatives, as the key ranks them (Denize et al., 2023)."""
    positive, log_sum, _ = against_negatives(queries, keys, candidates, temperature)
    with torch.no_grad():
        *_, target = against_negatives(keys, keys, replace(candidates, log=None), key_temperature)
    soft = softness * log_sum.isfinite() * (positive - (queries * target).sum(1) / temperature)
    return (torch.logaddexp(log_sum, positive) - positive + soft).mean()
