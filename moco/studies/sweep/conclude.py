"""The end of a sweep: the test score of the setting that validation chose, and the report."""

import logging
from pathlib import Path

from moco.errors import MocoError
from moco.runs.remote import Remote, new_id
from moco.studies.naming import SPLIT
from moco.studies.report.command import report
from moco.studies.report.compare import chosen, group_arms, quality_metric
from moco.studies.report.results import TESTED, Result, read_metric, read_results, results_table
from moco.studies.sweep.plan import Trial
from moco.studies.sweep.survey import Survey
from moco.system.formats import write_json

log = logging.getLogger("moco")


def _test(result: Result, device: str, survey: Survey) -> None:
    from moco.studies.evaluate import evaluate

    config, scores = result.folder.config(), {}
    found = survey.on_split(config, "test")
    if found is None or found.split == "test":  # without a test split, the validation split would stand in for it
        log.info("Scoring %s on the test split", result.folder.path.name)
        settings = {SPLIT: "test", "eval.metrics": config.eval.metrics, "train.device": device}
        try:
            scores = evaluate(result.folder.path, settings)
        except MocoError as error:
            raise MocoError(f"{result.folder.path} could not be scored on the test split: {error}") from error
    write_json(result.folder.path / TESTED, {"scores": scores})


def _test_the_chosen(root: Path, device: str, survey: Survey) -> None:
    results = read_results(root)
    if all(result.folder.status in ("finished", "failed") for result in results):  # or the choice may still change
        for arm in chosen(group_arms(results), quality_metric(results, read_metric(root))):
            for result in arm.results:
                if result.summary and not result.tested:
                    _test(result, device, survey)


def conclude(root: Path, trials: list[Trial], survey: Survey, upload: bool) -> None:
    try:
        _test_the_chosen(root, trials[0].config.train.device, survey)
    finally:  # the comparison stands without the test score
        results = report(root)
        if upload:
            remote = Remote(trials[0].config, root, new_id(), job_type="results")
            remote.table("results", *results_table(results))
            remote.finish()
