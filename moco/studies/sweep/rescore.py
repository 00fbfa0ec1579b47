"""`moco eval SWEEP`: more scores for each finished trial. Those from training stay as they are."""

import logging
from pathlib import Path

from moco.config.parse import Settings
from moco.errors import MocoError
from moco.runs.folder import Row
from moco.runs.progress import describe_scores
from moco.studies.evaluate import evaluate, quietly
from moco.studies.naming import SPLIT, describe
from moco.studies.report.command import report
from moco.studies.report.compare import chosen, group_arms, quality_metric
from moco.studies.report.results import TESTED, Result, read_metric, read_results
from moco.system.files import exclusive
from moco.system.formats import read_json, write_json

log = logging.getLogger("moco")
_SAME_SCORES = ("eval.metrics", "data.workers", "train.device")  # settings that leave a score's meaning alone


def _split(overrides: Settings) -> str:
    return str(overrides.get(SPLIT, "")).strip().lower()


def _is_tested(result: Result, overrides: Settings) -> bool:
    """Whether a trial that competes on validation is asked for its test scores."""
    return (result.split, _split(overrides)) == ("validation", "test")


def _open_to(root: Path, results: list[Result], overrides: Settings) -> list[Result]:
    """Test scores of every setting would invite a choice among them, so only the chosen get any."""
    finished = [result for result in results if result.summary]
    if not finished:
        raise MocoError(f"No trial of {root} has finished.")
    arms = chosen(group_arms(results), quality_metric(results, read_metric(root)))
    best = {result.folder.path for arm in arms for result in arm.results if result.tested}
    allowed = [result for result in finished if result.folder.path in best or not _is_tested(result, overrides)]
    if not allowed:
        raise MocoError(f"Only a sweep's chosen setting is scored on test, and {root} has none with a test score.")
    if len(allowed) < len(finished):
        log.info("Only the setting that validation chose is scored on test.")
    return allowed


def _add(result: Result, overrides: Settings) -> list[str]:
    """Returns the columns. Under other settings a score is another column, which names them."""
    with quietly(logging.WARNING):
        scores = evaluate(result.folder.path, overrides, picture=False)
    log.info("    %s", describe_scores(scores))
    tested, folder = _is_tested(result, overrides), result.folder
    same = (*_SAME_SCORES, *[SPLIT] * (tested or _split(overrides) == result.split))
    changed = describe({key: overrides[key] for key in sorted(overrides) if key not in same})
    columns: Row = {f"{name} ({changed})" if changed else name: value for name, value in scores.items()}
    first = read_json(folder.details_file)["scores"] if folder.details_file.exists() else result.summary
    added = {name: value for name, value in columns.items() if name not in first}
    if tested:
        write_json(folder.path / TESTED, {"scores": columns | (result.tested or {}) | added})
    else:
        write_json(folder.summary_file, folder.summary() | added)
    return [f"test_{name}" if tested else name for name in columns]


def rescore(root: Path, overrides: Settings) -> None:
    with exclusive(root):
        results = read_results(root)
        trials, columns, failures = _open_to(root, results, overrides), [], []
        for number, result in enumerate(trials, 1):
            log.info("Scoring %d of %d: %s", number, len(trials), describe(result.values) or "the only trial")
            try:
                columns += _add(result, overrides)
            except MocoError as error:
                failures.append(f"{result.folder.path.name}: {error}")
        if columns:
            arms = group_arms(report(root))
            for column in dict.fromkeys(columns):
                means = [f"{arm.name}: {mean}" for arm in arms if (mean := arm.estimate(column))]
                log.info("%s\n    %s", column, "\n    ".join(means))
            log.info("Each trial's scores are in %s", root / "results.csv")
    if failures:
        raise MocoError(f"{len(failures)} of {len(trials)} trials could not be scored. {failures[0]}")
