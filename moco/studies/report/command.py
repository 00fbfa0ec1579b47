"""`moco report`."""

import textwrap
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from moco.studies.report.choice import with_test_scores
from moco.studies.report.compare import group_arms, quality_metric
from moco.studies.report.findings import findings
from moco.studies.report.page import report_page
from moco.studies.report.results import Result, read_metric, read_results, write_csv
from moco.studies.report.tables import staleness_table, summary_table
from moco.studies.report.warned import warnings
from moco.system.files import write_text


def _drawn(header: list[str], rows: list[list[str]]) -> Table:
    # Numbers stay whole, and their titles wrap.
    numbers = (Column(textwrap.fill(title, 16), justify="right", no_wrap=True) for title in header[1:])
    table = Table(
        Column(header[0], overflow="fold"), *numbers, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False
    )
    for row in rows:
        table.add_row(*row)
    return table


def report(path: Path) -> list[Result]:
    results = read_results(path)
    metric = quality_metric(results, read_metric(path))
    arms = group_arms(results := with_test_scores(results, metric))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    for header, rows in (summary_table(arms, metric), staleness_table(arms, metric)):
        if rows:
            console.print(_drawn(header, rows))
    write_csv(path / "results.csv", results)
    write_text(path / "report.html", report_page(path.resolve().name, arms, metric))
    warned = [f"Warning: {line}" for line in warnings(results)]
    console.print("\n".join([*findings(arms, metric), *warned, f"Wrote {path / 'report.html'}"]), soft_wrap=True)
    return results
