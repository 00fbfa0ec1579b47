"""What can fairly be said of a sweep, in sentences."""

from collections.abc import Iterator

from moco.studies.report.changes import changes
from moco.studies.report.choice import verdicts
from moco.studies.report.compare import Arm
from moco.studies.report.results import Result


def _idle_keys(arms: list[Arm], metric: str) -> Iterator[str]:
    pairs = changes(arms, metric)
    for key in dict.fromkeys(change.key for change in pairs):
        if all(change.is_idle(metric) for change in pairs if change.key == key):
            yield f"{key} had no effect: each seed gave the same losses and scores for all its values."


def _data(result: Result) -> object:
    if result.origin or result.config is None:
        return result.data, result.split
    return result.config.data.name, result.config.data.root, result.config.data.held_out


def _unequal_work(done: list[Result]) -> Iterator[str]:
    conditions = {
        "batch size": {r.summary["batch_size"] for r in done},
        "steps": {r.summary["steps"] for r in done},
        "encoding cost": {round(r.summary.get("encodings_per_sample", 0), 1) for r in done},
        "data": {_data(r) for r in done},
    }
    if unequal := [name for name, found in conditions.items() if len(found) > 1]:
        yield f"The compared trials differ in {' and '.join(unequal)}, so they did not do equal work."
    if len({(r.summary.get("device"), r.summary.get("processes")) for r in done}) > 1:
        yield "The compared trials ran on different devices or numbers of them, which their times reflect."


def findings(arms: list[Arm], metric: str | None) -> list[str]:
    if metric is None:
        lines = ["No quality metric has been measured, so nothing is ranked. Loss cannot rank runs."]
    else:
        lines = [*verdicts(arms, metric), *_idle_keys(arms, metric)]
    results = [result for arm in arms for result in arm.results]
    done = [result for result in results if result.summary and result.config]
    lines += _unequal_work([result for result in done if not result.is_baseline])
    for result in results:
        if result.folder.status == "failed":
            lines.append(f"{result.name} failed: {result.folder.failure_file.read_text('utf-8').strip()}")
    if len(done) < len(results):
        lines.append(f"Finished so far: {len(done)} of {len(results)}. Only finished runs count in the table.")
    return lines
