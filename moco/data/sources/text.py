"""Text as a source: plain sentences, pairs of them, questions with their passages, and relations."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from moco.config.schema import Columns, Config, Data
from moco.data.content import among, cell_keys, numbered, unique
from moco.data.draws import hashed
from moco.data.images.decoded import workers
from moco.data.known import Known
from moco.data.notices import counted, leave_out
from moco.data.readers.beir import is_beir, read_beir
from moco.data.readers.tables import SUFFIXES, has_column, holds_lines, read_lines, read_table, read_tables, with_ids
from moco.data.source import Items, Retrieval, Seeds, Similarity, Source
from moco.data.sources.tokens import Span, Texts, Tokenizer, Tokens
from moco.data.spec import TextSpec, Use
from moco.data.split import scores_of, scoring_enough, split
from moco.data.table import TRAIN, Contents, SampleTable, Splits, distinct, filled
from moco.errors import MocoError
from moco.system.device import upload

log = logging.getLogger("moco")
RELATION = ("text", "head", "tail")
_PAIR = ("text", "second")
_OPTIONAL = ("second", "negative", "score", "split")


def read_sentences(path: Path, config: Config, required: tuple[str, ...] = ("text",)) -> SampleTable:
    """A .txt file of plain sentences has one a line."""
    if len(required) == 1 and holds_lines(path, config.columns):
        return read_lines(path, _OPTIONAL)
    return read_table(path, config.columns, required, _OPTIONAL, headless=(*_PAIR, "score"))


def read_passages(path: Path, config: Config) -> SampleTable:
    """They stand in the column that the pairs have them in, or else in `text`, or one on each line."""
    columns = config.columns
    if holds_lines(path, columns):
        return read_lines(path, (), "second")
    if not has_column(path, columns.second) and has_column(path, "text"):
        columns = columns.model_copy(update={"second": "text"})
    return read_table(path, columns, ("second",))


def _read_pairs(path: Path, config: Config, headless: Sequence[str] = ()) -> SampleTable:
    """Where the usual names are absent, `query`, `pos` and `neg` serve, as BGE's data has them."""
    columns = config.columns
    if columns == Columns() and not has_column(path, "text") and has_column(path, "query") and has_column(path, "pos"):
        columns = Columns(text="query", second="pos", negative="neg")
    return read_table(path, columns, _PAIR, _OPTIONAL, headless)


def contents_of(keys: dict[str, np.ndarray], present: dict[str, np.ndarray], data: Data) -> Contents:
    """From the keys of each column that tells samples apart, in the rows where it is present."""
    owners = {
        name: np.flatnonzero(rows).astype(np.int32) for name, rows in present.items() if name not in data.shared_columns
    }
    if not owners:
        raise MocoError("data.shared_columns must leave a column by which to tell held-out samples from the rest.")
    held = np.concatenate([keys[name][rows] for name, rows in owners.items()])
    return Contents(held, np.concatenate(list(owners.values())))


def require_shareable(data: Data, columns: Sequence[str]) -> None:
    if unknown := [column for column in data.shared_columns if column not in columns]:
        raise MocoError(f"data.shared_columns: {data.name} data is split by {', '.join(columns)}, not by {unknown[0]}.")


