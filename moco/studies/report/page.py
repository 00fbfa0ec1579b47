"""One self-contained page: no scripts, nothing fetched, and every piece of text escaped."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from moco.studies.report.compare import Arm, chosen
from moco.studies.report.findings import findings
from moco.studies.report.plots import Plot, plots, tsne_plot
from moco.studies.report.results import Result
from moco.studies.report.tables import changes_table, staleness_table, summary_table
from moco.studies.report.warned import warnings
from moco.studies.sweep.plan import describe
from moco.studies.sweep.split import SPLIT
from moco.system.formats import read_json

_NOTE = (
    "± is a 95% t interval over seeds. Differences are paired by seed and not corrected for the number of comparisons. "
    "Encodings are encoder passes for each training sample, refresh included."
)


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def line(tag: str, cells: Sequence[Any]) -> str:
        texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    return f'<div class="scroll"><table>{line("th", header)}{"".join(line("td", row) for row in rows)}</table></div>'


def _list(lines: Sequence[str], kind: str) -> str:
    return f'<ul class="{kind}">{"".join(f"<li>{escape(line)}</li>" for line in lines)}</ul>' if lines else ""


def _figure(plot: Plot) -> str:
    source = "data:image/svg+xml;base64," + base64.b64encode(plot.svg).decode()
    caption = f"<figcaption><b>{plot.title}.</b> {plot.caption}</figcaption>"
    return f'<figure>{caption}<img alt="{plot.title}" src="{source}"></figure>'


def details_section(title: str, scores: dict[str, float], details: dict[str, Any]) -> str:
    """The numbers of one evaluation, with its picture only ever beside them."""
    parts = [_table(["metric", "value"], scores.items())] if scores else []
    if history := details.get("task_accuracy"):
        header = ["accuracy after", *(f"on task {index + 1}" for index in range(len(history)))]
        parts.append(_table(header, ([f"task {index + 1}", *row] for index, row in enumerate(history))))
    if details.get("confused"):
        parts.append(
            _table(["most confused", "errors"], ([f"{a} / {b}", count] for a, b, count in details["confused"]))
        )
    if scores and details.get("tsne"):
        parts.append(_figure(tsne_plot(details["tsne"], details["classes"])))
    layout = "" if history else "grid"
    return f'<h2>{escape(title)}</h2><div class="{layout}">{"".join(parts)}</div>' if parts else ""


def _staleness_section(arms: list[Arm], metric: str | None) -> str:
    header, rows = staleness_table(arms, metric)
    note = "Means over steps and seeds. In brackets: the worst single measurement of any seed."
    return f'<h2>Staleness</h2>{_table(header, rows)}<p class="note">{note}</p>' if rows else ""


def _changes_section(arms: list[Arm], metric: str) -> str:
    header, rows = changes_table(arms, metric)
    return f'<h2>One change at a time</h2><div class="prose">{_table(header, rows)}</div>' if rows else ""


def _split_of(evaluation: dict[str, Any], result: Result) -> str | None:
    """Format 1 did not record it, and scored other data on its test split."""
    settings = evaluation["settings"]
    implied = "test" if settings.keys() & {"data.root", "data.name"} else result.split
    return evaluation.get("split") or settings.get(SPLIT) or implied


def _run_sections(result: Result, may_show_test: bool) -> list[str]:
    folder, sections = result.folder, []
    if folder.details_file.exists():
        details = read_json(folder.details_file)
        title = f"Final evaluation on the {result.split} split {describe(result.values)}"
        sections.append(details_section(title, details["scores"], details))
    for evaluation in map(read_json, sorted(folder.path.glob("eval-*.json"))):
        if (split := _split_of(evaluation, result)) != "test" or may_show_test:
            title = f"moco eval {describe(evaluation['settings'])}, on the {split} split"
            sections.append(details_section(title, evaluation["scores"], evaluation))
    return sections


def page(title: str, sections: Iterable[str]) -> str:
    style = Path(__file__).with_name("page.css").read_text()
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{style}</style><body><h1>{escape(title)}</h1>{''.join(sections)}</body></html>"
    )


def report_page(title: str, arms: list[Arm], metric: str | None) -> str:
    results = [result for arm in arms for result in arm.results]
    detailed = [r for r in results if len(results) == 1 or (r.config and r.config.continual.tasks)]
    open_arms = [*chosen(arms, metric), *(arm for arm in arms if len(arms) == 1 or not arm.chooses)]
    testable = {result.folder.path for arm in open_arms for result in arm.results}
    return page(
        title,
        [
            _table(*summary_table(arms, metric)),
            _list(warnings(results), "warnings"),
            _list(findings(arms, metric), "findings"),
            f'<p class="note">{_NOTE}</p>',
            _staleness_section(arms, metric),
            '<h2>Plots</h2><div class="grid">' + "".join(map(_figure, plots(arms, metric))) + "</div>",
            _changes_section(arms, metric) if metric else "",
            *(section for result in detailed for section in _run_sections(result, result.folder.path in testable)),
        ],
    )
