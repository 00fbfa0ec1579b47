"""Weights & Biases. It never prompts, and no failure of it ends a run."""

import logging
import os
import re
import shlex
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moco.config.parse import settings_of
from moco.config.schema import Config
from moco.errors import first_line
from moco.runs.folder import Row, RunFolder
from moco.runs.sheets.sheet import Sheet, drawn

log = logging.getLogger("moco")
_PATIENCE = 60  # seconds, for starting and for finishing


def _preferences() -> Row:
    """What the user has told W&B itself, by WANDB_* variables and the files that `wandb offline` and its kin write."""
    import wandb

    settings = wandb.Settings(quiet=True)  # wandb.setup() would start a service, also for those who never use W&B
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    return {name: value for name in settings.model_fields_set if (value := getattr(settings, name)) != ""}


def _mode(wanted: str, preferred: str) -> str:
    import wandb

    if wanted == "online":
        wandb.setup(wandb.Settings(mode="online"))  # or a preference for offline would make login say no
    mode = preferred if wanted == "auto" else wanted
    if mode in ("disabled", "offline", "dryrun"):
        return "disabled" if mode == "disabled" else "offline"
    if wandb.login(prompt=False, verify=False):
        return "online"
    if mode == "auto":
        return "disabled"
    log.warning("Not logged in to W&B, so logging offline. `wandb login` changes that.")
    return "offline"


def new_id() -> str:
    return uuid.uuid4().hex[:12]


def _options(config: Config, folder: Path, run_id: str | None, job_type: str, preferred: Row) -> Row:
    """Our settings win over W&B's preferences, and those over our defaults."""
    defaults = {
        "project": "moco",
        "run_id": new_id(),
        "run_name": folder.name,
        "run_job_type": job_type,
        "root_dir": str(folder.absolute()),
        "resume": "allow",  # offline too: otherwise each synced piece of a run numbers its rows from 0 again
        "console": "off",
        "init_timeout": _PATIENCE,
        "finish_timeout": _PATIENCE,
    }
    ours = config.wandb
    chosen = {
        "project": ours.project,
        "entity": ours.entity,
        "run_id": run_id,
        "run_group": ours.group,
        "run_tags": tuple(ours.tags),
    }
    unopposed = {name: value for name, value in defaults.items() if name not in preferred}
    return unopposed | {"quiet": preferred["quiet"]} | {name: value for name, value in chosen.items() if value}


class WandbLogger:
    def __init__(self, config: Config, folder: Path, run_id: str | None = None, job_type: str = "train") -> None:
        self.id, self._run, self._offline = run_id or new_id(), None, False
        wanted = config.wandb.mode
        if wanted == "disabled" or (wanted == "auto" and os.environ.get("WANDB_MODE", "").lower() == "disabled"):
            return  # without the time that importing wandb takes
        with self._closing_on_failure():
            preferred = _preferences()
            mode = _mode(wanted, preferred.get("mode", "auto"))
            if mode != "disabled":
                self._start(config, job_type, _options(config, folder, run_id, job_type, preferred) | {"mode": mode})

    def _start(self, config: Config, job_type: str, options: Row) -> None:
        import wandb

        settings = {key.replace(".", "_"): value for key, value in settings_of(config).items()}
        run: Any = wandb.init(config=settings if job_type == "train" else None, settings=wandb.Settings(**options))
        self._run, self._offline = run, options["mode"] == "offline"
        self.id = run.id  # a sweep agent imposes its own
        # W&B drops rows whose step= goes back, as after a resume, so the step travels as an ordinary field.
        run.define_metric("*", step_metric="step")

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("W&B failed (%s). The run continues, and its folder has every metric.", first_line(error))
            self.finish(failed=True)

    @contextmanager
    def _warning_on_failure(self, name: str) -> Iterator[None]:
        """A failed upload of a picture or a model leaves the logging of metrics alone."""
        try:
            yield
        except Exception as error:
            log.warning("W&B did not get the %s (%s).", name, first_line(error))

    def log(self, row: Row) -> None:
        if self._run:
            with self._closing_on_failure():
                self._run.log(row)

    def table(self, name: str, rows: list[Row], columns: list[str]) -> None:
        if self._run:
            import wandb

            with self._closing_on_failure():
                self._run.log(
                    {name: wandb.Table(columns=columns, data=[[row.get(c) for c in columns] for row in rows])}
                )

    def sheet(self, name: str, make: Callable[[], Sheet]) -> None:
        if self._run:
            import wandb

            with self._warning_on_failure(name):
                self._run.log({name: wandb.Image(drawn(make()))})

    def model(self, write: Callable[[Path], None]) -> None:
        """What `write` puts into a folder, as an artifact. W&B takes a copy, and uploads from that."""
        if self._run:
            import wandb

            with self._warning_on_failure("export"), tempfile.TemporaryDirectory() as folder:
                write(Path(folder))
                artifact = wandb.Artifact(re.sub(r"[^\w.-]", "_", f"backbone-{self.id}", flags=re.ASCII), "model")
                artifact.add_dir(folder, skip_cache=True)
                self._run.log_artifact(artifact)

    def finish(self, summary: Row | None = None, failed: bool = False) -> None:
        run: Any = self._run
        self._run = None
        if run:
            with self._closing_on_failure():
                if self._offline:
                    log.info("To upload this W&B log: wandb sync %s", shlex.quote(str(Path(run.dir).parent)))
                run.summary.update(summary or {})
                run.finish(exit_code=int(failed))


def answer_agent(config: Config, folder: RunFolder) -> None:
    """A sweep agent waits for the metric of the run that it made, also when the folder needs no more training."""
    if os.environ.get("WANDB_SWEEP_ID"):
        rows, summary = folder.rows(), folder.summary()
        logger = WandbLogger(config, folder.path)
        for row in rows:
            logger.log(row)
        logger.finish({name: value for name, value in summary.items() if name != "format"})