class _Text(Source):
    """`columns` has the tokens of each view, or one for all views."""

    columns: list[Tokens]

    def __init__(self, config: Config, device: torch.device, known: Known, names: Sequence[str]) -> None:
        """`names` are the columns that hold text. Their cells are numbered end to end, as `_keys` is."""
        require_shareable(config.data, names)
        self._config, self._device, self._known, self._names = config, device, known, list(names)

    def _identify(self, table: SampleTable) -> SampleTable:
        self._table = table
        self._keys = np.zeros((len(self._names), len(table)), np.uint64)
        self._present = {name: filled(table.cells[name]) for name in self._names}
        keys = dict(zip(self._names, self._keys))
        for name in filter(table.has, self._names):
            keys[name][:] = cell_keys(table.cells[name])
        listed = [name for name in self._names[1:] if re.match(r"""\[['"].*['"]\]$""", table.cells[name][0].as_py())]
        if listed and table.files[0].path.suffix.lower() in (".csv", ".tsv") and self._known.rules.checks_files:
            raise table.error(
                0, f"{listed[0]} holds a list that was written as text. Save lists as JSON Lines or Parquet."
            )
        return replace(
            table, digests=table.cell_digests(keys), contents=contents_of(keys, self._present, self._config.data)
        )

    def _cells(self, name: str, rows: np.ndarray) -> np.ndarray:
        """The numbers of a column's cells, which these rows must have."""
        if len(empty := rows[~self._present[name][rows]]):
            self._table.column(name, empty[:1])
        return rows + self._names.index(name) * len(self._table)

    def _open(self, **fixed: object) -> TextSpec:
        spec = self._known.resolve(TextSpec, self._config.data, **fixed)  # type: ignore[arg-type]
        self.inputs, self._tokenizer = [spec], Tokenizer(self._config.model.backbone, spec, self._device)
        return spec

    def _tokens(self, cells: np.ndarray, use: Use = "text") -> Tokens:
        """The cells of a corpus are numbered after the table's."""
        columns = [self._table.cells[name] for name in self._names]
        columns += [
            corpus.cells["second"] for corpus in self._table.companions if "second" in corpus.cells.column_names
        ]
        pool = pa.chunked_array([chunk for column in columns for chunk in column.chunks], pa.string())
        return Tokens(Texts(pool, cells), self._tokenizer, use=use)

    def _negatives(self, splits: Splits) -> list[np.ndarray]:
        """One for every training row, if any has one. Where the data has none, any training passage takes its place."""
        train, name = splits.train, self._config.columns.negative
        given = self._present["negative"][train]
        if not given.any() and not self._known.inputs and name != Columns().negative:
            raise MocoError(
                f"columns.negative={name}, but no training row of {self._config.data.root} has such a cell."
            )
        cells = train + self._names.index("negative") * len(self._table)
        if len(splits.table.extras.keys):
            given &= ~among(self._keys.ravel()[cells], splits.withheld)
        if not given.any():
            return []
        if not given.all():
            log.info(
                "%d of %d pairs have no hard negative. Each gets a random passage instead.", (~given).sum(), len(train)
            )
            passages = np.zeros(len(self._table), bool)
            passages[train[np.unique(self._keys[1, train], return_index=True)[1]]] = True
            order = pc.sort_indices(self._table.cells["second"]).to_numpy().astype(np.int64)
            drawn = order[passages[order]][hashed(np.arange(len(train))) % np.uint64(passages.sum())]
            cells = np.where(given, cells, self._cells("second", drawn))
        return [cells]

    def _hold(self, views: list[np.ndarray], uses: Sequence[Use] = ("text", "text")) -> None:
        """`views` are the cells of each."""
        self.size = len(views[0])
        self.columns = [self._tokens(cells, uses[min(view, 1)]) for view, cells in enumerate(views)]
        if len(views) > 1:
            self.view_count = len(views)
            if self._known.rules.by_content:
                self.content = numbered(*(self._keys.ravel()[cells] for cells in views))

    def _score_pairs(self, rows: np.ndarray) -> None:
        if (scores := scores_of(self._table, rows)) is not None:
            first, second = (self._tokens(self._cells(name, rows)).items() for name in _PAIR)
            self.benchmark = Similarity(first, second, scores)

    def expect(self, reads: int) -> None:
        for tokens in self.columns:  # evaluation has no use for their tokens
            tokens.lengths()

    def request(self, ids: np.ndarray, seeds: Seeds) -> Callable[[], list[Tensor]]:
        columns = [self.columns[min(view, len(self.columns) - 1)] for view in seeds]
        ahead = any(tokens.by_batch for tokens in columns)
        arrays = (workers(1).map if ahead else map)(lambda tokens: tokens.on_host(ids), columns)
        return lambda: [upload(array, self._device) for array in arrays]

    def views(self, ids: np.ndarray, seeds: Seeds) -> list[Tensor]:
        return self.request(ids, seeds)()


