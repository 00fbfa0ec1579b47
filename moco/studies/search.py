"""`moco search`: an exact search, written as it is found."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from moco.config.parse import Settings
from moco.data.draws import subset
from moco.data.notices import counted, printable
from moco.data.source import Items
from moco.data.spec import TextSpec
from moco.errors import MocoError
from moco.evaluation.features import encode_items
from moco.evaluation.neighbours import nearest
from moco.runs.embed import load_for_encoding, read_named
from moco.runs.sheets.neighbours import likeness
from moco.runs.sheets.sheet import Sheet, Tile
from moco.runs.sheets.tiles import Shown, Tiler
from moco.runs.trained import Trained
from moco.studies.report.files import write_rows
from moco.studies.report.page import Section, page
from moco.system.files import atomic, write_text
from moco.system.printing import Ticker

log = logging.getLogger("moco")
_SHOWN_QUERIES, _SHOWN_MATCHES, _SHOWN_CHARACTERS = 50, 6, 600
_SAME_FEATURES = 0.02  # a distance relative to their length: rounding differs between batches


class Match(NamedTuple):
    row: int  # of the gallery
    similarity: float
    is_query: bool  # the gallery has the query itself


Matches = list[Match]  # best first


@dataclass(frozen=True)
class Side:
    items: Items
    names: list[str]

    def read(self, row: int) -> torch.Tensor:
        return self.items.read(np.array([row]))[0]


def _read(trained: Trained, path: Path, gallery: bool) -> Side:
    """Of interactions, the users ask and the items are found. A text that recurs is taken once."""
    items, names = read_named(trained, path, gallery)[-1 if gallery else 0]
    if not names:
        raise MocoError(f"{path} holds nothing to encode.")
    spec = trained.inputs[-1 if items.view else 0]
    if not isinstance(spec, TextSpec):
        return Side(items, list(map(printable, names)))
    rows = {name: row for row, name in enumerate(names)}
    if spec.entities or len(rows) == len(names):
        return Side(items, names)
    log.info("%s repeats %s. Each is taken once.", path, counted(len(names) - len(rows), "text"))
    return Side(items.take(np.array(list(rows.values()))), list(rows))


def _matches(trained: Trained, gallery: Side, queries: Side, top: int, layer: str, cosine: bool) -> Iterator[Matches]:
    """For each query in turn. Where the queries are the gallery, none finds itself."""
    stock, itself = encode_items(trained.encoder, gallery.items, layer), queries is gallery
    asking = stock if itself else encode_items(trained.encoder, queries.items, layer)
    spec = trained.inputs[-1 if gallery.items.view else 0]

    def is_query(query: int, row: int) -> bool:
        """By content, wherever the two lie. Only samples with the query's features are read again."""
        if trained.inputs[-1 if queries.items.view else 0].kind != spec.kind or spec.kind == "id":
            return False
        if isinstance(spec, TextSpec):
            return queries.names[query] == gallery.names[row]
        if (asking[query] - stock[row]).norm() > _SAME_FEATURES * stock[row].norm():
            return False
        return torch.equal(queries.read(query), gallery.read(row))

    ticker = Ticker("Searching", len(asking))
    for rows, values, found in nearest(asking, stock, top + itself, trained.device, None, cosine, ticker.advance):
        for query, (indices, scores) in enumerate(zip(found, values), rows.start):
            matches = zip(indices.tolist(), scores.tolist())
            others = [(row, score) for row, score in matches if not (itself and row == query)][:top]
            yield [Match(row, score, not itself and is_query(query, row)) for row, score in others]
            ticker.advance(1)


def _cut(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"


def _note(match: Match) -> str:
    return f"{match.similarity:.3f} (the query itself)" if match.is_query else f"{match.similarity:.3f}"


def _row(tiler: Tiler, entries: list[tuple[Side, int, str]]) -> list[Tile]:
    """Each entry is a side, a row of it and its similarity. A text is shown as it was written."""
    tiles = tiler.row([Shown(side.read(row), side.items.view) for side, row, _ in entries])
    return [
        Tile(picture=tile.picture, note=f"{score} {side.names[row]}".strip())
        if tile.picture
        else Tile(text=_cut(side.names[row]), note=score)
        for tile, (side, row, score) in zip(tiles, entries)
    ]


def _sheet(trained: Trained, gallery: Side, queries: Side, shown: dict[int, Matches], caption: str) -> Sheet:
    tiler = Tiler(trained.config, trained.inputs)
    rows = [
        _row(tiler, [(queries, query, ""), *((gallery, match.row, _note(match)) for match in matches)])
        for query, matches in shown.items()
    ]
    return Sheet(caption=caption, columns=["query", *map(str, range(1, len(rows[0])))], rows=rows)


def search(run: Path, gallery_path: Path, query_path: Path, out: Path, top: int, overrides: Settings) -> None:
    trained = load_for_encoding(run, overrides)
    gallery, same_file = _read(trained, gallery_path, gallery=True), gallery_path.samefile(query_path)
    one_sided = trained.inputs[-1 if gallery.items.view else 0].kind in ("image", "series")
    queries = gallery if same_file and one_sided else _read(trained, query_path, gallery=False)
    if same_file and queries.names == gallery.names:
        queries = gallery
    layer, cosine = likeness(trained.config, across_towers=queries.items.view != gallery.items.view)
    if "eval.layer" in overrides and layer != trained.config.eval.layer:
        raise MocoError(
            "eval.layer=backbone: the queries and the gallery go through two towers, which match at the head."
        )
    shown: dict[int, Matches] = {query: [] for query in subset(len(queries.names), _SHOWN_QUERIES).tolist()}

    def rows() -> Iterator[tuple[object, ...]]:
        yield "query", "rank", "match", "similarity", "is_query"
        for query, matches in enumerate(_matches(trained, gallery, queries, top, layer, cosine)):
            if query in shown:
                shown[query] = matches[:_SHOWN_MATCHES]
            for rank, (row, score, is_query) in enumerate(matches, 1):
                yield queries.names[query], rank, gallery.names[row], round(score, 6), is_query

    with atomic(out) as file:
        write_rows(file, rows())
    caption = (
        f"{len(shown):,} of the {len(queries.names):,} queries in {query_path}, each with the nearest of the "
        f"{len(gallery.names):,} in {gallery_path}. Numbers are {'cosines' if cosine else 'dot products'} of the "
        f"{layer}'s features. {out.name} has every query."
    )
    sheet = _sheet(trained, gallery, queries, shown, printable(caption))
    write_text(html := out.with_suffix(".html"), page(printable(f"Search with {run}"), [Section("", [sheet])]))
    log.info(
        "Searched %s for each of %s. Wrote %s and %s", f"{len(gallery.names):,}", f"{len(queries.names):,}", out, html
    )
