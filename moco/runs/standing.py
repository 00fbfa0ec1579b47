"""How a run's evaluations compare with each other: which is the best, and whether the last is below the first."""

from dataclasses import dataclass
from pathlib import Path

from moco.config.schema import Config
from moco.errors import MocoError
from moco.runs.folder import Row, RunFolder


def _deciding_score(config: Config) -> tuple[str, int] | None:
    """The name of the first metric's main score, and the sign of better."""
    for part in config.metric_parts:
        if name := part.name if part.foreign else part.traits.score:
            return name, -1 if part.traits.lower_is_better else 1
    return None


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
    if "best" in keep and not _deciding_score(config):
        raise MocoError("train.keep=best needs a metric that ranks encoders, such as eval.metrics=knn.")


@dataclass(frozen=True)
class Standing:
    """A run that extends another has its best among the steps from `first_step` on."""

    config: Config
    folder: RunFolder
    first_step: int

    def _scored(self) -> tuple[str, int, list[Row]]:
        deciding = None if self.config.continual.tasks else _deciding_score(self.config)  # each task is scored apart
        name, sign = deciding or ("", 1)
        return name, sign, [row for row in self.folder.rows() if name in row and row["step"] >= self.first_step]

    def best(self) -> Row:
        """For the summary. Of equals, the earliest."""
        name, sign, rows = self._scored()
        if not rows or "best" not in self.config.train.keep:
            return {}
        row = max(rows, key=lambda row: sign * row[name])
        return {"best_step": row["step"], f"best_{name}": row[name]}

    def to_keep(self, step: int) -> list[Path]:
        """The further files for the state of an evaluated step."""
        each = [self.folder.kept_at(step)] if "evaluations" in self.config.train.keep else []
        return each + [self.folder.best] * (self.best().get("best_step") == step)

    def fall(self) -> str | None:
        """In words, if the run has ended below its start."""
        name, sign, rows = self._scored()
        if not rows:
            return None
        origin = next(row for row in self.folder.rows() if name in row)  # of the run that this one extends
        model, first, last = self.config.model, max(rows[0], origin, key=lambda row: sign * row[name]), rows[-1]
        if sign * last[name] >= sign * first[name]:
            return None
        adapts = model.freeze_statistics or self.config.data_part.traits.input != "image" or self.first_step
        advice = (
            f"Try a lower train.{'lr' if self.config.train.backbone_lr is None else 'backbone_lr'}"
            if adapts or not (model.pretrained or model.weights)
            else "The adapt recipe is made for starting weights"
        )
        best = self.best()
        return (
            f"This run ended worse than it began: {name} was {first[name]:.2f} at step {first['step']}, "
            f"and is {last[name]:.2f} now. {advice}."
            + (f" {self.folder.best} is from step {best['best_step']}." if best else "")
        )