class Sentences(_Text):
    """The two views of a sentence differ by dropout alone. Each of a pair is a sample, and may be left out alone."""

    needs_dropout = True

    def __init__(self, config: Config, device: torch.device, known: Known) -> None:
        super().__init__(config, device, known, _PAIR)
        table = read_tables(config.data, partial(read_sentences, config=config))
        self.splits = splits = split(table, self._identify, config.data, known, "scores")
        train = splits.train
        cells = np.stack([self._cells("text", train), train + len(self._table)], 1)
        cells = cells[np.stack([self._present[name][train] for name in _PAIR], 1)]
        firsts = cells[np.sort(np.unique(self._keys.ravel()[cells], return_index=True)[1])]
        if len(firsts) < len(cells):
            log.info(
                "%d sentences are repeats, which would be false negatives. Each is used once.", len(cells) - len(firsts)
            )
        kept = firsts[~among(self._keys.ravel()[firsts], splits.withheld)]
        if len(train) and not len(kept):
            raise MocoError("Every training sentence is also in a held-out split, so none is left to train on.")
        self._open()
        self._hold([kept])
        self._score_pairs(splits.scored)

    def _identify(self, table: SampleTable) -> SampleTable:
        table = super()._identify(table)
        contents = replace(table.contents, noun="sentences")
        return replace(table, contents=contents, extras=contents)


class SentencePairs(_Text):
    def __init__(self, config: Config, device: torch.device, known: Known) -> None:
        super().__init__(config, device, known, (*_PAIR, "negative"))
        table = read_tables(config.data, partial(_read_pairs, config=config, headless=(*_PAIR, "score")))
        self.splits = splits = split(table, self._identify, config.data, known, "scores", filter_by_score=True)
        views = [*(self._cells(name, splits.train) for name in _PAIR), *self._negatives(splits)]
        self._open()
        self._hold(views)
        self._score_pairs(splits.scored)


