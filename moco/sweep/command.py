"""`moco sweep`."""

import argparse
import logging
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from moco.errors import MocoError
from moco.files import exclusive
from moco.formats import write_json
from moco.sweep.grid import read_grid
from moco.sweep.launch import run_trials, slot_environments, visible_gpus
from moco.sweep.metric import named_metric
from moco.sweep.plan import Trial, plan
from moco.tracking.folder import MANIFEST, RunFolder
from moco.tracking.remote import Remote, new_id

log = logging.getLogger("moco")
_ARRAY_PATIENCE = 600  # seconds that one task of an array waits for another's turn at the shared files


def _options(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser("moco sweep", allow_abbrev=False, add_help=False)
    for flag in ("--dry-run", "--reuse"):
        parser.add_argument(flag, action="store_true")
    for number in ("--jobs", "--nproc", "--trial"):
        parser.add_argument(number, type=int)
    options, rest = parser.parse_known_args(words)
    if any(count is not None and count < 1 for count in (options.jobs, options.nproc)):
        raise MocoError("--jobs and --nproc must be at least 1.")
    return options, rest


def _reuse(root: Path, trial: Trial) -> None:
    """Copy the same experiment from a sweep folder beside this one, if one has finished it."""
    twins = (RunFolder(path) for path in sorted(root.parent.glob(f"*/*-{trial.folder.path.name.rpartition('-')[2]}")))
    twin = next((folder for folder in twins if folder.finished), None)
    if twin and not trial.folder.path.exists():
        partial = root / ".reusing"
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(twin.path, partial, ignore=shutil.ignore_patterns("wandb", ".lock"))
        partial.rename(trial.folder.path)
        log.info("%s: reused from %s", trial, twin.path)


def _conclude(root: Path, trials: list[Trial], upload: bool) -> None:
    from moco.report.command import report
    from moco.report.results import results_table

    results = report(root)
    if upload:
        remote = Remote(trials[0].config, root, new_id(), job_type="results")
        remote.table("results", *results_table(results))
        remote.finish()


def sweep(words: Sequence[str]) -> None:
    options, rest = _options(words)
    first, rest = (rest[0], rest[1:]) if rest and "=" not in rest[0] else (None, rest)
    processes, alone = options.nproc or 1, options.trial is None
    root, trials = plan(*read_grid(first, rest), processes)
    metric = named_metric(first, rest, [trial.config for trial in trials])
    if not alone and not 0 <= options.trial < len(trials):
        raise MocoError(f"--trial={options.trial}: this sweep has trials 0 to {len(trials) - 1}.")
    if options.dry_run:
        for index, trial in enumerate(trials):
            log.info("%4d  %-10s %s", index, trial.folder.status, trial)
        log.info("%d trials in %s", len(trials), root)
        return

    def turn() -> AbstractContextManager[None]:
        return nullcontext() if alone else exclusive(root, _ARRAY_PATIENCE)

    mine = trials if alone else [trials[options.trial]]
    with exclusive(root) if alone else nullcontext():
        with turn():
            listed = {trial.folder.path.name: trial.values for trial in trials}
            write_json(root / MANIFEST, {"trials": listed, "metric": metric})
            for trial in mine if options.reuse else ():
                _reuse(root, trial)
        unfinished = [trial for trial in mine if not trial.folder.finished]
        log.info("%d of %d trials to run in %s", len(unfinished), len(trials), root)
        gpus = [] if trials[0].config.train.device == "cpu" else visible_gpus()
        jobs = options.jobs or max(1, len(gpus) // processes) if alone else 1
        run_trials(unfinished, slot_environments(jobs, processes, gpus), processes)
        with turn():
            _conclude(root, trials, upload=bool(unfinished) and (alone or all(t.folder.finished for t in trials)))
    if failed := [trial for trial in mine if not trial.folder.finished]:
        raise MocoError(f"{len(failed)} of {len(mine)} trials failed. The same command tries them again.")
