"""TEMPORARY"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from moco.studies.report import files
from moco.system.files import atomic


def write_rows(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    with atomic(path) as file:
        files.write_rows(file, rows)