class Questions(_Text):
    """A row is a question and a passage, which is right unless its score is below `data.min_score`."""

    def __init__(self, config: Config, device: torch.device, known: Known) -> None:
        root, data = Path(config.data.root or ""), config.data
        if is_beir(root):
            if data.corpus:
                raise MocoError(f"data.corpus would be ignored, since {root} has a corpus of its own.")
            table = read_beir(root, data)
            data = data if data.min_score is not None else data.model_copy(update={"min_score": 1})  # as in trec_eval
        else:
            corpus = Path(data.corpus).resolve() if data.corpus else None
            if corpus and not corpus.is_file():
                raise MocoError(
                    f"data.corpus: {data.corpus} is not a file. Name a table of passages, or a .txt with one a line."
                )
            table = read_tables(data, partial(_read_pairs, config=config), used=lambda path: path.resolve() == corpus)
            table = replace(table, companions=[read_passages(Path(data.corpus), config)] if data.corpus else ())
        super().__init__(config.model_copy(update={"data": data}), device, known, (*_PAIR, "negative"))
        self.splits = splits = split(table, self._identify, data, known, "pairs", filter_by_score=True)
        views = [*(self._cells(name, splits.train) for name in _PAIR), *self._negatives(splits)]
        self._open(measure=lambda given: TextSpec(**{"query_prefix": "", "passage_prefix": ""} | given))
        self._hold(views, ("query", "passage"))
        if self.content is not None:  # where each question has one right passage, equal content says it all
            pairs = unique(self.content[:, 0] * (self.content.max() + 1) + self.content[:, 1])
            answers = np.stack(np.divmod(pairs, self.content.max() + 1), 1)
            self.answers = answers if (answers[1:, 0] == answers[:-1, 0]).any() else None
        if len(splits.scored):
            self.benchmark = self._search(splits.scored)
        if config.negatives.from_corpus:
            self.corpus = self._unused_passages(splits)

    def _unused_passages(self, splits: Splits) -> Items:
        """Those of the corpus that no training row has. No held-out judgement may decide which they are.

        A model that pushed away every passage but the held-out answers would score well for that alone.
        """
        table = self._table
        if not table.companions:
            raise MocoError("negatives.from_corpus needs data.corpus, or a BEIR folder.")
        keys = cell_keys(table.companions[0].cells["second"])
        answered = np.flatnonzero(self._right & self._present["second"])
        held_out = np.intersect1d(answered, np.concatenate([splits.validation, splits.test]))
        absent = held_out[~among(self._keys[1, held_out], np.concatenate([keys, self._keys[1, splits.train]]))]
        if len(absent):
            raise table.error(
                absent[0],
                f"the corpus lacks this held-out answer ({len(absent):,} in all). With negatives.from_corpus, training "
                "would push away every passage but those, which inflates the score. Add them to data.corpus.",
            )
        rows = np.sort(np.unique(keys, return_index=True)[1])
        rows = rows[~among(keys[rows], self._keys[:2, splits.train].ravel())]
        if not len(rows):
            raise MocoError(
                "negatives.from_corpus has nothing to add: every passage of the corpus is in a training row."
            )
        return self._tokens(self._keys.size + rows, "passage").items(view=1)

    def _identify(self, table: SampleTable) -> SampleTable:
        """Questions and right passages are content. A wrong passage is only kept from being a negative in training."""
        table, data, rules = super()._identify(table), self._config.data, self._known.rules
        scored = np.flatnonzero(filled(table.cells["score"]))
        self._grades, self._right = np.ones(len(table)), np.ones(len(table), bool)
        if (grades := scores_of(table, scored)) is not None:
            self._grades[scored], self._right[scored] = grades, scoring_enough(grades, data)
        keys, passage = dict(zip(self._names, self._keys)), self._present["second"]
        asked = self._present["text"] if rules.filters_first else self._present["text"] & self._right
        contents = contents_of(keys, {"text": asked, "second": passage & self._right}, data)
        extras = Contents()
        if not {"second", "negative"} & set(data.shared_columns):
            wrong = {"second": passage & ~self._right, "negative": self._present["negative"]}
            extras = replace(contents_of(keys, wrong, data), noun="hard negatives")
        unusable = ~passage if "id" in table.cells.column_names else ~self._right & (not rules.filters_first)
        return replace(
            table, contents=contents, extras=extras, skipped=np.flatnonzero(unusable & (table.declared == TRAIN))
        )

    def _search(self, rows: np.ndarray) -> Retrieval:
        """Each text is known by its content, or in BEIR's layout by its id. A question never finds itself."""
        table, after = self._table, self._keys.size
        corpus = table.companions[0].cells if table.companions else pa.table({"second": pa.array([], pa.string())})
        questions, listed = self._cells("text", rows), after + np.arange(len(corpus))
        if "id" in corpus.column_names:  # trec_eval gives a tie to the later id, and we to the lower number
            ids = [table.column("query_id", rows), table.column("id", rows), corpus["id"]]
            numbers = -distinct(pa.chunked_array([chunk for some in ids for chunk in some.chunks]))[1]
            asked, judged, known = np.split(numbers, [len(rows), 2 * len(rows)])
        else:
            corpus_keys = cell_keys(table.companions[0].column("second")) if len(corpus) else self._keys[0, :0]
            own = np.concatenate(
                [self._cells("second", rows), self._cells("negative", rows[self._present["negative"][rows]])]
            )
            asked, judged = self._keys[0, rows], self._keys[1, rows]
            listed, known = np.concatenate([own, listed]), np.concatenate([self._keys.ravel()[own], corpus_keys])
        asked, first_question, question_of = np.unique(asked, return_index=True, return_inverse=True)
        known, first_passage = np.unique(known, return_index=True)
        absent = np.setdiff1d(judged, known)
        place = np.where(
            np.isin(judged, absent), len(known) + np.searchsorted(absent, judged), np.searchsorted(known, judged)
        )
        pairs = np.stack([question_of, place], 1)
        log.info("%s search %s.", counted(len(asked), "held-out question"), counted(len(known), "passage"))
        if unanswered := len(asked) - len(np.unique(question_of[self._right[rows]])):
            log.warning(
                "%s no right passage. As in trec_eval, they count as not found.", f"{unanswered:,} of them have"
            )
        hidden = np.unique(question_of[self._right[rows] & (asked[question_of] == judged)])
        if 2 * len(hidden) > len(asked):
            raise table.error(
                rows[(question_of == hidden[0]).argmax()],
                "this question and most others have the id or the text of their right passage, and a question never "
                "finds itself. Where questions and passages are numbered apart, give the questions' ids a prefix.",
            )
        if len(hidden):
            log.warning("%s cannot find a right passage that has its own id or text.", counted(len(hidden), "question"))
        return Retrieval(
            self._tokens(questions[first_question], "query").items(),
            self._tokens(listed[first_passage], "passage").items(view=1),
            pairs[self._right[rows]],
            excluded=np.stack(np.intersect1d(asked, known, return_indices=True)[1:], 1),
            judged=(pairs, self._grades[rows]),
        )


def _mentions(text: str, entity: str) -> list[Span]:
    """Where an entity occurs, whole words first."""
    for pattern in (rf"(?<!\w){re.escape(entity)}(?!\w)", re.escape(entity)):
        if found := [match.span() for match in re.finditer(pattern, text, re.IGNORECASE)]:
            return found
    return []


