"""Nearest neighbours by cosine, in bounded memory. Ties go to the lower index."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from moco.evaluation.features import blocks
from moco.evaluation.polling import Poll, never
from moco.losses.logits import unit
from moco.system.private import dot_rows

_KEPT_ELEMENTS = 1 << 22
_SIMILARITIES = 1 << 23


def _top(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k highest of each row, in order of index."""
    values, indices = scores.topk(min(k + 1, scores.shape[1]))
    if values.shape[1] > k:
        tied = values[:, k] == values[:, k - 1]  # topk would choose among these arbitrarily
        indices[tied] = scores[tied].argsort(dim=1, descending=True, stable=True)[:, : k + 1]
    indices = indices[:, :k].sort().values
    return scores.gather(1, indices), indices


def nearest(
    queries: Tensor,
    gallery: Tensor,
    k: int,
    device: torch.device,
    excluded: np.ndarray | None = None,
    normalise: bool = True,
    poll: Poll = never,
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Blocks of (query rows, similarities, gallery indices), best first. `excluded` rows (query, item) score −∞."""
    k, prepare = min(k, len(gallery)), unit if normalise else Tensor.float
    pairs = torch.empty(0, 2, dtype=torch.int64) if excluded is None else torch.from_numpy(excluded)
    each = max(1, _KEPT_ELEMENTS // max(k, queries.shape[1]))
    for start in range(0, len(queries), each):
        own = prepare(queries[start : start + each].to(device))
        values, indices = own.new_empty(len(own), 0), own.new_empty(len(own), 0, dtype=torch.int64)
        for columns, tile in blocks(gallery, device):
            tile, rows, kept = prepare(tile), max(1, _SIMILARITIES // len(tile)), values.shape[1]
            # Room is made beforehand: small results left between the large blocks would keep malloc from reusing them.
            values, indices = (pad(part, (0, min(k, len(tile)))) for part in (values, indices))
            for first in range(0, len(own), rows):
                poll()
                scores = dot_rows(own[first : first + rows], tile)
                local = pairs - torch.tensor([start + first, columns.start])
                inside = local[((local >= 0) & (local < torch.tensor(scores.shape))).all(1)].to(device)
                scores[inside[:, 0], inside[:, 1]] = -math.inf
                values[first : first + rows, kept:], indices[first : first + rows, kept:] = _top(scores, k)
                del scores
            indices[:, kept:] += columns.start
            best = values.argsort(dim=1, descending=True, stable=True)[:, :k]
            values, indices = values.gather(1, best), indices.gather(1, best)
        yield slice(start, start + len(own)), values.cpu(), indices.cpu()
