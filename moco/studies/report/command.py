"""`moco report`."""

import textwrap
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from moco.data.notices import some
from moco.studies.report.choice import with_test_scores
from moco.studies.report.compare import Arm, group_arms, quality_metric, ranked
from moco.studies.report.figures import PAGE, TABLE, claim, save_figures
from moco.studies.report.findings import findings
from moco.studies.report.gathering import gather
from moco.studies.report.neighbours import neighbours
from moco.studies.report.page import page, report_sections
from moco.studies.report.plots import Plot
from moco.studies.report.results import Result, read_metric, read_results, write_csv
from moco.studies.report.tables import settings_table, staleness_table, summary_table
from moco.studies.report.warned import warnings
from moco.system.files import write_text

_ABREAST = 4  # settings that fit side by side in a terminal


def _drawn(header: list[str], rows: list[list[str]]) -> Table:
    # Numbers stay whole, and their titles wrap.
    numbers = (Column(textwrap.fill(title, 16), justify="right", no_wrap=True) for title in header[1:])
    table = Table(
        Column(header[0], overflow="fold"), *numbers, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False
    )
    for row in rows:
        table.add_row(*row)
    return table


def _print(console: Console, arms: list[Arm], metric: str | None) -> None:
    results = [result for arm in arms for result in arm.results]
    differing = [settings_table(ranked(arms, metric))] if results[0].origin and len(arms) <= _ABREAST else []
    for header, rows in (summary_table(arms, metric), *differing, staleness_table(arms, metric)):
        if rows:
            console.print(_drawn(header, rows))
    warned = [f"Warning: {line}" for line in warnings(results)]
    for line in (*findings(arms, metric), *warned):
        console.print(line, soft_wrap=True)


def report(*paths: Path, out: Path | None = None, with_neighbours: bool = False) -> list[Result]:
    """One run or sweep, or several side by side. Neighbours are for a single run."""
    several = len({path.resolve() for path in paths}) > 1
    results = gather(paths) if several else read_results(paths[0])
    out = claim(paths, out)
    metric = quality_metric(results, next(filter(None, map(read_metric, paths)), None))
    arms = group_arms(results := with_test_scores(results, metric))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    _print(console, arms, metric)
    write_csv(out / TABLE, results)
    shown = [neighbours(results[0], out)] if with_neighbours and len(results) == 1 else []
    sections = report_sections(arms, metric, shown)
    title = some(list(dict.fromkeys(result.origin for result in results))) or paths[0].resolve().name
    write_text(out / PAGE, page(title, sections))
    save_figures(out, [block for section in sections for block in section.blocks if isinstance(block, Plot)])
    console.print(f"Wrote {out / PAGE}", soft_wrap=True)
    return results
