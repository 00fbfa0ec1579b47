"""Sentences that state a relation between two entities."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Config
from moco.data.content import numbered
from moco.data.draws import hashed
from moco.data.format_one import splits_by_content
from moco.data.holdout import Samples, divide
from moco.data.notices import leave_out
from moco.data.readers.records import Record, Table, distinct
from moco.data.readers.splits import contents_of, joined, read_splits
from moco.data.readers.tables import SUFFIXES, read_table
from moco.data.source import Classification, Items, Seeds, Source, fingerprint
from moco.data.sources.tokens import Span, Tokens, text_spec
from moco.errors import MocoError

COLUMNS = ("text", "head", "tail")


def _mentions(record: Record, column: str) -> list[Span]:
    """Where an entity occurs, whole words first."""
    entity = re.escape(record[column])
    for pattern in (rf"(?<!\w){entity}(?!\w)", entity):
        if found := [match.span() for match in re.finditer(pattern, record["text"], re.IGNORECASE)]:
            return found
    raise record.error(f"the {column} {record[column]!r} does not occur in the text.")


def mark(record: Record) -> tuple[str, list[Span]]:
    """The text with `@ head @` and `# tail #`, and those spans. Ordinary tokens leave the vocabulary as it is."""
    pairs = [(head, tail) for head in _mentions(record, "head") for tail in _mentions(record, "tail")]
    spans = next(((h, t) for h, t in pairs if h[1] <= t[0] or t[1] <= h[0]), pairs[0])
    text, marked, places = record["text"], "", {}
    edges = [(span[end], not end, entity, end) for entity, span in enumerate(spans) for end in (0, 1)]
    cursor = 0
    for position, _, entity, end in sorted(edges):
        marked, cursor = marked + text[cursor:position], position
        places[entity, end] = len(marked) + 2 * end
        marked += f" {'@#'[entity]}" if end else f"{'@#'[entity]} "
    return marked + text[cursor:], [(places[entity, 0], places[entity, 1]) for entity in (0, 1)]


def relation_tokens(records: Iterable[Record], config: Config, device: torch.device) -> Tokens:
    texts, spans = zip(*map(mark, records))
    return Tokens(texts, config.model.backbone, config.data.max_tokens, device, spans)


def _describes_labels(path: Path) -> bool:
    return path.stem.lower() == "labels" and path.suffix.lower() in SUFFIXES


class Relations(Source):
    needs_dropout = True

    def __init__(self, config: Config, device: torch.device, like: Any = None) -> None:
        def read(path: Path, required: tuple[str, ...] = COLUMNS, optional: str = "split") -> Table:
            return read_table(path, config.columns, (*required, "label"), (optional,)).with_ids(config.data, "label")

        root = Path(config.data.root or "")
        splits = read_splits(root, read, config.data, used=_describes_labels)
        table, declared = joined(splits)
        # A sentence stays in one split whichever entities it marks, though each pair of them is a sample of its own.
        contents = contents_of(table, {"text": table.keys("text")}, config.data)
        samples = Samples(table.inventory(declared), contents, declared, distinct(table.cells["label"])[1])
        self.census = census = divide(samples, config.data, splits_by_content(like))
        train, held_out = table.take(census.train), table.take(census.scored)
        self.content = numbered(hashed(*map(train.keys, COLUMNS))) if splits_by_content(like) else None
        index = {name: label for label, name in enumerate(sorted(set(splits["train"].texts("label"))))}
        for record in held_out:
            if record["label"] not in index:
                raise record.error(f"the label {record['label']!r} does not occur in training.")
        self.labels = np.array([index[label] for label in train.texts("label")])
        self._tokens = relation_tokens(train, config, device)
        self.size, self.inputs = len(train), [text_spec(config.data.max_tokens, entities=True)]
        self.fingerprint = fingerprint([[record[column] for column in COLUMNS] for record in train], self.labels)

        folder = root if root.is_dir() else root.parent
        files = sorted(filter(_describes_labels, folder.iterdir()))
        described: list[Record] = []
        if files:
            meanings = read(files[0], ("description",), "name")
            described, self.census = list(meanings), replace(census, inventory=census.inventory + meanings.inventory())
        leave_out(files[1:], "that would describe the labels again")
        names = {record["label"]: record["name"] for record in described if "name" in record}
        self.classes = [names.get(name, name) for name in index]
        if described and config.method_part.traits.descriptions:
            self.descriptions = _descriptions(described, index, config, device)
        if held_out:
            answers = relation_tokens(held_out, config, device).items(np.array([index[r["label"]] for r in held_out]))
            self.benchmark = Classification(self._tokens.items(self.labels), answers, list(self.classes))

    def views(self, ids: np.ndarray, seeds: Seeds) -> list[Tensor]:
        return [self._tokens(ids) for _ in seeds]


def _descriptions(records: list[Record], index: dict[str, int], config: Config, device: torch.device) -> Items:
    if missing := sorted(index.keys() - {record["label"] for record in records}):
        raise MocoError(f"{records[0].path} does not describe the label {missing[0]}.")
    used = [record for record in records if record["label"] in index]
    texts = [f"{r['name']}: {r['description']}" if "name" in r else r["description"] for r in used]
    tokens = Tokens(texts, config.model.backbone, config.data.max_tokens, device)
    return tokens.items(np.array([index[record["label"]] for record in used]))
