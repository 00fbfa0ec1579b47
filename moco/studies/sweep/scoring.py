"""Scores after training: the test score of the setting that validation chose, and `moco eval SWEEP`."""

import logging
from pathlib import Path

from moco.config.parse import Settings
from moco.errors import MocoError
from moco.runs.folder import Row
from moco.runs.progress import describe_scores
from moco.studies.naming import SPLIT, describe
from moco.studies.report.command import report
from moco.studies.report.files import CSV, report_files
from moco.studies.report.results import SIZE_KEYS, TEST_SCORES, Result
from moco.studies.report.study import Study
from moco.studies.same_data import names_other_data
from moco.studies.sweep.survey import Survey
from moco.system.files import exclusive
from moco.system.formats import read_json, write_json
from moco.system.printing import quietly

log = logging.getLogger("moco")
_SAME_SCORES = ("eval.metrics", "data.workers", "train.device")  # settings that leave a score's meaning alone


def _size(evaluated: Row) -> Row:
    return {key: evaluated[key] for key in SIZE_KEYS if key in evaluated}


def _score_on_test(result: Result, device: str, survey: Survey) -> None:
    from moco.studies.evaluate import evaluation

    config, evaluated = result.folder.config(), Row(scores={})
    found = survey.on_split(config, "test")
    if found is None or found.split == "test":  # without a test split, the validation split would stand in for it
        log.info("Scoring %s on the test split", result.folder.path.name)
        settings = {SPLIT: "test", "eval.metrics": config.eval.metrics, "train.device": device}
        try:
            with quietly(logging.WARNING):
                evaluated = evaluation(result.folder.path, settings)
        except MocoError as error:
            raise MocoError(f"{result.folder.path} could not be scored on the test split: {error}") from error
    write_json(result.folder.path / TEST_SCORES, {"scores": evaluated["scores"]} | _size(evaluated))


def score_chosen_on_test(root: Path, device: str, survey: Survey) -> None:
    study = Study.read(root)
    if all(result.folder.status in ("finished", "failed") for result in study.results):  # or the choice may change
        for result in (result for arm in study.chosen for result in arm.finished if not result.test_scores):
            _score_on_test(result, device, survey)


def _asked_split(overrides: Settings) -> str:
    return str(overrides.get(SPLIT, "")).strip().lower()


def _asks_for_test(result: Result, overrides: Settings) -> bool:
    """Whether a trial that competes on validation is asked for its test scores."""
    return (result.split, _asked_split(overrides)) == ("validation", "test")


def _trials_to_score(root: Path, overrides: Settings) -> list[Result]:
    """Test scores of every setting would invite a choice among them, so only the chosen get any."""
    study = Study.read(root)
    finished = [result for result in study.results if result.summary]
    if not finished:
        raise MocoError(f"No trial of {root} has finished.")
    best = {result.folder.path for arm in study.chosen for result in arm.results if result.test_scores}
    allowed = [result for result in finished if result.folder.path in best or not _asks_for_test(result, overrides)]
    if not allowed:
        raise MocoError(f"Only a sweep's chosen setting is scored on test, and {root} has none with a test score.")
    if len(allowed) < len(finished):
        log.info("Only the setting that validation chose is scored on test.")
    return allowed


def _conditions(result: Result, overrides: Settings, survey: Survey) -> str:
    """What sets these scores apart from those of the trial's training, if anything."""
    changed = {key: overrides[key] for key in sorted(overrides) if key not in _SAME_SCORES}
    if _asks_for_test(result, overrides) or _asked_split(overrides) == result.split:
        del changed[SPLIT]
    conditions = [describe(changed)] if changed else []
    if not names_other_data(overrides) and survey.change(result.folder.config(), result.folder):
        conditions.append("on changed data")
    return ", ".join(conditions)


def _add_scores(result: Result, overrides: Settings, survey: Survey) -> list[str]:
    """Returns their columns. Those from training stay as they are."""
    from moco.studies.evaluate import evaluation

    folder = result.folder
    with quietly(logging.WARNING):
        evaluated = evaluation(folder.path, overrides)
        conditions = _conditions(result, overrides, survey)
    scores = evaluated["scores"]
    log.info("    %s", describe_scores(scores))
    columns = {f"{name} ({conditions})" if conditions else name: value for name, value in scores.items()}
    from_training = read_json(folder.details_file)["scores"] if folder.details_file.exists() else result.summary
    added = {name: value for name, value in columns.items() if name not in from_training}
    if _asks_for_test(result, overrides):
        tested = read_json(folder.path / TEST_SCORES) | {"scores": columns | (result.test_scores or {}) | added}
        write_json(folder.path / TEST_SCORES, tested if conditions else tested | _size(evaluated))
        return [f"test_{name}" for name in columns]
    if not conditions:  # a trial from before format 3 lacks the count that verdicts need
        added |= _size(evaluated)
    write_json(folder.summary_file, folder.summary() | added)
    return list(columns)


def rescore(root: Path, overrides: Settings) -> None:
    report_files(root)
    with exclusive(root):
        trials, survey = _trials_to_score(root, overrides), Survey()
        columns, failures = [], []
        for number, result in enumerate(trials, 1):
            log.info("Scoring %d of %d: %s", number, len(trials), result.name or "the only trial")
            try:
                columns += _add_scores(result, overrides, survey)
            except MocoError as error:
                failures.append(f"{result.folder.path.name}: {error}")
        if columns:
            arms = report(root, quiet=True).arms
            for column in dict.fromkeys(columns):
                means = [f"{arm.name}: {arm.estimate(column)}" for arm in arms if arm.by_seed(column)]
                log.info("%s\n    %s", column, "\n    ".join(means))
            log.info("Each trial's scores are in %s", root / CSV)
    if failures:
        raise MocoError(f"{len(failures)} of {len(trials)} trials could not be scored. {failures[0]}")
