"""A folder as BEIR lays it out: `corpus.jsonl`, `queries.jsonl`, and graded judgements in `qrels/<split>.tsv`."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moco.config.schema import Columns, Data
from moco.data.content import unique
from moco.data.notices import counted
from moco.data.readers.tables import find_tables, read_table
from moco.data.table import SampleTable, filled
from moco.errors import MocoError

log = logging.getLogger("moco")
_TEXTS = Columns(item="_id", name="title")
_JUDGEMENTS = Columns(user="query-id", item="corpus-id")


def is_beir(root: Path) -> bool:
    return (root / "qrels").is_dir()


def _require_ids(table: SampleTable, names: dict[str, str]) -> None:
    for role, name in names.items():
        if len(empty := np.flatnonzero(~filled(table.cells[role]))):
            raise table.error(empty[0], f"there is no {name}.")


def _read_texts(path: Path, role: str) -> SampleTable:
    """A title stands before its text, as BEIR's own retrievers have it."""
    if not path.is_file():
        raise MocoError(f"{path.parent} has a qrels folder, as BEIR's data sets do, but no {path.name}.")
    table = read_table(path, _TEXTS, ("item", "text"), ("name",))
    _require_ids(table, {"item": "_id"})
    ids = table.cells["item"]
    if len(ids.unique()) < len(ids):
        again = int((pc.index_in(ids, ids.combine_chunks()).to_numpy() != np.arange(len(ids))).argmax())
        raise table.error(again, f"the id {ids[again]} is used twice.")
    parts = zip(table.cells["name"].chunks, table.cells["text"].chunks)
    texts = [pc.utf8_trim_whitespace(pc.binary_join_element_wise(title, text, " ")) for title, text in parts]
    return replace(table, cells=pa.table({"id": ids, role: pa.chunked_array(texts)}))


def _looked_up(texts: SampleTable, role: str, ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Empty for an id that is not there."""
    rows = pc.index_in(ids, texts.cells["id"].combine_chunks())
    wanted = unique(rows.drop_null().to_numpy())
    found = texts.take(wanted).cells[role].combine_chunks()
    return pa.chunked_array([found.take(pc.index_in(some, pa.array(wanted))) for some in rows.chunks]).fill_null("")


def read_beir(root: Path, data: Data) -> SampleTable:
    """A row for each judgement. The corpus is its companion, and both have the ids that BEIR knows them by."""
    corpus, queries = _read_texts(root / "corpus.jsonl", "second"), _read_texts(root / "queries.jsonl", "text")
    files = find_tables(root / "qrels", data.model_copy(update={"files": None}))
    table = SampleTable.joined([read_table(path, _JUDGEMENTS, ("user", "item", "score")) for path in files]).below(root)
    asked, judged = table.cells["user"], table.cells["item"]
    _require_ids(table, {"user": "query-id", "item": "corpus-id"})
    if len(unknown := np.flatnonzero(~pc.is_in(asked, queries.cells["id"].combine_chunks()).to_numpy())):
        raise table.error(unknown[0], f"queries.jsonl has no query {asked[unknown[0]]}.")
    if lacking := len(judged) - pc.sum(pc.is_in(judged, corpus.cells["id"].combine_chunks())).as_py():
        log.warning("The corpus lacks the passage of %s. No search can find it.", counted(lacking, "judgement"))
    cells = {"text": _looked_up(queries, "text", asked), "second": _looked_up(corpus, "second", judged)}
    cells |= {"negative": pa.repeat("", len(table)), "score": table.column("score"), "query_id": asked, "id": judged}
    return replace(table, cells=pa.table(cells), companions=[corpus])
