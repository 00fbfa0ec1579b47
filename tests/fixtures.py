"""Tiny data of every kind, and a tiny text model, for the recipes beyond images."""

import csv
import json
from pathlib import Path

import numpy as np
import torch

from tests.helpers import image_folder

WORDS = ["red", "green", "blue", "cat", "dog", "bird", "sees", "eats", "likes", "the", "a", "big", "small", "@", "#"]
TEXT = "model.backbone={root}/bert"
RECIPES = {
    "simcse": f"data.root={{root}}/pairs {TEXT}",
    "sbert": f"data.root={{root}}/pairs {TEXT}",
    **{f"fewrel_{name}": f"data.root={{root}}/relations {TEXT}" for name in ("descriptions", "cpl", "conpl", "supcon")},
    "fewrel_continual": f"data.root={{root}}/relations {TEXT} continual.tasks=3 train.steps=null train.epochs=2",
    "clip": "data.root={root}/captions model.backbone=convnet16 model.pretrained=false model.text_backbone={root}/bert",
    "eeg": "data.root={root}/series data.window=32",
    "movielens": "data.root={root}/ratings",
}

SPARING_MINER = (
    "recipe=retrieval data.root={root}/questions.csv data.corpus={root}/corpus.csv data.shared_columns=second "
    f"{TEXT} eval.metrics=[] negatives.from_corpus=12 negatives.min_effect=0.005 queue.size=32 queue.from_step=1"
)


def recipe_words(name, root):
    from moco.config import recipes

    metrics = ",".join(recipes.read(recipes.find(name))["eval.metrics"])
    return f"recipe={name} eval.metrics={metrics} eval.during=0 {RECIPES[name].format(root=root)}"


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def text_model(folder, dropout=0.1):
    from transformers import BertConfig, BertModel, BertTokenizer

    torch.manual_seed(0)
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    BertModel(BertConfig(vocab_size=len(vocabulary), **sizes, **rates)).save_pretrained(folder)


def tokens_of(texts, model, limit):
    from moco.data.sources.tokens import Texts, Tokenizer, Tokens
    from moco.data.spec import TextSpec

    return Tokens(Texts.of(texts), Tokenizer(str(model), TextSpec(max_tokens=limit), torch.device("cpu")))


def make_everything(root: Path):
    random = np.random.default_rng(0)
    text_model(root / "bert")

    def sentence():
        return " ".join(random.choice(WORDS[:13], random.integers(3, 9)))

    (root / "relations").mkdir()
    for split in ("train", "test"):
        write_csv(root / f"pairs/sts-{split}.csv", [(sentence(), sentence(), 3 + index % 3) for index in range(90)])
        rows = [
            {"text": f"{sentence()} cat {WORDS[6 + i % 6]} dog", "head": "cat", "tail": "dog", "label": i % 6}
            for i in range(72)
        ]
        (root / f"relations/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    write_csv(
        root / "relations/labels.csv",
        [("label", "name", "description"), *((i, WORDS[6 + i], sentence()) for i in range(6))],
    )

    images = sorted(image_folder(root / "captions").glob("*/*/*.png"))
    rows = [
        (p.relative_to(root / "captions"), f"{p.parent.name} {sentence()}", p.parts[-3], p.parent.name) for p in images
    ]
    write_csv(root / "captions/captions.csv", [("image", "caption", "split", "label"), *rows])

    for name, period in (("slow", 16), ("fast", 4)):
        for index in range(10):
            wave = np.sin(np.arange(140)[:, None] * 2 * np.pi / period + [0, index]) + random.normal(0, 0.1, (140, 2))
            write_csv(
                root / f"series/{name}/{index}.csv",
                [("time", "c3", "c4"), *((t, *row) for t, row in enumerate(wave.round(3)))],
            )

    chosen = [
        (f"u{user}", item, 4, time) for user in range(12) for time, item in enumerate(random.permutation(30)[:12])
    ]
    write_csv(root / "ratings/ratings.csv", [("userId", "movieId", "rating", "timestamp"), *chosen])
    write_csv(root / "questions.csv", [("text", "second"), *((sentence(), sentence()) for _ in range(64))])
    write_csv(root / "corpus.csv", [("second",), *((sentence(),) for _ in range(50))])
    return root
