"""One self-contained page: no scripts, nothing fetched, and every piece of text escaped."""

import base64
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader

from moco.runs.sheets.sheet import Sheet
from moco.studies.naming import SPLIT, describe
from moco.studies.report.compare import Arm, chosen, ranked
from moco.studies.report.findings import findings
from moco.studies.report.plots import Plot, plots, tsne_plot
from moco.studies.report.results import Result
from moco.studies.report.tables import (
    changes_table,
    cost_table,
    scores_table,
    settings_table,
    staleness_table,
    summary_table,
)
from moco.studies.report.warned import warnings
from moco.system.formats import read_json

_STALENESS_NOTE = "Means over steps and seeds. In brackets: the worst single measurement of any seed."
_NOTE = (
    "± is a 95% t interval over seeds. Differences are paired by seed and not corrected for the number of comparisons. "
    "Encodings are encoder passes for each training sample, refresh included."
)


class Table(NamedTuple):
    header: Sequence[str]
    rows: Iterable[Sequence[Any]]


class Lines(NamedTuple):
    lines: Sequence[str]
    kind: str


class Section(NamedTuple):
    heading: str
    blocks: Sequence[Table | Lines | Plot | Sheet | str]
    layout: str = ""


def details_section(title: str, scores: dict[str, float], details: dict[str, Any]) -> Section:
    """The numbers of one evaluation, with its picture only ever beside them."""
    blocks: list[Table | Plot] = [Table(["metric", "value"], scores.items())] if scores else []
    if history := details.get("task_accuracy"):
        header = ["accuracy after", *(f"on task {index + 1}" for index in range(len(history)))]
        blocks.append(Table(header, [[f"task {index + 1}", *row] for index, row in enumerate(history)]))
    if details.get("confused"):
        blocks.append(Table(["most confused", "errors"], [[f"{a} / {b}", n] for a, b, n in details["confused"]]))
    if scores and details.get("tsne"):
        blocks.append(tsne_plot(details["tsne"], details["classes"]))
    return Section(title, blocks, "" if history else "grid")


def _split_of(evaluation: dict[str, Any], result: Result) -> str | None:
    """Format 1 did not record it, and scored other data on its test split."""
    settings = evaluation["settings"]
    implied = "test" if settings.keys() & {"data.root", "data.name"} else result.split
    return evaluation.get("split") or settings.get(SPLIT) or implied


def _run_sections(result: Result, may_show_test: bool) -> list[Section]:
    folder, sections = result.folder, []
    if folder.details_file.exists():
        details = read_json(folder.details_file)
        title = f"Final evaluation on the {result.split} split {result.name}"
        sections.append(details_section(title, details["scores"], details))
    for evaluation in map(read_json, sorted(folder.path.glob("eval-*.json"))):
        if (split := _split_of(evaluation, result)) != "test" or may_show_test:
            title = f"moco eval {describe(evaluation['settings'])}, on the {split} split"
            sections.append(details_section(title, evaluation["scores"], evaluation))
    return sections


def page(title: str, sections: Iterable[Section]) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return templates.get_template("page.html").render(title=title, sections=sections)


def _side_by_side(arms: list[Arm]) -> list[Section]:
    tables = {"Settings that differ": settings_table(arms), "All scores": scores_table(arms), "Cost": cost_table(arms)}
    return [Section(title, [Table(header, rows)], "wrapped") for title, (header, rows) in tables.items() if rows]


def report_sections(arms: list[Arm], metric: str | None, neighbours: Sequence[Sheet | str]) -> list[Section]:
    results = [result for arm in arms for result in arm.results]
    detailed = [r for r in results if len(results) == 1 or (r.config and r.config.continual.tasks)]
    open_arms = [*chosen(arms, metric), *(arm for arm in arms if len(arms) == 1 or not arm.chooses)]
    testable = {result.folder.path for arm in open_arms for result in arm.results}
    staleness, changes = Table(*staleness_table(arms, metric)), Table(*changes_table(arms, metric)) if metric else None
    notes = [Lines(warnings(results), "warnings"), Lines(findings(arms, metric), "findings")]
    return [
        Section("", [Table(*summary_table(arms, metric)), *notes, _NOTE]),
        *(_side_by_side(ranked(arms, metric)) if results[0].origin else []),
        Section("Staleness", [staleness, _STALENESS_NOTE] if staleness.rows else []),
        Section("Plots", plots(arms, metric), "grid"),
        Section("Neighbours", neighbours),
        Section("One change at a time", [changes] if changes and changes.rows else [], "prose"),
        *(section for result in detailed for section in _run_sections(result, result.folder.path in testable)),
    ]
