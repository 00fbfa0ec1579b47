"""A few samples beside those that an encoder puts nearest to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Config
from moco.data.draws import subset
from moco.data.source import Classification, Items, Retrieval, Source
from moco.evaluation.neighbours import nearest
from moco.models.encoder import Encoder
from moco.runs.sheets.sheet import Sheet
from moco.runs.sheets.tiles import Shown, Tiler
from moco.system.printing import Ticker

_QUERIES, _MATCHES, _BATCH = 12, 5, 64
_GALLERY = {"image": 1000, "text": 1000, "series": 10_000, "id": 100_000}  # what a CPU encodes in under a minute


def likeness(config: Config, across_towers: bool) -> tuple[str, bool]:
    """The layer to compare, and whether by cosine. Two towers match only through their heads."""
    layer = "head" if across_towers else config.eval.layer
    return layer, layer != "head" or config.method.similarity == "cosine"


def _pairs() -> np.ndarray:
    return np.empty((0, 2), dtype=np.int64)


@dataclass(frozen=True)
class _Search:
    """Pairs are rows (query, gallery item)."""

    queries: Items
    gallery: Items
    caption: str  # with {} for the size of the gallery
    right: np.ndarray | None = None
    excluded: np.ndarray = field(default_factory=_pairs)


def _within(pairs: np.ndarray, queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """The pairs of these ascending rows, numbered among them."""
    pairs = pairs[np.isin(pairs[:, 0], queries) & np.isin(pairs[:, 1], gallery)]
    return np.stack([np.searchsorted(queries, pairs[:, 0]), np.searchsorted(gallery, pairs[:, 1])], 1)


def _search(source: Source) -> _Search:
    task, most = source.benchmark, _GALLERY[source.inputs[-1].kind]
    if isinstance(task, Retrieval):
        rows = subset(task.candidates.count, most)
        answered = np.unique(task.relevant[np.isin(task.relevant[:, 1], rows), 0])
        asked = answered[subset(len(answered), _QUERIES)] if len(answered) else subset(task.queries.count, _QUERIES)
        right, excluded = (_within(pairs, asked, rows) for pairs in (task.relevant, task.excluded))
        caption = "Held-out queries, and the nearest of {} candidates. ✓ marks a right answer."
        return _Search(task.queries.take(asked), task.candidates.take(rows), caption, right, excluded)
    if isinstance(task, Classification) and task.unseen:
        gallery = task.held_out.take(subset(task.held_out.count, most))
        asked, labels = subset(gallery.count, _QUERIES), np.asarray(gallery.labels)
        caption = "Held-out samples, and the nearest of {} held-out samples. ✓ marks the same class."
        own = np.stack([np.arange(len(asked)), asked], 1)
        return _Search(gallery.take(asked), gallery, caption, np.argwhere(np.equal.outer(labels[asked], labels)), own)
    if isinstance(task, Classification):
        queries, gallery = (
            one.take(subset(one.count, n)) for one, n in ((task.held_out, _QUERIES), (task.train, most))
        )
        right = np.argwhere(np.equal.outer(np.asarray(queries.labels), np.asarray(gallery.labels)))
        caption = "Held-out samples, and the nearest of {} training samples. ✓ marks the same class."
        return _Search(queries, gallery, caption, right)
    rows, caption = subset(source.size, most), "Training samples, and the nearest of {} training samples."
    asked, towers = subset(len(rows), _QUERIES), len(source.inputs)
    own = np.stack([np.arange(len(asked)), asked], 1)
    queries, gallery = source.samples().take(rows[asked]), source.samples(towers - 1).take(rows)
    return _Search(queries, gallery, caption, own) if towers > 1 else _Search(queries, gallery, caption, excluded=own)


def _features(encoder: Encoder, items: Items, layer: str) -> Tensor:
    """On this rank alone, unlike an evaluation."""
    ticker, parts = Ticker("Encoding samples for their neighbours", items.count), []
    for rows in np.split(np.arange(items.count), range(_BATCH, items.count, _BATCH)):
        parts.append(encoder.embed(items.read(rows), items.view, layer).cpu())
        ticker.advance(len(rows))
    return torch.cat(parts)


def _label(items: Items, row: int, classes: Sequence[str]) -> str:
    return classes[items.labels[row]] if classes and items.labels is not None and items.labels[row] >= 0 else ""


def neighbours_sheet(config: Config, source: Source, encoder: Encoder) -> Sheet:
    """`encoder` is in evaluation mode."""
    search, (layer, cosine) = _search(source), likeness(config, len(source.inputs) > 1)
    queries, gallery, tiler = search.queries, search.gallery, Tiler(config, source.inputs)
    features = _features(encoder, queries, layer), _features(encoder, gallery, layer)
    ((_, values, found),) = nearest(*features, _MATCHES, torch.device("cpu"), search.excluded, cosine)
    right, rows = set() if search.right is None else set(map(tuple, search.right.tolist())), []
    for query, (scores, matches) in enumerate(zip(values.numpy(), found.numpy())):
        matches = matches[np.isfinite(scores)]
        shown = [Shown(queries.read(np.array([query]))[0], queries.view, _label(queries, query, source.classes))]
        for score, match in zip(scores, matches.tolist()):
            label = _label(gallery, match, source.classes)
            note = f"{score:.2f} · {label}" if label else f"{score:.2f}"
            if (query, match) in right:
                note = f"✓ {note}"
            shown.append(Shown(gallery.read(np.array([match]))[0], gallery.view, note))
        rows.append(tiler.row(shown))
    caption = f"{search.caption.format(f'{gallery.count:,}')} Numbers are {'cosines' if cosine else 'dot products'}."
    return Sheet(caption=caption, columns=["query", *map(str, range(1, found.shape[1] + 1))], rows=rows)
