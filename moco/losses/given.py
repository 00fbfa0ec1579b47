"""InfoNCE against the data's own negatives alone."""

from dataclasses import replace

import torch
from torch import Tensor

from moco.losses.candidates import Candidates, contrast
from moco.losses.logits import Temperature, products


def against_given(queries: Tensor, candidates: Candidates, first: int, temperature: Temperature) -> Tensor:
    """`in_batch` with only the rows from `first` on offered. Of those before, a query meets just its own."""
    assert candidates.own is not None
    positive = (queries * candidates.features.index_select(0, candidates.own)).sum(1, keepdim=True)
    similarity = torch.cat([positive, products(queries, candidates.features[first:])], 1)
    rows = slice(first - 1, None)  # the first of these stands for each query's own
    rest = replace(
        candidates,
        features=candidates.features[rows],
        tags=candidates.tags[rows],
        own=torch.zeros_like(candidates.own),
        filled=None if candidates.filled is None else candidates.filled - rows.start,
        priority=None if candidates.priority is None else candidates.priority[rows],
    )
    return contrast(similarity, similarity / temperature, rest.is_own(), rest)
