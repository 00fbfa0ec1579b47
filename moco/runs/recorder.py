"""Sends each row of a run to its folder, the terminal and W&B. Only rank 0 has one."""

import logging
from pathlib import Path

from moco.config.schema import Config
from moco.runs.best_checkpoint import Evaluations
from moco.runs.export import export
from moco.runs.folder import Row, RunFolder
from moco.runs.progress import Display, describe_scores
from moco.runs.sheets.neighbours import neighbours_sheet
from moco.runs.sheets.views import views_sheet
from moco.runs.wandb_logger import WandbLogger
from moco.training.step import Learner

log = logging.getLogger("moco")


class Recorder:
    def __init__(
        self, config: Config, folder: RunFolder, first_step: int, steps: int, saved: Row, scored: int | None
    ) -> None:
        self.config, self.folder, self.scored = config, folder, scored
        folder.rewind_metrics(saved.get("metrics_bytes", 0))
        self.wandb = WandbLogger(config, folder.path, saved.get("wandb_id"))
        if self.wandb.id != saved.get("wandb_id"):  # as under a sweep agent, whose new run lacks the rows so far
            for row in folder.rows():
                self.wandb.log(row)
        self.display = Display(first_step, steps)
        self._shortcut: str | None = None  # said once

    def record(self, row: Row, scores: Row) -> None:
        self.folder.append(row | scores)
        self.wandb.log(row | scores)
        self.display.show(row)
        if scores:
            log.info("step %d%s  %s", row["step"], "" if row["step"] else " (untrained)", describe_scores(scores))
        if scores and not self._shortcut:
            self._shortcut = Evaluations.of(self.config, self.folder.rows(), scored=self.scored).shortcut
            if self._shortcut:
                log.warning("%s", self._shortcut)

    def show_views(self, learner: Learner) -> None:
        if "views" in self.config.wandb.upload:
            self.wandb.sheet("views", lambda: views_sheet(self.config, learner))

    def publish(self, learner: Learner) -> None:
        """Once the run is finished and saved."""

        def write(folder: Path) -> None:
            log.info("Exporting the backbone for W&B.")
            export(self.folder.path, folder / "backbone.safetensors")

        if "neighbours" in self.config.wandb.upload:
            source, encoder = learner.planner.source, learner.method.encoder
            self.wandb.sheet("neighbours", lambda: neighbours_sheet(self.config, source, encoder.eval()))
        if "export" in self.config.wandb.upload:
            self.wandb.model(write)

    def state_dict(self) -> Row:
        return {"metrics_bytes": self.folder.sync_metrics(), "wandb_id": self.wandb.id}

    def close(self, summary: Row | None) -> None:
        self.display.close()
        self.wandb.finish(summary, failed=summary is None)
