"""`--reuse`: finished trials from the sweep folders beside this one."""

import logging
import shutil
from pathlib import Path

from moco.errors import MocoError
from moco.runs.folder import RunFolder
from moco.studies.same_data import data_name
from moco.studies.sweep.plan import Trial
from moco.studies.sweep.survey import Survey

log = logging.getLogger("moco")


def find_twin(root: Path, trial: Trial, survey: Survey) -> RunFolder | None:
    """The same experiment on the same data, for a trial that has not begun."""
    if trial.folder.path.exists():
        return None
    paths = sorted(root.parent.glob(f"*/*-{trial.folder.path.name.rpartition('-')[2]}"))
    twins = [folder for folder in map(RunFolder, paths) if folder.finished and not folder.changed_parts(trial.config)]
    twin = next((folder for folder in twins if not survey.change(trial.config, folder)), None)
    if twins and not twin:
        raise MocoError(
            f"--reuse: the data in {data_name(trial.config)} is not what {twins[0].path} trained on: "
            f"{survey.change(trial.config, twins[0])}.\nRestore it, or leave out --reuse."
        )
    return twin


def copy_twin(root: Path, trial: Trial, twin: RunFolder) -> None:
    partial = root / ".reusing"
    shutil.rmtree(partial, ignore_errors=True)
    shutil.copytree(twin.path, partial, ignore=shutil.ignore_patterns("wandb", ".lock"))
    partial.rename(trial.folder.path)
    log.info("%s: reused from %s", trial, twin.path)
