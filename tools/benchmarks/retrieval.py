"""Retrievers trained for equal CPU time, beside sentence-transformers. See docs/measurements.md.

python -m tools.benchmarks.retrieval DIR --split val "st batch=128 lr=1e-3" "moco train.lr=1e-3"
"""

import argparse
import importlib
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from moco.system.device import peak_memory_mb
from tools.benchmarks.clocked import CPU, Clock, compare, parse
from tools.benchmarks.retrievers import MAX_TOKENS, TRAINERS, Task

MODEL = "google/bert_uncased_L-2_H-128_A-2"
COLUMNS = {"Recall@1 (seeds)": ".1f", "Recall@10": ".1f", "Epochs": ".2f", "CPU seconds": ".0f", "Peak MB": ".0f"}


@torch.no_grad()
def embed(model: Any, tokenizer: Any, texts: list[str]) -> torch.Tensor:
    parts = []
    for start in range(0, len(texts), 128):
        some = texts[start : start + 128]
        inputs = tokenizer(some, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        states = model(input_ids=inputs.input_ids, attention_mask=inputs.attention_mask).last_hidden_state
        parts.append(F.normalize((states.float() * inputs.attention_mask[..., None]).sum(1), dim=1))
    return torch.cat(parts)


def recalls(model: Any, tokenizer: Any, pairs: list[tuple[str, str]]) -> list[float]:
    """At 1 and at 10, in percent, by a search of all the split's passages. It is the same code for both sides."""
    questions, passages = (sorted(set(column), key=lambda text: (len(text), text)) for column in zip(*pairs))
    found = (embed(model.eval(), tokenizer, questions) @ embed(model, tokenizer, passages).T).topk(10).indices
    right = set(pairs)
    hits = torch.tensor([[(text, passages[i]) in right for i in row] for text, row in zip(questions, found.tolist())])
    return [100 * hits[:, :cut].any(1).float().mean().item() for cut in (1, 10)]


def contend(options: argparse.Namespace, side: str, words: list[str], seed: int, seconds: float) -> list[float]:
    """The clock covers loading the model, reading and tokenising the data, mining and training."""
    task, clock = Task(options.root, options.model, seed), Clock(seconds)
    model, met = TRAINERS[side](task, clock, words)
    cost = [met / len(task.pairs("train")), clock.elapsed(), peak_memory_mb(CPU)]
    return [*recalls(model, AutoTokenizer.from_pretrained(task.model), task.pairs(options.split)), *cost]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, help="holds train.jsonl, val.jsonl and test.jsonl, with text and second")
    parser.add_argument("--model", default=MODEL, help="a transformer that is to be pooled by its mean")
    options = parse(parser, TRAINERS, seconds=50)
    for module in ("datasets", "sentence_transformers.sentence_transformer.trainer", "moco.data.sources.text"):
        importlib.import_module(module)
    compare(partial(contend, options), options, COLUMNS)


if __name__ == "__main__":
    main()
