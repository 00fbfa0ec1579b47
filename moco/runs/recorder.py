"""Sends each row of a run to its folder, the terminal and W&B. Only rank 0 has one."""

import logging

from moco.config.schema import Config
from moco.runs.folder import Row, RunFolder
from moco.runs.progress import Display, describe_scores
from moco.runs.remote import Remote

log = logging.getLogger("moco")


class Recorder:
    def __init__(self, config: Config, folder: RunFolder, first_step: int, steps: int, saved: Row) -> None:
        self.folder = folder
        folder.rewind_metrics(saved.get("metrics_bytes", 0))
        self.remote = Remote(config, folder.path, saved.get("wandb_id"))
        if self.remote.id != saved.get("wandb_id"):  # as under a sweep agent, whose new run lacks the rows so far
            for row in folder.rows():
                self.remote.log(row)
        self.display = Display(first_step, steps)

    def record(self, row: Row, scores: Row) -> None:
        self.folder.append(row | scores)
        self.remote.log(row | scores)
        self.display.show(row)
        if scores:
            log.info("step %d%s  %s", row["step"], "" if row["step"] else " (untrained)", describe_scores(scores))

    def state_dict(self) -> Row:
        return {"metrics_bytes": self.folder.sync_metrics(), "wandb_id": self.remote.id}

    def close(self, summary: Row | None) -> None:
        self.display.close()
        self.remote.finish(summary, failed=summary is None)
