"""Where a report goes, and its plots as files for a paper. A report replaces only its own earlier version."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from moco.config.identity import short_hash
from moco.errors import MocoError
from moco.runs.folder import MANIFEST, RunFolder
from moco.studies.report.plots import Plot
from moco.studies.report.spreadsheet import write_rows
from moco.system.files import atomic
from moco.system.formats import read_json, write_json

log = logging.getLogger("moco")
PAGE, TABLE, FIGURES = "report.html", "results.csv", "figures"
_RECORD = ".report.json"  # what the report in a folder is of, and which figures are its own


def _record(out: Path) -> dict[str, list[str]]:
    return read_json(out / _RECORD) if (out / _RECORD).is_file() else {}


def claim(paths: Sequence[Path], out: Path | None) -> Path:
    """The report's folder. One that compared some of these paths may grow into this one."""
    sources = sorted({str(path.resolve()) for path in paths})
    if len(sources) == 1 and (out is None or str(out.resolve()) in sources):
        return paths[0]
    out = out or Path("reports", f"{paths[0].resolve().name[:64]}-and-{len(sources) - 1}-{short_hash(sources)}")
    if out.is_file():
        raise MocoError(f"out={out} is a file. Name a folder.")
    if RunFolder(out).config_file.exists() or (out / MANIFEST).exists():
        raise MocoError(f"{out} is a run or a sweep, with a report of its own. Choose another `out`.")
    record = _record(out)
    ours = "of" in record and set(record["of"]) <= set(sources)
    if not ours and (taken := next((name for name in (PAGE, TABLE) if (out / name).exists()), None)):
        raise MocoError(f"{out / taken} exists, and is no earlier report of these runs. Choose another `out`.")
    out.mkdir(parents=True, exist_ok=True)
    write_json(out / _RECORD, record | {"of": sources})
    return out


def _stems(plots: Sequence[Plot]) -> list[str]:
    plain = [re.sub(r"\W+", "_", plot.title.lower())[:80].strip("_") for plot in plots]
    return [f"{stem}_{count + 1}" if (count := plain[:at].count(stem)) else stem for at, stem in enumerate(plain)]


def save_figures(out: Path, plots: Sequence[Plot]) -> None:
    folder, record, stems = out / FIGURES, _record(out), _stems(plots)
    names, earlier = [f"{stem}.{kind}" for stem in stems for kind in ("svg", "pdf", "csv")], record.get(FIGURES, [])
    present = {path.name for path in folder.glob("*")}
    if foreign := sorted(present.intersection(names).difference(earlier)):
        log.warning(
            "No figures were saved, since %s is not from this report. Move it, or set `out`.", folder / foreign[0]
        )
        return
    for name in present.intersection(earlier).difference(names):
        (folder / name).unlink()
    write_json(out / _RECORD, record | {FIGURES: names})
    for stem, plot in zip(stems, plots):
        folder.mkdir(exist_ok=True)
        for kind, content in (("svg", plot.svg), ("pdf", plot.chart.render("pdf"))):
            with atomic(folder / f"{stem}.{kind}") as file:
                file.write(content)
        table = plot.chart.table
        columns = list(dict.fromkeys(name for row in [max(table, key=len), *table] for name in row))
        write_rows(folder / f"{stem}.csv", [columns, *([row.get(name) for name in columns] for row in table)])
