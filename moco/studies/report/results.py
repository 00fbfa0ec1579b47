"""Reading a run or a sweep, finished or not, and its results.csv."""

from dataclasses import dataclass, replace
from pathlib import Path

from moco.config.parse import Settings
from moco.config.schema import Config
from moco.errors import MocoError
from moco.runs.folder import MANIFEST, Row, RunFolder
from moco.runs.summary import course
from moco.studies.naming import describe
from moco.studies.report.spreadsheet import write_rows
from moco.studies.same_data import data_settings, require_same_data
from moco.system.formats import read_json

TESTED = "test.json"  # in the folder of a trial that its sweep chose


@dataclass(frozen=True)
class Result:
    values: Settings  # of the swept keys
    folder: RunFolder
    config: Config | None  # None until the run has started
    summary: Row
    rows: list[Row]
    tested: Row | None = None  # the scores on the test split; empty if the data has none
    split: str | None = None  # of the scores in `summary` and `rows`
    origin: str = ""  # the run or sweep that it is from, where several are compared
    label: str = ""  # its setting's name, where `values` would make a poor one
    data: str = ""  # what it was scored on, where compared runs differ in that

    @property
    def is_baseline(self) -> bool:
        """Weights that were scored as they came."""
        return self.summary.get("steps") == 0

    @property
    def name(self) -> str:
        if not self.label:
            return describe(self.values)
        return f"{self.label} seed={self.values['seed']}" if self.values.get("seed") is not None else self.label


def _result(path: Path, values: Settings) -> Result:
    folder = RunFolder(path)
    summary, rows = folder.summary(), folder.rows()
    if summary:
        summary |= {name: value for name, value in course(rows).items() if name not in summary}
    config = folder.config() if folder.config_file.exists() else None
    tested = read_json(path / TESTED).get("scores") if (path / TESTED).is_file() else None
    return Result(values, folder, config, summary, rows, tested)


def _with_splits(results: list[Result]) -> list[Result]:
    """Where a summary does not name its split, one with the same data settings may. Otherwise the settings do."""
    named = {data_settings(r.config): r.summary["split"] for r in results if r.config and r.summary.get("split")}
    return [
        replace(r, split=named.get(data_settings(r.config), r.config.data.held_out)) if r.config else r for r in results
    ]


def read_results(path: Path) -> list[Result]:
    if (path / MANIFEST).is_file():
        results = [_result(path / name, values) for name, values in read_json(path / MANIFEST)["trials"].items()]
        require_same_data((r.folder.path.name, r.config, r.summary) for r in results if r.config)
        return _with_splits(results)
    if not path.exists():
        raise MocoError(f"{path} does not exist.")
    if not RunFolder(path).config_file.is_file():
        raise MocoError(f"{path} is neither a run nor a sweep: it has no config.yaml and no {MANIFEST}.")
    return _with_splits([_result(path, {})])


def read_metric(path: Path) -> str | None:
    """The metric that a sweep's file named."""
    return read_json(path / MANIFEST).get("metric") if (path / MANIFEST).is_file() else None


def results_table(results: list[Result]) -> tuple[list[Row], list[str]]:
    """A row a trial, and the columns: swept keys, summary keys, the split, then how the trial stands."""
    columns = [
        *["setting"] * bool(results[0].label),
        *results[0].values,
        *dict.fromkeys(key for result in results for key in result.summary if key != "format"),
        "split",
    ]
    rows = [
        {"setting": r.label, **r.values, **r.summary, "split": r.split, "status": r.folder.status}
        | {"folder": str(r.folder.path) if r.origin else r.folder.path.name}
        for r in results
    ]
    return rows, [*dict.fromkeys(columns), "status", "folder"]


def write_csv(path: Path, results: list[Result]) -> None:
    rows, columns = results_table(results)
    write_rows(path, [columns, *([row.get(column) for column in columns] for row in rows)])
