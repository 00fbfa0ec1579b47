"""The samples of many parts, end to end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from moco.data.containers.part import Part
from moco.data.readers.sample import Sample


@dataclass(frozen=True)
class Container(Sequence[Sample]):
    """Like the list of a folder's files, but it holds no Python object for a sample until that is asked for."""

    base: Path  # the folder that names start from
    parts: list[Part]
    part: np.ndarray  # of each sample
    number: np.ndarray  # within its part
    starts: np.ndarray  # of each part, among the rows of all

    @classmethod
    def of(cls, base: Path, parts: list[Part]) -> "Container":
        counts = np.array([len(part.index) for part in parts])
        number = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
        return cls(base, parts, np.arange(len(parts), dtype=np.int32).repeat(counts), number, counts.cumsum() - counts)

    def __len__(self) -> int:
        return len(self.part)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return self.take(np.arange(*row.indices(len(self))))
        return self.parts[self.part[row]].sample(int(self.number[row]))

    def take(self, rows: np.ndarray) -> "Container":
        return replace(self, part=self.part[rows], number=self.number[rows])

    def has(self, column: str) -> bool:
        return any(column in part.index.column_names for part in self.parts)

    def _whole(self, column: str, default: Any) -> pa.ChunkedArray:
        chunks = [
            part.index[column].chunks if column in part.index.column_names else [pa.repeat(default, len(part.index))]
            for part in self.parts
        ]
        return pa.chunked_array([chunk for some in chunks for chunk in some if len(chunk)])

    def numbers(self, column: str, default: Any = None) -> np.ndarray:
        return self._whole(column, default).to_numpy()[self.starts[self.part] + self.number]

    def texts(self, column: str) -> pa.ChunkedArray:
        return self._whole(column, "").take(self.starts[self.part] + self.number)

    def title(self, part: Part) -> str:
        return str(part.path.relative_to(self.base)) + f":{part.member}" * bool(part.member)

    def names(self) -> list[str]:
        """A file as its table names it, and a packed sample by its file and its member or row."""
        titles, own = list(map(self.title, self.parts)), self.texts("name").to_pylist()
        if self.has("path"):
            return own
        return [f"{titles[part]}:{name or row}" for part, row, name in zip(self.part, self.number, own)]