def mark(text: str, heads: list[Span], tails: list[Span]) -> tuple[str, list[Span]]:
    """The text with `@ head @` and `# tail #`, and those spans. Ordinary tokens leave the vocabulary as it is."""
    pairs = [(head, tail) for head in heads for tail in tails]
    spans = next(((head, tail) for head, tail in pairs if head[1] <= tail[0] or tail[1] <= head[0]), pairs[0])
    edges = [(span[end], not end, entity, end) for entity, span in enumerate(spans) for end in (0, 1)]
    marked, places, cursor = "", {}, 0
    for position, _, entity, end in sorted(edges):
        marked, cursor = marked + text[cursor:position], position
        places[entity, end] = len(marked) + 2 * end
        marked += f" {'@#'[entity]}" if end else f"{'@#'[entity]} "
    return marked + text[cursor:], [(places[entity, 0], places[entity, 1]) for entity in (0, 1)]


def relation_tokens(table: SampleTable, tokenizer: Tokenizer) -> Tokens:
    marked = []
    for row, (text, head, tail) in enumerate(zip(*map(table.texts, RELATION))):
        mentions = _mentions(text, head), _mentions(text, tail)
        for role, entity, found in zip(RELATION[1:], (head, tail), mentions):
            if not found:
                raise table.error(row, f"the {role} {entity!r} does not occur in the text.")
        marked.append(mark(text, *mentions))
    return Tokens(Texts.of([text for text, _ in marked]), tokenizer, [spans for _, spans in marked])


def _describes_labels(path: Path) -> bool:
    return path.stem.lower() == "labels" and path.suffix.lower() in SUFFIXES


class Relations(_Text):
    """A sentence stays in one split whichever entities it marks, though each pair of them is a sample of its own."""

    needs_dropout = True

    def __init__(self, config: Config, device: torch.device, known: Known) -> None:
        def read(path: Path, required: tuple[str, ...] = RELATION, optional: str = "split") -> SampleTable:
            return with_ids(read_table(path, config.columns, (*required, "label"), (optional,)), config.data, "label")

        super().__init__(config, device, known, ["text"])
        root, table = Path(config.data.root or ""), read_tables(config.data, read, used=_describes_labels)
        files = sorted(filter(_describes_labels, (root if root.is_dir() else root.parent).iterdir()))
        leave_out(files[1:], "that would describe the labels again")
        meanings = [read(path, ("description",), "name") for path in files[:1]]
        values, value_of = distinct(table.cells["label"])
        classes = [value for value in values if value]
        table = replace(table, labels=value_of - (len(values) - len(classes)), classes=classes, companions=meanings)
        self.splits = splits = split(table, self._identify, config.data, known)
        self._open(entities=True)
        train, scored = splits.table.take(splits.train), splits.table.take(splits.scored)
        self.size, self.columns = len(train), [relation_tokens(train, self._tokenizer)]
        if known.rules.by_content:
            self.content = numbered(hashed(*(cell_keys(train.cells[name]) for name in RELATION)))
        described = [row for meaning in meanings for row in meaning.records()]
        names = {row["label"]: row["name"] for row in described if row["name"]}
        shown = replace(splits, table=replace(splits.table, classes=[names.get(name, name) for name in train.classes]))
        self.set_classes(
            shown, self.columns[0].items(train.labels), relation_tokens(scored, self._tokenizer).items(scored.labels)
        )
        if meanings and config.method_part.traits.descriptions and self.labels is not None:
            self.descriptions = self._descriptions(meanings[0], train.classes, self.labels)

    def _descriptions(self, meanings: SampleTable, classes: Sequence[str], trained: np.ndarray) -> Items:
        label_of = {name: label for label, name in enumerate(classes)}
        if missing := sorted({classes[label] for label in np.unique(trained)} - set(meanings.texts("label"))):
            raise MocoError(f"{meanings.files[0].path} does not describe the label {missing[0]}.")
        meanings.column("description")
        used = [row for row in meanings.records() if row["label"] in label_of]
        texts = [f"{row['name']}: {row['description']}" if row["name"] else row["description"] for row in used]
        return Tokens(Texts.of(texts), self._tokenizer).items(np.array([label_of[row["label"]] for row in used]))
