"""Pairs of sentences of 3 to 60 words, beside sentence-transformers, which encodes with the starting weights."""

import csv
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tools.benchmarks.commands import plain

SMALL, UNIT, EMBEDDED, METRICS = 192, "pairs", "train.csv", "spearman"
SETTINGS = "sbert model.backbone={data}/model data.min_score=null"
WIDTH = 64


@cache
def _vocabulary() -> np.ndarray:
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (8000, 6))
    return np.unique(["".join(word) for word in letters])


def sentences(count: int, random: np.random.Generator) -> list[str]:
    lengths = random.lognormal(2.5, 0.6, count).clip(3, 60).astype(int)
    return [" ".join(random.choice(_vocabulary(), length)) for length in lengths]


def make_model(folder: Path) -> None:
    """A BERT of two layers."""
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_vocabulary().tolist()]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 4 * WIDTH}
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)


def write(path: Path, **columns: Any) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values())])


def read(path: Path) -> dict[str, list[str]]:
    with path.open(newline="") as file:
        return {name: cells for name, *cells in zip(*csv.reader(file))}


def make(data: Path, count: int) -> None:
    random = np.random.default_rng(0)
    make_model(data / "model")
    write(data / "train.csv", text=sentences(count, random), second=sentences(count, random))
    write(data / "test.csv", text=sentences(count, random), second=sentences(count, random), score=random.random(count))


def _model(data: Path) -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(data / "model"), device="cpu")


def train(data: Path, out: Path) -> None:
    """Its model and loss in a plain loop, which spares it the cost of its trainer."""
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = _model(data).train()
    ranking, pairs = MultipleNegativesRankingLoss(model), list(zip(*read(data / "train.csv").values()))

    def loss(*columns: tuple[str, ...]) -> torch.Tensor:
        return ranking([model.preprocess(list(texts)) for texts in columns], None)

    plain.epoch(pairs, loss, model, torch.optim.AdamW(model.parameters(), 5e-5, weight_decay=0, fused=True), out)


def evaluate(data: Path, run: Path) -> dict[str, float]:
    from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator

    first, second, scores = read(data / "test.csv").values()
    evaluator = EmbeddingSimilarityEvaluator(first, second, list(map(float, scores)), plain.BATCH)
    return {"spearman": 100 * evaluator(_model(data))["spearman_cosine"]}


def embed(data: Path, run: Path, out: Path) -> None:
    texts = read(data / "train.csv")["text"]
    np.savez(out, features=_model(data).encode(texts, batch_size=plain.BATCH), names=texts)
