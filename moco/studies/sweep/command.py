"""`moco sweep`."""

import argparse
import logging
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from moco.config.parse import amend
from moco.errors import MocoError
from moco.runs.folder import MANIFEST, Row, RunFolder
from moco.runs.scores import configured_scores
from moco.runs.wandb_logger import WandbLogger, new_id
from moco.studies.report.files import report_files
from moco.studies.report.results import results_table
from moco.studies.same_data import data_name
from moco.studies.sweep.grid import Grid, ranking_metric, read_grid
from moco.studies.sweep.launch import run_trials, slot_environments
from moco.studies.sweep.plan import Trial, default_split, plan, sweep_folder
from moco.studies.sweep.survey import Survey
from moco.system.files import exclusive
from moco.system.formats import write_json
from moco.system.gpus import visible_gpus

log = logging.getLogger("moco")
_ARRAY_PATIENCE = 600  # seconds that one task of an array waits for another's turn at the shared files


class Sweep:
    """A grid whose settings have been accepted, in its folder. `options` are the command's."""

    def __init__(self, grid: Grid, options: argparse.Namespace, survey: Survey) -> None:
        self.options, self.survey, self.processes = options, survey, options.nproc or 1
        opens_data = not options.dry_run or sweep_folder(grid).exists()
        self.root, self.trials = plan(
            grid, self.processes, lambda config: not opens_data or survey.can_validate(config)
        )
        self.metric = ranking_metric(grid, options.metric, [trial.config for trial in self.trials])
        self._random = bool(grid.draws[0])
        self.is_array_task = options.trial is not None
        self.own_trials = [self.trials[options.trial]] if self.is_array_task else self.trials
        self._splits = " and ".join(dict.fromkeys(trial.config.data.held_out for trial in self.trials))
        self._reusable: list[tuple[Trial, RunFolder | None]] = []
        self._trained = False

    def list_trials(self) -> None:
        for index, trial in enumerate(self.trials):
            log.info("%4d  %-10s %s", index, trial.folder.status, trial)
        log.info("%d trials in %s, scored on %s", len(self.trials), self.root, self._splits)

    def check(self) -> None:
        """Before anything is written."""
        report_files(self.root)
        self.survey.require_unchanged((trial.config, trial.folder) for trial in self.trials)
        for trial in self.trials:
            if trial.folder.finished and (changed := trial.folder.changed_parts(trial.config)):
                log.warning("%s was trained with another version of %s.", trial, ", ".join(map(str, changed)))
        keeping = [trial.config for trial in self.trials if "best" in trial.config.train.keep]
        if self.metric and (others := {name for one in keeping for name in configured_scores(one)[:1]} - {self.metric}):
            log.warning(
                "The sweep is ranked by %s, but each best.pt is chosen by %s, the first score of eval.metrics.",
                *(self.metric, " or ".join(sorted(others))),
            )
        self._reusable = [(trial, self._find_reusable(trial)) for trial in self.own_trials if self.options.reuse]

    def _find_reusable(self, trial: Trial) -> RunFolder | None:
        """The same experiment on the same data in a sweep beside this one, for a trial that has not begun."""
        if trial.folder.path.exists():
            return None
        folders = map(RunFolder, sorted(self.root.parent.glob(f"*/*-{trial.folder.path.name.rpartition('-')[2]}")))
        same = [folder for folder in folders if folder.finished and not folder.changed_parts(trial.config)]
        found = next((folder for folder in same if not self.survey.change(trial.config, folder)), None)
        if same and not found:
            raise MocoError(
                f"--reuse: the data in {data_name(trial.config)} is not what {same[0].path} trained on: "
                f"{self.survey.change(trial.config, same[0])}.\nRestore it, or leave out --reuse."
            )
        return found

    def _reuse(self, trial: Trial, finished: RunFolder) -> None:
        partial = self.root / ".reusing"
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(finished.path, partial, ignore=shutil.ignore_patterns("wandb", ".lock"))
        partial.rename(trial.folder.path)
        log.info("%s: reused from %s", trial, finished.path)

    def held(self) -> AbstractContextManager[None]:
        """A whole sweep keeps its folder locked. The tasks of an array take turns at the shared files."""
        return nullcontext() if self.is_array_task else exclusive(self.root)

    def _turn(self) -> AbstractContextManager[None]:
        return exclusive(self.root, _ARRAY_PATIENCE) if self.is_array_task else nullcontext()

    def write_manifest(self, more: Row) -> None:
        listed = {trial.folder.path.name: trial.values for trial in self.trials}
        manifest = {"trials": listed, "metric": self.metric, "default_split": default_split(self.root)}
        write_json(self.root / MANIFEST, manifest | {"random": self._random} | more)

    def train(self, manifest: Row, tried: Sequence[Trial] = ()) -> None:
        """The unfinished trials, but for those that this command has `tried` already."""
        with self._turn():
            self.write_manifest(manifest)
            for trial, finished in self._reusable:
                if finished and not trial.folder.path.exists():
                    self._reuse(trial, finished)
        skipped = {trial.folder.path for trial in tried}
        waiting = [trial for trial in self.own_trials if not trial.folder.finished and trial.folder.path not in skipped]
        if waiting or not skipped:  # an ablation's second round may have nothing to add
            count = len(self.trials)
            log.info("%d of %d trials to run in %s, scored on %s", len(waiting), count, self.root, self._splits)
        gpus = [] if self.trials[0].config.train.device == "cpu" else visible_gpus()
        jobs = 1 if self.is_array_task else self.options.jobs or max(1, len(gpus) // self.processes)
        if gpus and min(jobs, len(waiting)) * self.processes > len(gpus):
            log.info("Trials share a GPU, so they run without CUDA graphs, which have crashed there.")
            waiting = [replace(trial, config=amend(trial.config, {"train.graph": False})) for trial in waiting]

        def require_same_data(ended: Trial) -> None:
            self.survey.require_unchanged([(ended.config, ended.folder)])

        run_trials(waiting, slot_environments(jobs, self.processes, gpus), self.processes, require_same_data)
        self._trained = bool(waiting)

    def conclude(self) -> None:
        """Scores the chosen setting on test, and writes the report."""
        from moco.studies.report.command import report
        from moco.studies.sweep.scoring import score_chosen_on_test

        config = self.trials[0].config
        with self._turn():
            try:
                score_chosen_on_test(self.root, config.train.device, self.survey)
            finally:  # the comparison stands without the test score
                study = report(self.root)
                is_last = not self.is_array_task or all(trial.folder.finished for trial in self.trials)
                if self._trained and is_last:
                    wandb = WandbLogger(config, self.root, new_id(), job_type="results")
                    wandb.table("results", *results_table(study.results))
                    wandb.finish()

    def require_finished(self) -> None:
        if failed := [trial for trial in self.own_trials if not trial.folder.finished]:
            raise MocoError(
                f"{len(failed)} of {len(self.own_trials)} trials failed. The same command tries them again."
            )


def sweep(first: str | None, words: Sequence[str], options: argparse.Namespace) -> None:
    """`first` names a recipe, a study or a file."""
    grid = read_grid(first, words)
    _, trials = plan(grid, options.nproc or 1)  # the data is opened only once all this has been accepted
    ranking_metric(grid, options.metric, [trial.config for trial in trials])
    if options.trial is not None and not 0 <= options.trial < len(trials):
        raise MocoError(f"--trial={options.trial}: this sweep has trials 0 to {len(trials) - 1}.")
    planned = Sweep(grid, options, Survey())
    if options.dry_run:
        planned.list_trials()
        return
    planned.check()
    with planned.held():
        planned.train({})
        planned.conclude()
    planned.require_finished()
