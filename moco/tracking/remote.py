"""Weights & Biases. It never prompts, and no failure of it ends a run."""

import logging
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moco.config.parse import settings_of
from moco.config.schema import Config
from moco.tracking.folder import Row

log = logging.getLogger("moco")
_PATIENCE = 60  # seconds, for starting and for finishing


def _mode(wanted: str) -> str:
    if wanted == "auto":
        wanted = os.environ.get("WANDB_MODE", "auto").lower()
    if wanted in ("disabled", "offline", "dryrun"):
        return "disabled" if wanted == "disabled" else "offline"
    import wandb

    if wandb.login(prompt=False, verify=False):
        return "online"
    if wanted == "auto":
        return "disabled"
    log.warning("Not logged in to W&B, so logging offline. `wandb login` changes that.")
    return "offline"


class Remote:
    def __init__(self, config: Config, folder: Path, run_id: str | None = None, job_type: str = "train") -> None:
        self.id, self._run, self._offline = run_id or uuid.uuid4().hex[:12], None, False
        with self._tolerating():
            mode = _mode(config.wandb.mode)
            if mode != "disabled":
                self._start(config, folder, mode, job_type)

    def _start(self, config: Config, folder: Path, mode: Any, job_type: str) -> None:
        import wandb

        settings = {key.replace(".", "_"): value for key, value in settings_of(config).items()}
        run: Any = wandb.init(
            mode=mode,
            id=self.id,
            resume="allow" if mode == "online" else None,
            name=folder.name,
            dir=folder,
            job_type=job_type,
            config=settings if job_type == "train" else None,
            settings=wandb.Settings(console="off", quiet=True, init_timeout=_PATIENCE, finish_timeout=_PATIENCE),
            **config.wandb.model_dump(exclude={"mode"}),
        )
        self._run, self.id, self._offline = run, run.id, mode == "offline"  # a sweep agent imposes its own id
        # W&B drops rows whose step= goes back, as after a resume, so the step travels as an ordinary field.
        run.define_metric("*", step_metric="step")

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("W&B failed (%s). The run goes on, and its folder has every metric.", error)
            self.finish(failed=True)

    def log(self, row: Row) -> None:
        if self._run:
            with self._tolerating():
                self._run.log(row)

    def table(self, name: str, rows: list[Row], columns: list[str]) -> None:
        if self._run:
            import wandb

            with self._tolerating():
                self._run.log(
                    {name: wandb.Table(columns=columns, data=[[row.get(c) for c in columns] for row in rows])}
                )

    def finish(self, summary: Row | None = None, failed: bool = False) -> None:
        run: Any = self._run
        self._run = None
        if run:
            with self._tolerating():
                if self._offline:
                    log.info("To upload this W&B log: wandb sync %s", Path(run.dir).parent)
                run.summary.update(summary or {})
                run.finish(exit_code=int(failed))
