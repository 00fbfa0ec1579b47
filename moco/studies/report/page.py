"""One self-contained page: no scripts, nothing fetched, and every piece of text escaped."""

import base64
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader

from moco.runs.scores import known_scores
from moco.runs.sheets.sheet import Sheet
from moco.studies.naming import SPLIT, describe
from moco.studies.report import tables
from moco.studies.report.findings import Findings
from moco.studies.report.plots import Plot, how_to_read, plots, tsne_plot
from moco.studies.report.results import Result
from moco.studies.report.study import Study
from moco.studies.report.tables import Table
from moco.studies.same_data import names_other_data
from moco.system.formats import read_json

_STALENESS = (
    "Stored negatives were encoded by an earlier state of the encoder, so they go stale. These are means over the "
    "run, on training data. In brackets is the worst single measurement."
)
_CONTROLS = (
    "The recipe takes its negatives from a store of features from earlier steps. That makes them more and older, and "
    "usually comes with a slowly moving key encoder (momentum). Each control changes some of this and keeps the rest."
)
_OTHER_SCORES = {
    "alignment": "Distance between the features of two views of one sample. Lower is better.",
    "uniformity": "How unevenly the features cover the sphere. Lower is better.",
    "effective_rank": "How many dimensions the features use. Higher is better.",
    "average_accuracy": "Mean of the accuracies after each task. Higher is better.",
    "forgetting": "How far the accuracy on earlier tasks fell from its best. Lower is better.",
}


class Lines(NamedTuple):
    lines: Sequence[str]
    kind: str


class Downloads(NamedTuple):
    files: Sequence[str]


class Section(NamedTuple):
    heading: str
    blocks: Sequence[Table | Lines | Downloads | Plot | Sheet | str]
    layout: str = ""


def details_section(title: str, scores: dict[str, float], details: dict[str, Any]) -> Section:
    """The numbers of one evaluation, with its picture only ever beside them."""
    meanings = {name: score.explanation for name, score in known_scores().items()} | _OTHER_SCORES
    explained = {name: meanings[name] for name in scores if name in meanings}
    blocks: list[Table | Plot] = [Table(["score", "value"], list(scores.items()), explained)] if scores else []
    if history := details.get("task_accuracy"):
        header = ["accuracy after", *(f"on task {index + 1}" for index in range(len(history)))]
        blocks.append(Table(header, [[f"task {index + 1}", *row] for index, row in enumerate(history)]))
    if confused := details.get("confused"):
        rows = [[f"“{first}” and “{second}”", count] for first, second, count in confused]
        blocks.append(Table(["most confused classes", "mix-ups, either way"], rows))
    if scores and details.get("tsne"):
        blocks.append(tsne_plot(details["tsne"], details["classes"]))
    return Section(title, blocks, "" if history else "grid")


def _split_of(evaluation: dict[str, Any], result: Result) -> str:
    """Format 1 did not record it, and scored other data on its test split."""
    settings = evaluation["settings"]
    implied = "test" if names_other_data(settings) else result.split
    return evaluation.get("split") or settings.get(SPLIT) or implied


def _evaluation_sections(result: Result, may_show_test: bool) -> list[Section]:
    folder, sections = result.folder, []
    if folder.details_file.exists():
        details = read_json(folder.details_file)
        title = f"Final evaluation on the {result.split} split {result.name}"
        sections.append(details_section(title, details["scores"], details))
    for evaluation in map(read_json, sorted(folder.path.glob("eval-*.json"))):
        split = _split_of(evaluation, result)
        if split != "test" or may_show_test:
            title = f"moco eval {describe(evaluation['settings'])}".strip()
            sections.append(details_section(f"{title}, on the {split} split", evaluation["scores"], evaluation))
    return sections


def _table_section(heading: str, table: Table, layout: str = "", note: str = "") -> Section:
    return Section(heading, [note, table] if table.rows else [], layout)


def report_sections(study: Study, findings: Findings, downloads: list[str], more: list[Section]) -> list[Section]:
    answer = [Lines(findings.answer, "answer"), Lines(findings.caveats, "caveats")]
    compared = len(study.scored) > 1 or any(len(arm.finished) > 1 for arm in study.scored)
    sections = [
        Section("", [Lines([" ".join(findings.introduction)], "introduction")]),
        Section("Result", [*answer, Lines(findings.warnings, "warnings"), tables.VERDICTS if compared else ""]),
        Section("Scores and cost", [tables.summary_table(study), Downloads(downloads)]),
    ]
    if study.is_comparison:
        sections += [
            _table_section("Settings that differ", tables.settings_table(study.arms), "wrapped"),
            _table_section("All scores", tables.scores_table(study.arms)),
            _table_section("Cost", tables.cost_table(study.arms)),
        ]
    if findings.is_ablation:
        changed = Table(["setting", "its own values"], [[arm.name, arm.values["variant"]] for arm in study.arms])
        sections.append(_table_section("The controls", changed, "prose", _CONTROLS))
    sections += [
        _table_section("Staleness", tables.staleness_table(study), note=_STALENESS),
        Section("Plots", [" ".join(how_to_read(study)), *plots(study)], "grid"),
        *more,
    ]
    if not findings.is_ablation:  # which has made its own comparisons
        sections.append(_table_section("One change at a time", tables.changes_table(study), "prose"))
    for arm in study.arms:
        may_show_test = len(study.arms) == 1 or arm in study.chosen or not arm.can_be_chosen
        for result in arm.results:
            if len(study.results) == 1 or (result.config and result.config.continual.tasks):
                sections += _evaluation_sections(result, may_show_test)
    return sections


def page(title: str, sections: Iterable[Section], folder: Path = Path()) -> str:
    """Links are relative to `folder`, where the page will lie."""
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    templates.filters["unbroken"] = lambda text: text.replace(" ± ", "\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}")
    templates.filters["link"] = lambda path: quote(os.fsencode(os.path.relpath(path.resolve(), folder.resolve())))
    return templates.get_template("page.html").render(title=title, sections=sections)
