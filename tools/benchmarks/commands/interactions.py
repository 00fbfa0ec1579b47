"""A table of 50 choices for each user, beside pandas and a DataLoader."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from tools.benchmarks.commands import plain

SMALL, UNIT, EMBEDDED, METRICS = 10_000, "choices", "ratings.csv", "recall_at_10"
SETTINGS = "movielens"
_EACH, _SIDES = 50, ("userId", "movieId")


def make(data: Path, count: int) -> None:
    random, users = np.random.default_rng(0), count // _EACH
    fame = 1 / np.arange(10, 10 + 2 * users)
    items = np.concatenate([random.choice(len(fame), _EACH, False, fame / fame.sum()) for _ in range(users)])
    columns = {
        "userId": np.arange(count) // _EACH,
        "movieId": items,
        "rating": 4,
        "timestamp": random.permutation(count),
    }
    pd.DataFrame(columns).to_csv(data / "ratings.csv", index=False)


def _read(data: Path, names: list[list[str]] | None = None) -> tuple[Tensor, Tensor]:
    """Rows (user, item): those to train on, and each user's latest tenth."""
    table = pd.read_csv(data / "ratings.csv").sort_values("timestamp")
    known = [np.array(side, dtype=int) for side in names] if names else [table[side].unique() for side in _SIDES]
    pairs = np.stack([pd.Index(ids).get_indexer(table[side]) for side, ids in zip(_SIDES, known)], 1)
    latest = (table.groupby("userId").cumcount(ascending=False) < _EACH // 10).to_numpy()
    return torch.from_numpy(pairs[~latest]), torch.from_numpy(pairs[latest])


def _trained(run: Path) -> tuple[list[list[str]], list[Tensor]]:
    state = plain.saved(run)
    return [side["names"] for side in state["inputs"]], [plain.weights(state, f"{n}.backbone")["weight"] for n in "01"]


def train(data: Path, out: Path) -> None:
    """Its negatives are any items, which is cheaper than leaving out those that the user chose."""
    seen, latest = _read(data)
    users, items = towers = nn.ModuleList(nn.Embedding(int(n) + 1, 64) for n in torch.cat([seen, latest]).amax(0))

    def loss(pairs: Tensor) -> Tensor:
        queries, chosen = F.normalize(users(pairs[:, 0])), F.normalize(items(pairs[:, 1]))
        others = F.normalize(items(torch.randint(items.num_embeddings, (len(pairs),))))
        logits = torch.cat([(queries * chosen).sum(1, keepdim=True), queries @ others.T], 1) / 0.15
        return F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))

    optimizer = torch.optim.AdamW(towers.parameters(), 0.01, weight_decay=0, fused=True)
    plain.epoch(TensorDataset(seen), loss, towers, optimizer, out, 512)


def evaluate(data: Path, run: Path) -> dict[str, float]:
    names, (users, items) = _trained(run)
    seen, latest = _read(data, names)
    relevant, scores = [set() for _ in users], {}
    for user, item in latest.tolist():
        relevant[user].add(item)
    popular = seen[:, 1].bincount(minlength=len(items)).float().repeat(len(users), 1)
    for name, similarity in (("", F.normalize(users) @ F.normalize(items).T), ("popular_", popular)):
        similarity[seen[:, 0], seen[:, 1]] = -torch.inf
        scores[f"{name}recall_at_10"] = plain.recall_at_10(similarity, relevant)
    return scores


def embed(data: Path, run: Path, out: Path) -> None:
    table, features, labels = pd.read_csv(data / "ratings.csv"), [], []
    for side, names, weight in zip(_SIDES, *_trained(run)):
        ids = table[side].unique()
        features.append(weight[pd.Index(np.array(names, dtype=int)).get_indexer(ids)])
        labels += [f"{side}:{one}" for one in ids]
    np.savez(out, features=torch.cat(features).numpy(), names=labels)
