"""A run's evaluations against each other: which checkpoints to keep, and whether it ended below its start."""

from dataclasses import dataclass
from pathlib import Path

from moco.config.schema import Config
from moco.errors import MocoError
from moco.runs import shortcut
from moco.runs.folder import Row, RunFolder
from moco.runs.scores import configured_scores, known_scores, ranking_scores

DECLINE = "This run ended worse than it began"


def require_keepable(config: Config, split: str | None) -> None:
    """`split` is what the run is scored on."""
    keep = config.train.keep
    if keep and not (split and config.eval.metrics):
        raise MocoError(
            "train.keep saves at evaluations, and this run has none. "
            "It needs eval.metrics, and held-out data with labels or scores (data.held_out=validation draws some)."
        )
    if "best" in keep and split != "validation":
        raise MocoError("train.keep=best must not choose on the test split. Set data.held_out=validation.")
    if "best" in keep and not configured_scores(config):
        raise MocoError("train.keep=best needs a metric that ranks encoders, such as eval.metrics=knn.")


@dataclass(frozen=True)
class Evaluations:
    """The score that ranks a run's checkpoints, at each evaluated step."""

    config: Config
    name: str
    by_step: dict[int, float]
    first_step: int  # above 0 in a run that extends another, whose rows it has taken over
    shortcut: str | None = None  # a warning

    @staticmethod
    def of(config: Config, rows: list[Row], first_step: int = 0, scored: int | None = None) -> "Evaluations":
        """`scored` is the number of samples behind each score."""
        names = ranking_scores([config], {name for row in rows for name in row})
        if not names or config.continual.tasks:  # there, each evaluation is of other classes
            return Evaluations(config, "", {}, first_step)
        name = names[0]
        by_step = {row["step"]: row[name] for row in rows if name in row}
        warning = shortcut.taken(config, rows, name, by_step, known_scores()[name].sign, scored)
        return Evaluations(config, name, by_step, first_step, warning)

    def _best_of(self, steps: list[int]) -> int:
        """Of equals, the first."""
        sign = known_scores()[self.name].sign
        return max(steps, key=lambda step: sign * self.by_step[step])

    @property
    def _own_steps(self) -> list[int]:
        return [step for step in self.by_step if step >= self.first_step]

    def best_checkpoint(self) -> Row:
        """The summary's entries for best.pt."""
        if not self._own_steps or "best" not in self.config.train.keep:
            return {}
        step = self._best_of(self._own_steps)
        return {"best_step": step, f"best_{self.name}": self.by_step[step]}

    def files_to_keep(self, folder: RunFolder, step: int) -> list[Path]:
        """Where the checkpoint of an evaluated step is copied."""
        paths = []
        if "evaluations" in self.config.train.keep:
            paths.append(folder.kept_at(step))
        if self.best_checkpoint().get("best_step") == step:
            paths.append(folder.best)
        return paths

    def decline(self) -> str | None:
        """A warning, if the last score is worse than this run's first or that of the run which it extends."""
        if not self._own_steps:
            return None
        last = self._own_steps[-1]
        start = self._best_of([last, self._own_steps[0], min(self.by_step)])
        if start == last:
            return None
        before, now = self.by_step[start], self.by_step[last]
        return f"{DECLINE}: {self.name} was {before:.2f} at step {start}, and is {now:.2f} now. {self._advice()}"

    def _advice(self) -> str:
        if self.shortcut:
            return "The likely cause is the shortcut."
        model, images = self.config.model, self.config.data_part.traits.input == "image"
        if images and (model.pretrained or model.weights) and not (model.freeze_statistics or self.first_step):
            return "The adapt recipe is made for starting weights."
        train = self.config.train
        if train.backbone_lr is not None:
            return "Try a lower train.backbone_lr."
        return f"Try a lower train.{'muon_lr' if train.optimizer == 'muon' else 'lr'}."


def finished_decline(config: Config, rows: list[Row], summary: Row) -> str | None:
    """The warning of a finished run, also one from before summaries had `ended_below_start`."""
    if not summary:
        return None
    warning = Evaluations.of(config, rows, scored=summary.get("scored_samples")).decline()
    if not warning and summary.get("ended_below_start") and config.train.extend:
        warning = f"{DECLINE}: it scores below {config.train.extend}, which it extends."
    if warning and "best_step" in summary:
        warning += f" Its best.pt is from step {summary['best_step']}."
    return warning
