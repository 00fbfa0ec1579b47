"""Where a report goes, which files there are its own, and CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from moco.config.identity import short_hash
from moco.errors import MocoError
from moco.runs.folder import MANIFEST, Row, RunFolder
from moco.system.files import OwnFiles
from moco.system.formats import read_json, write_json

PAGE, CSV, TEX, FIGURES, ABLATION = "report.html", "results.csv", "results.tex", "figures", "ablation.txt"
_SOURCES = ".report.json"  # what the report in a folder of its own is of. In format 2, also which figures it wrote.
_EARLIER_RELEASES = {
    PAGE: rb"<!doctype html>\s*<html lang=\"en\">.*?<style>body \{ font: 15px/1\.5 system-ui",
    CSV: rb"[^\n]*\bstatus,folder\r\n",
    ABLATION: rb"Arm +\S+ +Against the recipe ",
}


def _sources(folder: Path) -> Row:
    return read_json(folder / _SOURCES) if (folder / _SOURCES).is_file() else {}


def report_files(folder: Path) -> OwnFiles:
    """Refuses a folder where a user's file is in the way of the report."""

    def from_earlier_release(name: str, content: bytes) -> bool:
        if name in _EARLIER_RELEASES:
            return re.match(_EARLIER_RELEASES[name], content.lstrip(), re.DOTALL) is not None
        return name in [f"{FIGURES}/{figure}" for figure in _sources(folder).get(FIGURES, [])]

    if folder.is_file():
        raise MocoError(f"out={folder} is a file. Name a folder.")
    files = OwnFiles(folder, from_earlier_release)
    files.require_free(PAGE, CSV, TEX)
    return files


def claim_folder(paths: Sequence[Path], out: Path | None) -> OwnFiles:
    """The report's folder. One that compared some of these paths may grow into this one."""
    sources = sorted({str(path.resolve()) for path in paths})
    if len(sources) == 1 and (out is None or str(out.resolve()) in sources):
        return report_files(paths[0])
    out = out or Path("reports", f"{paths[0].resolve().name[:64]}-and-{len(sources) - 1}-{short_hash(sources)}")
    if RunFolder(out).config_file.exists() or (out / MANIFEST).exists():
        raise MocoError(f"{out} is a run or a sweep, with a report of its own. Choose another `out`.")
    files, record = report_files(out), _sources(out)
    if (out / PAGE).exists() and not ("of" in record and set(record["of"]) <= set(sources)):
        raise MocoError(f"{out / PAGE} exists, and is no earlier report of these runs. Choose another `out`.")
    out.mkdir(parents=True, exist_ok=True)
    write_json(out / _SOURCES, record | {"of": sources})
    return files


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def write_rows(file: BinaryIO, rows: Iterable[Sequence[Any]]) -> None:
    """As CSV, and each as it comes, so they need not fit in memory."""
    text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    csv.writer(text).writerows(map(_inert, row) for row in rows)
    text.detach()


def as_csv(rows: Sequence[Row], columns: Sequence[str]) -> bytes:
    file = io.BytesIO()
    write_rows(file, [columns, *([row.get(column) for column in columns] for row in rows)])
    return file.getvalue()
