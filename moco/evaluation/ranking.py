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


def _by_pair(pairs: np.ndarray, values: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The pairs as ascending codes, each once with its highest value."""
    codes = pairs[:, 0] * width + pairs[:, 1]
    order = np.lexsort((-values, codes))
    codes, first = np.unique(codes[order], return_index=True)
    return codes, values[order][first]


def _looked_up(codes: np.ndarray, values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """0 for a code that is not there."""
    places = np.searchsorted(codes, wanted)
    return np.where(np.append(codes, -1)[places] == wanted, np.append(values, 0)[places], 0)


def pair_retrieval(
    queries: Tensor,
    candidates: Tensor,
    relevant: np.ndarray,
    excluded: np.ndarray,
    device: torch.device,
    normalise: bool = True,
    poll: Poll = never,
    judged: tuple[np.ndarray, np.ndarray] | None = None,
) -> dict[str, float]:
    """`relevant` and `excluded` are rows (query, candidate).

    With `judged` pairs and their grades, the scores are trec_eval's: a grade is a gain, and every query counts.
    """
    pairs, grades = judged or (relevant, np.ones(len(relevant)))
    width, depth = max(len(candidates), int(pairs[:, 1].max(initial=0)) + 1), max(CUTS)
    found = np.full((len(queries), depth), -2)  # codes of (query, candidate), by rank
    for rows, similarity, best in nearest(queries, candidates, depth, device, excluded, normalise, poll):
        codes = np.arange(len(queries))[rows, None] * width + best.numpy()
        found[rows, : best.shape[1]] = np.where(similarity.isfinite(), codes, -2)
    right, ones = _by_pair(relevant, np.ones(len(relevant)), width)
    hits, counts = _looked_up(right, ones, found), np.bincount(right // width, minlength=len(queries))
    if judged is None:
        return ranking_scores([(torch.from_numpy(hits), torch.from_numpy(counts))])
    scores = ranking_scores([(torch.from_numpy(hits), torch.from_numpy(counts.clip(1)))])
    codes, gains = _by_pair(pairs, grades.clip(0), width)
    order, discount = np.lexsort((-gains, codes // width)), 1 / np.log2(np.arange(2, depth + 2))
    asking = codes[order] // width
    ranks = np.arange(len(order)) - np.searchsorted(asking, asking)
    ideal = np.bincount(asking, gains[order] * np.append(discount, 0)[ranks.clip(max=depth)], len(queries))
    ndcg = _looked_up(codes, gains, found) @ discount / np.where(ideal > 0, ideal, 1)
    return scores | {
        "ndcg_at_10": 100 * float(ndcg.mean()),
        "share_at_10": 100 * float((hits.sum(1) / counts.clip(1)).mean()),
    }
