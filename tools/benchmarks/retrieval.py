"""Retrievers trained for equal CPU time, beside sentence-transformers. See docs/retrieval.md.

python -m tools.benchmarks.retrieval DIR --split val "st batch=128 lr=1e-3" "moco train.lr=1e-3"
"""

import argparse
import importlib
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from moco.system.device import peak_memory_mb
from tools.benchmarks.retrievers import CPU, MAX_TOKENS, TRAINERS, Clock, Task

MODEL = "google/bert_uncased_L-2_H-128_A-2"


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


def contend(contender: str, task: Task, split: str, seconds: float) -> list[float]:
    """The clock covers loading the model, reading and tokenising the data, mining and training."""
    side, *words = contender.split()
    share = float(words.pop(0).removeprefix("time=")) if words and words[0].startswith("time=") else 1.0
    torch.manual_seed(task.seed)
    clock = Clock(share * seconds)
    model, met = TRAINERS[side](task, clock, words)
    cost = [met / len(task.pairs("train")), clock.elapsed(), peak_memory_mb(CPU)]
    return [*recalls(model, AutoTokenizer.from_pretrained(task.model), task.pairs(split)), *cost]


def row(contender: str, results: list[list[float]]) -> str:
    first, tenth, epochs, seconds, memory = map(statistics.fmean, zip(*results))
    each = ", ".join(f"{result[0]:.1f}" for result in results)
    return f"| `{contender}` | {first:.1f} ({each}) | {tenth:.1f} | {epochs:.2f} | {seconds:.0f} | {memory:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, help="holds train.jsonl, val.jsonl and test.jsonl, with text and second")
    parser.add_argument("contenders", nargs="+", help="moco or st, then perhaps time=SHARE, then its settings")
    parser.add_argument("--model", default=MODEL, help="a transformer that is to be pooled by its mean")
    parser.add_argument("--split", default="val", choices=["val", "test"])
    parser.add_argument("--seconds", type=float, default=50)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if not all(words.split() and words.split()[0] in TRAINERS for words in options.contenders) or options.seeds < 1:
        parser.error(f"each contender begins with {' or '.join(TRAINERS)}, and needs a seed")
    torch.set_num_threads(1)
    # Each run is forked from here, so that all start with the same imports and none pays for them.
    for module in ("datasets", "sentence_transformers.sentence_transformer.trainer", "moco.data.sources.text"):
        importlib.import_module(module)
    print("| Contender | Recall@1 (seeds) | Recall@10 | Epochs | CPU seconds | Peak MB |\n" + "| --- " * 6 + "|")
    results: dict[str, list[list[float]]] = {contender: [] for contender in options.contenders}
    for seed in range(options.seeds):  # contenders take turns, so that a machine's moods fall on all
        for contender, found in results.items():
            task = Task(options.root, options.model, seed)
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                found.append(process.submit(contend, contender, task, options.split, options.seconds).result())
            if seed == options.seeds - 1:
                print(row(contender, found), flush=True)


if __name__ == "__main__":
    main()
