"""A retriever's training step without a store, beside sentence-transformers' on the same model, pairs and precision."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np
import torch

from moco.system.device import DTYPES, tune_process
from tools.benchmarks import ours
from tools.benchmarks.commands import text
from tools.benchmarks.race import Pace, Work, race
from tools.benchmarks.stream import Lines

_NO_STORE = ["negatives.strategy=batch", "negatives.fresh=false", "negatives.count=null"]
_PAIRS = 4096


def _theirs(words: list[str], device: torch.device) -> Work:
    """Its model and loss in a plain loop, which spares it the cost of its trainer."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from sentence_transformers.util import batch_to_device

    config = ours.settings(words, device)
    tune_process(device, config.train.precision)
    model = SentenceTransformer(config.model.backbone, device=str(device)).train()
    model.max_seq_length, size, dtype = config.data.max_tokens, config.train.batch_size, DTYPES[config.train.precision]
    loss, optimizer = MultipleNegativesRankingLoss(model), torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    columns, starts = text.read(Path(config.data.root or "")).values(), itertools.cycle(range(0, _PAIRS, size))

    def step() -> None:
        start = next(starts)
        inputs = [batch_to_device(model.preprocess(column[start : start + size]), device) for column in columns]
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            value = loss(inputs, None)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, size


def retriever(pace: Pace, scratch: Path, extra: list[str]) -> Lines:
    """On made-up sentences of 3 to 60 words."""
    random, table = np.random.default_rng(0), scratch / "pairs.csv"
    text.write(table, text=text.sentences(_PAIRS, random), second=text.sentences(_PAIRS, random))
    own = [word for word in extra if not word.startswith("data.root=")]
    words = ["recipe=retrieval", *_NO_STORE, "eval.metrics=[]", f"data.root={table}", *own]
    sides = {"ours": partial(ours.training, words, pace.device), "theirs": partial(_theirs, words, pace.device)}
    laps = race(sides, pace)
    yield "A retriever's step", f"{laps['ours'].rate:,.0f} pairs/s"
    yield "Its speed over sentence-transformers", laps["ours"].over(laps["theirs"])
