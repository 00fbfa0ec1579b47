"""`moco sweep`."""

import argparse
import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from moco.errors import MocoError
from moco.runs.folder import MANIFEST
from moco.studies.sweep.grid import Grid, read_grid
from moco.studies.sweep.launch import run_trials, slot_environments, visible_gpus
from moco.studies.sweep.metric import named_metric
from moco.studies.sweep.plan import Trial, plan, sweep_folder
from moco.studies.sweep.reuse import copy_twin, find_twin
from moco.studies.sweep.split import default_split
from moco.studies.sweep.survey import Survey
from moco.system.files import exclusive
from moco.system.formats import write_json

log = logging.getLogger("moco")
_ARRAY_PATIENCE = 600  # seconds that one task of an array waits for another's turn at the shared files


def _splits(trials: list[Trial]) -> str:
    return " and ".join(dict.fromkeys(trial.config.data.held_out for trial in trials))


def run_grid(
    name: str,
    grid: Grid,
    metric: str | None,
    options: argparse.Namespace,
    survey: Survey,
    last: bool = True,
    tried: Sequence[Trial] = (),
) -> tuple[Path, list[Trial]]:
    """The sweep's folder, and the trials that fell to this command. The grid's settings have been accepted.

    A sweep may grow in rounds, of which only the `last` is concluded. Those `tried` in an earlier one do not run again.
    """
    processes, alone = options.nproc or 1, options.trial is None
    opens_data = not options.dry_run or sweep_folder(name, grid).exists()
    root, trials = plan(name, grid, processes, lambda config: not opens_data or survey.can_validate(config))
    if options.dry_run:
        for index, trial in enumerate(trials):
            log.info("%4d  %-10s %s", index, trial.folder.status, trial)
        log.info("%d trials in %s, scored on %s", len(trials), root, _splits(trials))
        return root, []
    from moco.studies.sweep.conclude import conclude

    def turn() -> AbstractContextManager[None]:
        return nullcontext() if alone else exclusive(root, _ARRAY_PATIENCE)

    mine = trials if alone else [trials[options.trial]]
    survey.require_unchanged((trial.config, trial.folder) for trial in trials)
    for trial in trials:
        if trial.folder.finished and (changed := trial.folder.changed_parts(trial.config)):
            log.warning("%s was trained with another version of %s.", trial, ", ".join(map(str, changed)))
    twins = [(trial, find_twin(root, trial, survey)) for trial in mine if options.reuse]
    with exclusive(root) if alone else nullcontext():
        with turn():
            listed = {trial.folder.path.name: trial.values for trial in trials}
            write_json(root / MANIFEST, {"trials": listed, "metric": metric, "default_split": default_split(root)})
            for trial, twin in twins:
                if twin and not trial.folder.path.exists():
                    copy_twin(root, trial, twin)
        earlier = {trial.folder.path for trial in tried}
        unfinished = [trial for trial in mine if not trial.folder.finished and trial.folder.path not in earlier]
        log.info("%d of %d trials to run in %s, scored on %s", len(unfinished), len(trials), root, _splits(trials))
        gpus = [] if trials[0].config.train.device == "cpu" else visible_gpus()
        jobs = options.jobs or max(1, len(gpus) // processes) if alone else 1
        slots = slot_environments(jobs, processes, gpus)
        run_trials(unfinished, slots, processes, lambda done: survey.require_unchanged([(done.config, done.folder)]))
        if last:
            with turn():
                upload = bool(unfinished) and (alone or all(trial.folder.finished for trial in trials))
                conclude(root, trials, survey, upload)
    return root, mine


def require_finished(trials: list[Trial]) -> None:
    if failed := [trial for trial in trials if not trial.folder.finished]:
        raise MocoError(f"{len(failed)} of {len(trials)} trials failed. The same command tries them again.")


def sweep(first: str | None, rest: Sequence[str], options: argparse.Namespace) -> None:
    """`first` names a recipe, a study or a file, and `options` are the command's."""
    name, grid = read_grid(first, rest)
    _, trials = plan(name, grid, options.nproc or 1)  # the data is opened only once the settings have been accepted
    metric = named_metric(first, rest, [trial.config for trial in trials])
    if options.trial is not None and not 0 <= options.trial < len(trials):
        raise MocoError(f"--trial={options.trial}: this sweep has trials 0 to {len(trials) - 1}.")
    require_finished(run_grid(name, grid, metric, options, Survey())[1])
