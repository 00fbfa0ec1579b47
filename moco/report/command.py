"""`moco report`."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from moco.files import write_text
from moco.report.compare import group_arms, quality_metric
from moco.report.findings import findings
from moco.report.page import report_page
from moco.report.results import Result, read_results, write_csv
from moco.report.tables import summary_table


def report(path: Path) -> list[Result]:
    results = read_results(path)
    arms, metric = group_arms(results), quality_metric(results)
    header, rows = summary_table(arms, metric)
    numbers = (Column(title, justify="right", no_wrap=True) for title in header[1:])
    table = Table(
        Column(header[0], overflow="fold"), *numbers, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False
    )
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)
    write_csv(path / "results.csv", results)
    write_text(path / "report.html", report_page(path.resolve().name, arms, metric))
    console.print("\n".join([*findings(arms, metric), f"Wrote {path / 'report.html'}"]), soft_wrap=True)
    return results
