"""Reading a run or a sweep, finished or not."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from moco.config.parse import Settings
from moco.config.schema import Config
from moco.data.notices import counted
from moco.errors import MocoError
from moco.runs.folder import MANIFEST, Row, RunFolder
from moco.runs.summary import course
from moco.studies.naming import describe
from moco.studies.same_data import data_identities, data_name, data_settings, require_same_data
from moco.system.formats import read_json

TEST_SCORES = "test.json"  # in the folder of a trial that its sweep chose
SIZE_KEYS = ("scored_samples", "scored_recordings")


class SplitSize(NamedTuple):
    """Runs before format 3 did not record it."""

    samples: int | None = None
    recordings: int | None = None
    windowed: bool = False

    @staticmethod
    def of(record: Row, config: Config | None) -> "SplitSize":
        samples, recordings = map(record.get, SIZE_KEYS)
        return SplitSize(samples, recordings, config is not None and config.data.name == "series")

    @property
    def independent(self) -> int | None:
        """What margins count: the windows of one recording tend to be right or wrong together."""
        return self.recordings if self.windowed else self.samples

    def __str__(self) -> str:
        if not self.samples:
            return "size not recorded"
        if not self.windowed:
            return counted(self.samples, "sample")
        recordings = counted(self.recordings, "recording") if self.recordings else "an unknown number of recordings"
        return f"{counted(self.samples, 'window')} from {recordings}"


@dataclass(frozen=True)
class Result:
    values: Settings  # of the swept keys
    folder: RunFolder
    config: Config | None  # None until the run has started
    summary: Row
    rows: list[Row]
    test_scores: Row | None = None  # empty if the data has no test split
    split: str = ""  # of the scores in `summary` and `rows`
    size: SplitSize = field(default_factory=SplitSize)  # of that split
    test_size: SplitSize = field(default_factory=SplitSize)  # of the split of `test_scores`
    origin: str = ""  # the run or sweep that it is from, where several are compared
    label: str = ""  # its setting's name, where `values` would make a poor one
    data: str = ""  # what it was scored on, where compared runs differ in that

    @property
    def is_baseline(self) -> bool:
        """Weights that were scored as they came."""
        return self.summary.get("steps") == 0

    @property
    def seed(self) -> int:
        return self.config.seed if self.config else self.values.get("seed") or 0

    @property
    def name(self) -> str:
        return f"{self.label} seed={self.seed}" if self.label else describe(self.values)


def read_manifest(path: Path) -> Row:
    """Empty for a run."""
    return read_json(path / MANIFEST) if (path / MANIFEST).is_file() else {}


def _read_result(path: Path, values: Settings, label: str = "") -> Result:
    folder = RunFolder(path)
    summary, rows = folder.summary(), folder.rows()
    if summary:
        summary |= {name: value for name, value in course(rows).items() if name not in summary}
    config = folder.config() if folder.config_file.exists() else None
    test = read_json(path / TEST_SCORES) if (path / TEST_SCORES).is_file() else {}
    test_size = SplitSize.of(test, config)
    return Result(values, folder, config, summary, rows, test.get("scores"), test_size=test_size, label=label)


def _with_splits(results: list[Result]) -> list[Result]:
    """What a summary does not say of its split, another trial with the same data settings may."""
    recorded: dict[str, Row] = defaultdict(dict)
    for result in results:
        for key in ("split", *SIZE_KEYS):
            if result.config and result.summary.get(key):
                recorded[data_settings(result.config)][key] = result.summary[key]

    def filled(result: Result) -> Result:
        if result.config is None:
            return result
        record = recorded[data_settings(result.config)]
        split = record.get("split", result.config.data.held_out)
        return replace(result, split=split, size=SplitSize.of(record, result.config))

    return list(map(filled, results))


def with_data_names(results: list[Result]) -> list[Result]:
    """Names the data of each run, if they read more than one set."""
    begun = {result.folder.path: (result.config, result.summary) for result in results if result.config}
    identities = dict(zip(begun, data_identities(list(begun.values()))))
    names = {identities[path]: Path(data_name(config)).name for path, (config, _) in begun.items()}
    if len(names) < 2:
        return results
    if len(set(names.values())) < len(names):
        names = {identity: f"{name} ({identity.rpartition('-')[2][:6]})" for identity, name in names.items()}
    return [replace(result, data=names.get(identities.get(result.folder.path, ""), "")) for result in results]


def read_results(path: Path) -> list[Result]:
    if manifest := read_manifest(path):
        labels = manifest.get("labels", {})  # an ablation's names for its variants
        results = [
            _read_result(path / name, values, labels.get(values.get("variant"), ""))
            for name, values in manifest["trials"].items()
        ]
        require_same_data((r.folder.path.name, r.config, r.summary) for r in results if r.config)
        if len({data_name(result.config) for result in results if result.config}) > 1:
            results = with_data_names(results)
        return _with_splits(results)
    if not path.exists():
        raise MocoError(f"{path} does not exist.")
    if not RunFolder(path).config_file.is_file():
        raise MocoError(f"{path} is neither a run nor a sweep: it has no config.yaml and no {MANIFEST}.")
    return _with_splits([_read_result(path, {})])


def results_table(results: list[Result]) -> tuple[list[Row], list[str]]:
    """The rows of results.csv, one for each trial, and its columns."""
    rows = []
    for result in results:
        folder = str(result.folder.path) if result.origin else result.folder.path.name
        state = {"split": result.split or None, "status": result.folder.status, "folder": folder}
        rows.append({"setting": result.label, **result.values, **result.summary, **state})
    names = ["setting"] if results[0].label else []
    measures = [key for result in results for key in result.summary if key != "format"]
    return rows, [*dict.fromkeys([*names, *results[0].values, *measures, "split"]), "status", "folder"]
