"""`moco report`: printed, and saved as a page, tables and figures."""

import logging
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as TerminalTable

from moco.data.notices import some
from moco.errors import MocoError
from moco.runs.folder import RunFolder
from moco.studies.report import tables
from moco.studies.report.comparison import gather
from moco.studies.report.files import CSV, FIGURES, PAGE, TEX, as_csv, claim_folder
from moco.studies.report.findings import Findings
from moco.studies.report.neighbours import neighbours
from moco.studies.report.page import Section, page, report_sections
from moco.studies.report.plots import Plot
from moco.studies.report.results import read_manifest, read_results, results_table
from moco.studies.report.study import Study
from moco.system.files import OwnFiles

log = logging.getLogger("moco")
_ABREAST = 4  # settings that fit side by side in a terminal
_GUTTER = 3  # characters around a column of a terminal's table, at most


def _for_terminal(table: tables.Table, width: int) -> Iterator[TerminalTable]:
    """Words and numbers stay whole: titles and names wrap, and columns that do not fit go into a further table."""
    titles = [textwrap.fill(title, 10, break_long_words=False, break_on_hyphens=False) for title in table.header]
    names, *columns = zip(titles, *table.rows)
    room = width - max(len(word) for name in names for word in name.split())
    groups: list[list[Sequence[str]]] = []
    left = 0
    for column in columns:
        needed = _GUTTER + max(len(line) for cell in column for line in cell.split("\n"))
        if needed > left:
            groups.append([])
            left = room
        groups[-1].append(column)
        left -= needed
    for group in groups or [[]]:
        numbers = (Column(column[0], justify="right", no_wrap=True) for column in group)
        first = Column(names[0], overflow="fold")
        drawn = TerminalTable(first, *numbers, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
        for row in list(zip(names, *group))[1:]:
            drawn.add_row(*row)
        yield drawn


def _print(study: Study, findings: Findings) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    shown = [tables.summary_table(study), tables.staleness_table(study)]
    if study.is_comparison and len(study.arms) <= _ABREAST:
        shown.insert(1, tables.settings_table(study.arms))
    console.print(" ".join(findings.introduction), soft_wrap=not console.is_terminal)
    for table in shown:
        if table.rows:
            console.print(*_for_terminal(table, console.width))
    for line in (*findings.answer, *findings.caveats, *(f"Warning: {line}" for line in findings.warnings)):
        console.print(line, soft_wrap=not console.is_terminal or "moco eval" in line)  # a command is for copying


def _save_figures(files: OwnFiles, plots: Sequence[Plot]) -> None:
    """Each as SVG, PDF and CSV. Those of an earlier report that this one lacks are removed."""
    stems: list[str] = []
    saved: set[str] = set()
    for plot in plots:
        stems.append(stem := re.sub(r"\W+", "_", plot.title.lower())[:80].strip("_"))
        path = f"{FIGURES}/{stem}" if stems.count(stem) == 1 else f"{FIGURES}/{stem}_{stems.count(stem)}"
        points = plot.chart.table
        columns = list(dict.fromkeys(name for row in [max(points, key=len), *points] for name in row))
        contents = {f"{path}.svg": plot.svg, f"{path}.pdf": plot.chart.render("pdf")}
        contents[f"{path}.csv"] = as_csv(points, columns)
        try:
            files.require_free(*contents)
        except MocoError as error:
            log.warning('The plot "%s" was not saved. %s', plot.title, error)
            continue
        for name, content in contents.items():
            files.write(name, content)
        saved.update(contents)
        plot.files = path
    for name in {f"{FIGURES}/{path.name}" for path in (files.folder / FIGURES).glob("*")} - saved:
        files.remove(name)


def _run_or_sweep(path: Path) -> Path:
    if run := RunFolder.of_checkpoint(path):
        log.info("%s is a checkpoint, so the report is of its whole run, and the scores are the last step's.", path)
        return run.path
    return path


def report(*given: Path, out: Path | None = None, with_neighbours: bool = False, quiet: bool = False) -> Study:
    """One run or sweep, or several side by side. Neighbours are for a single run."""
    paths = list(map(_run_or_sweep, given))
    several = len({path.resolve() for path in paths}) > 1
    results = gather(paths) if several else read_results(paths[0])
    manifests = list(map(read_manifest, paths))
    named_metric = next((manifest["metric"] for manifest in manifests if manifest.get("metric")), None)
    study = Study(results, named_metric).with_test_scores()
    findings = Findings.of(study, {} if several else manifests[0])
    if not quiet:
        _print(study, findings)

    files = claim_folder(paths, out)
    files.write(CSV, as_csv(*results_table(study.results)))
    files.write(TEX, tables.as_tex(tables.summary_table(study), findings.introduction).encode())
    more = []
    if with_neighbours and len(results) == 1:
        more.append(Section("Neighbours", [neighbours(results[0], files.folder)]))
    sections = report_sections(study, findings, [CSV, TEX], more)
    _save_figures(files, [block for section in sections for block in section.blocks if isinstance(block, Plot)])
    title = some(list(dict.fromkeys(result.origin for result in results))) or paths[0].resolve().name
    files.write(PAGE, page(title, sections, files.folder).encode(errors="backslashreplace"))
    log.info("Wrote %s", files.folder / PAGE)
    return study
