"""Two ways to train a retriever until a CPU clock runs out: this product's, and sentence-transformers'."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moco.config import recipes
from moco.config.parse import from_words
from moco.runs.build import with_precision
from moco.system.device import choose_precision, tune_process
from tools.benchmarks.clocked import CPU, ENDLESS, Clock, rival_of, train_until

MAX_TOKENS = 128
WARM_UP = 0.1


@dataclass(frozen=True)
class Task:
    root: Path  # holds train.jsonl, val.jsonl and test.jsonl, whose rows have `text` and `second`
    model: str
    seed: int

    def pairs(self, split: str) -> list[tuple[str, str]]:
        rows = map(json.loads, (self.root / f"{split}.jsonl").read_text().splitlines())
        return [(row["text"], row["second"]) for row in rows]


def ours(task: Task, clock: Clock, words: list[str]) -> tuple[Any, int]:
    """The transformer as trained, and the pairs that it has met. `words` are settings of the `retrieval` recipe."""
    fixed = {"data.root": str(task.root), "model.backbone": task.model, "seed": task.seed, "train.device": "cpu"}
    fixed |= {"data.max_tokens": MAX_TOKENS, "train.epochs": 1, "train.warmup_epochs": WARM_UP, "eval.metrics": []}
    config = with_precision(recipes.load("retrieval", fixed | from_words(words)), CPU)
    tune_process(CPU, config.train.precision)
    encoder, met = train_until(config, clock)
    return encoder.tower(0).backbone.model, met


@dataclass(frozen=True)
class Rival:
    """The settings of sentence-transformers' side. All others are that library's defaults."""

    batch: int = 64
    lr: float = 5e-4
    scale: float = 20.0
    cached: int = 0  # the mini-batch of the cached loss; 0: the plain loss
    both_ways: int = 0
    hardness: float = 0.0  # the strength of its hardness weighting
    hardness_mode: str = "all_negatives"
    mine_at: tuple[float, ...] = ()  # shares of the time at which the model, as it then is, mines hard negatives
    negatives: int = 1
    skip: int = 0
    no_duplicates: int = 1


def theirs(task: Task, clock: Clock, words: list[str]) -> tuple[Any, int]:
    """The same from MultipleNegativesRankingLoss in its own trainer. `words` set the fields of `Rival`."""
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses
    from transformers import PrinterCallback, TrainerCallback

    rival, met = rival_of(Rival, words), 0
    tune_process(CPU, precision := choose_precision("auto", CPU))  # our allocator settings help any trainer
    model = st.SentenceTransformer(task.model, device="cpu")
    model.max_seq_length = MAX_TOKENS
    data = pairs = Dataset.from_dict(dict(zip(("anchor", "positive"), map(list, zip(*task.pairs("train"))))))
    form: dict[str, Any] = {}
    if rival.both_ways:
        form |= {"directions": ("query_to_doc", "doc_to_query"), "partition_mode": "per_direction"}
    if rival.hardness:
        form |= {"hardness_mode": rival.hardness_mode, "hardness_strength": rival.hardness}
    if rival.cached:
        loss = losses.CachedMultipleNegativesRankingLoss(model, rival.scale, mini_batch_size=rival.cached, **form)
    else:
        loss = losses.MultipleNegativesRankingLoss(model, rival.scale, **form)
    optimizer = torch.optim.AdamW(model.parameters(), rival.lr, weight_decay=0, fused=True)

    def rate(step: int) -> float:
        return min(clock.progress() / WARM_UP, (1 - clock.progress()) / (1 - WARM_UP))

    class Stop(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **rest: Any) -> None:
            control.should_training_stop = clock.progress() >= until

    for stage, until in enumerate((*rival.mine_at, 1.0)):
        if stage:
            options = {"num_negatives": rival.negatives, "range_min": rival.skip, "output_format": "n-tuple"}
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
                data = st.util.mine_hard_negatives(pairs, model, batch_size=128, verbose=False, **options)
        if not until:
            continue
        with tempfile.TemporaryDirectory() as folder:
            settings = st.SentenceTransformerTrainingArguments(
                folder,
                max_steps=ENDLESS,
                per_device_train_batch_size=rival.batch,
                batch_sampler="no_duplicates" if rival.no_duplicates else "batch_sampler",
                seed=task.seed + 1000 * stage,
                use_cpu=True,
                bf16=precision == "bf16",
                **{"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True},
            )
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
            trainer = st.SentenceTransformerTrainer(
                model, settings, data, loss=loss, callbacks=[Stop()], optimizers=(optimizer, schedule)
            )
            trainer.remove_callback(PrinterCallback)
            met += trainer.train().global_step * rival.batch
    return model[0].auto_model, met


TRAINERS = {"moco": ours, "st": theirs}
