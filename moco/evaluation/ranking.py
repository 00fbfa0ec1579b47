"""Retrieval metrics, in percent. Queries with no relevant item are skipped and counted."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from moco.data.draws import subset
from moco.evaluation.neighbours import nearest
from moco.evaluation.polling import Poll, never

CUTS = (1, 5, 10)
_MAX_QUERIES = 10_000


def ranking_scores(ranked: Iterable[tuple[Tensor, Tensor]], with_map: bool = False) -> dict[str, float]:
    """From blocks of (relevance by rank (Q, k), each query's number of relevant items (Q,))."""
    scores: dict[str, list[Tensor]] = {}
    skipped = 0
    for relevance, relevant in ranked:
        skipped += int((relevant == 0).sum())
        hits, wanted = relevance[relevant > 0].float(), relevant[relevant > 0, None]
        ranks = torch.arange(1, hits.shape[1] + 1)
        discount = (ranks <= 10) / (ranks + 1).log2()
        found = {f"recall_at_{cut}": hits[:, :cut].amax(1) for cut in CUTS}
        found["ndcg_at_10"] = (hits @ discount) / ((ranks <= wanted).float() @ discount)
        found["mrr_at_10"] = (hits / ranks)[:, :10].amax(1)
        if with_map:
            found["map_at_r"] = (hits * hits.cumsum(1) / ranks * (ranks <= wanted)).sum(1) / wanted[:, 0]
        for name, values in found.items():
            scores.setdefault(name, []).append(values)
    means = {name: 100 * float(torch.cat(parts).mean()) for name, parts in scores.items()}
    return {name: value for name, value in means.items() if not math.isnan(value)} | {"skipped_queries": skipped}


def class_retrieval(features: Tensor, labels: np.ndarray, device: torch.device, poll: Poll = never) -> dict[str, float]:
    """Each query against all other features; those of its class are relevant."""
    chosen, known = subset(len(labels), _MAX_QUERIES), torch.from_numpy(labels)
    relevant = (known.bincount()[known] - 1)[chosen]
    itself = np.stack([np.arange(len(chosen)), chosen], 1)
    neighbours = nearest(features[chosen], features, max(int(relevant.max()), *CUTS), device, itself, poll=poll)
    return ranking_scores(
        (
            ((known[found] == known[chosen][rows, None]) & scores.isfinite(), relevant[rows])
            for rows, scores, found in neighbours
        ),
        with_map=True,
    )


def pair_retrieval(
    queries: Tensor,
    candidates: Tensor,
    relevant: np.ndarray,
    excluded: np.ndarray,
    device: torch.device,
    normalise: bool = True,
    poll: Poll = never,
) -> dict[str, float]:
    """`relevant` and `excluded` are rows (query, candidate)."""
    width = len(candidates)
    wanted = torch.from_numpy(np.unique(relevant[:, 0] * width + relevant[:, 1]))
    counts, first = (wanted // width).bincount(minlength=len(queries)), torch.arange(len(queries))[:, None] * width
    return ranking_scores(
        (torch.isin(first[rows] + found, wanted) & scores.isfinite(), counts[rows])
        for rows, scores, found in nearest(queries, candidates, max(CUTS), device, excluded, normalise, poll)
    )
