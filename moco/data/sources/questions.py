"""Questions with the passages that answer them, scored by a search of the whole held-out corpus."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Config
from moco.data.content import numbered, text_keys
from moco.data.draws import hashed
from moco.data.holdout import Samples, divide
from moco.data.notices import counted
from moco.data.readers.delimited import read_text
from moco.data.readers.records import Table, distinct
from moco.data.readers.splits import contents_of, joined, read_splits
from moco.data.readers.tables import has_column, is_tabbed, read_lines, read_table
from moco.data.source import Retrieval, Seeds, Source, fingerprint
from moco.data.sources.sentences import has_negatives
from moco.data.sources.tokens import Tokens, text_spec
from moco.errors import MocoError

log = logging.getLogger("moco")
_PAIR = ("text", "second")


def _read_corpus(path: Path, config: Config) -> Table:
    """Its passages stand in the column that the pairs have them in, or else in `text`."""
    if not path.is_file():
        raise MocoError(f"data.corpus: {path} is not a file. Name a table of passages, or a .txt with one a line.")
    columns = config.columns
    if path.suffix.lower() == ".txt" and not is_tabbed(text := read_text(path), columns):
        return read_lines(path, text, (), "second")
    if not has_column(path, columns.second) and has_column(path, "text"):
        columns = columns.model_copy(update={"second": "text"})
    return read_table(path, columns, ("second",))


def _read(config: Config) -> tuple[Table, Samples, list[str]]:
    """The pairs, their splits, and the passages of the corpus file."""
    data, extra = config.data, Path(config.data.corpus) if config.data.corpus else None
    splits = read_splits(
        Path(data.root or ""),
        lambda path: read_table(path, config.columns, _PAIR, ("negative", "score", "split")),
        data,
        used=lambda path: extra is not None and path.resolve() == extra.resolve(),
    )
    table, declared = joined(splits)
    inventory, passages = table.inventory(declared), []
    if table.has("score"):
        if data.min_score is None:
            raise MocoError("The pairs have scores. Set data.min_score to say which passages count as right.")
        declared = np.where(table.numbers("score") >= data.min_score, declared, -1)
        if not (declared == 0).any():
            raise MocoError(f"No training pair reaches data.min_score={data.min_score:g}.")
        log.info("%d of %d pairs score at least data.min_score=%g.", (declared >= 0).sum(), len(table), data.min_score)
    if extra:  # its rows are in no split, but a run notices when they change
        corpus = _read_corpus(extra, config)
        passages = corpus.texts("second")
        inventory, declared = inventory + corpus.inventory(), np.concatenate([declared, np.full(len(corpus), -1)])
    contents = contents_of(table, {column: table.keys(column) for column in _PAIR}, data)
    return table, Samples(inventory, contents, declared), passages


def _negatives(train: Table) -> list[str]:
    """The step has a place for one in every row. Where the data has none, any training passage takes it."""
    given, passages = train.cells["negative"].to_pylist(), distinct(train.column("second"))[0]
    if lacking := given.count(""):
        log.info("%d of %d pairs have no hard negative. Each gets a random passage instead.", lacking, len(given))
    drawn = hashed(np.arange(len(given))) % np.uint64(len(passages))
    return [text or passages[index] for text, index in zip(given, drawn.tolist())]


def _answers(content: np.ndarray | None) -> np.ndarray | None:
    """Where each question has one right passage, equal content says all that there is to know."""
    if content is None:
        return None
    pairs = np.unique(content[:, :2], axis=0)
    return pairs if (pairs[1:, 0] == pairs[:-1, 0]).any() else None


class Questions(Source):
    """A row is a question and one right passage. A question with several has a row for each."""

    def __init__(self, config: Config, device: torch.device, like: Any = None) -> None:
        data = config.data
        prefixes = {"query": data.query_prefix or "", "passage": data.passage_prefix or ""}

        def tokens(texts: list[str], view: int) -> Tokens:
            prefix = prefixes["passage" if view else "query"]
            return Tokens([prefix + text for text in texts], config.model.backbone, data.max_tokens, device)

        table, samples, corpus = _read(config)
        self.census = census = divide(samples, data, by_content=True)
        train, held_out = table.take(census.train), table.take(census.scored)
        columns = [*map(train.texts, _PAIR), *([_negatives(train)] if has_negatives(train, config, not like) else [])]
        self._columns = [tokens(texts, view) for view, texts in enumerate(columns)]
        self.size, self.view_count, self.fingerprint = len(train), len(columns), fingerprint(columns)
        self.inputs = [text_spec(data.max_tokens) | {"prefixes": prefixes}]
        self.content = numbered(*map(text_keys, columns))
        self.answers = _answers(self.content)
        if not held_out:
            return
        questions, question_of = distinct(held_out.column("text"))
        right = held_out.texts("second")
        # Sorted, since ties go to the lower index, and the right passages must not stand first.
        passages = sorted({*right, *held_out.cells["negative"].to_pylist(), *corpus} - {""})
        place = {text: index for index, text in enumerate(passages)}
        log.info("%s search %s.", counted(len(questions), "held-out question"), counted(len(passages), "passage"))
        relevant = np.stack([question_of, [place[text] for text in right]], 1)
        self.benchmark = Retrieval(tokens(questions, 0).items(), tokens(passages, 1).items(view=1), relevant)

    def views(self, ids: np.ndarray, seeds: Seeds) -> list[Tensor]:
        return [self._columns[view](ids) for view in seeds]
