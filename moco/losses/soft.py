"""Soft targets: a query should be as similar to the stored keys as its own key is.

The cross-entropy with the key's softmax needs only that softmax's mean key, which InfoNCE's tiled pass gives.
"""

from dataclasses import replace

import torch
from torch import Tensor

from moco.losses.candidates import Candidates
from moco.losses.infonce import against_negatives


def _terms(
    queries: Tensor, keys: Tensor, candidates: Candidates, temperature: float, key_temperature: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each query: its positive's logit, its negatives' log-sum-exp and mean logit under the key's softmax, and
    whether it has any."""
    positive, log_sum, _ = against_negatives(queries, keys, candidates, temperature)
    with torch.no_grad():
        *_, target = against_negatives(keys, keys, replace(candidates, log=None), key_temperature)
    return positive, log_sum, (queries * target).sum(1) / temperature, log_sum.isfinite()


def sce(
    queries: Tensor, keys: Tensor, candidates: Candidates, temperature: float, key_temperature: float, softness: float
) -> Tensor:
    """The share `softness` of the target lies on the negatives, as the key ranks them (Denize et al., 2023)."""
    positive, log_sum, expected, any_negative = _terms(queries, keys, candidates, temperature, key_temperature)
    return (torch.logaddexp(log_sum, positive) - positive + softness * any_negative * (positive - expected)).mean()


def ressl(queries: Tensor, keys: Tensor, candidates: Candidates, temperature: float, key_temperature: float) -> Tensor:
    """The key is no candidate, and only gives the target (Zheng et al., 2021)."""
    _, log_sum, expected, any_negative = _terms(queries, keys, candidates, temperature, key_temperature)
    return torch.where(any_negative, log_sum - expected, 0).mean()
