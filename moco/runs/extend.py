"""`train.extend`: a new run that begins with all that another one had reached."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moco.config.identity import differences
from moco.config.parse import amend, settings_of
from moco.config.schema import Config
from moco.data.manifest import MANIFEST_FILE
from moco.errors import MocoError
from moco.runs import checkpoint
from moco.runs.folder import RunFolder
from moco.system.files import atomic

# What nothing in a checkpoint depends on.
_FREE = (
    "train.extend", "train.epochs", "train.steps", "train.minutes", "train.keep", "train.lr", "train.muon_lr",
    "train.backbone_lr", "train.head_steps", "train.clip", "train.schedule", "train.warmup_epochs", "train.warmup_from",
    "train.cosine_to", "eval.during",
)  # fmt: skip


@dataclass(frozen=True)
class Origin:
    """The run that is gone on from. It is only read."""

    folder: RunFolder
    file: Path

    def state(self) -> dict[str, Any]:
        """Its checkpoint, as that of a run that begins there and has no W&B id yet."""
        state = checkpoint.load(self.file)
        if "optimizer" not in state:
            raise MocoError(f"train.extend: {self.folder.path} was never trained. Start from it with model.weights.")
        length, metrics = state["tracking"]["metrics_bytes"], self.folder.metrics_file
        if not metrics.is_file() or metrics.stat().st_size < length:
            raise MocoError(f"{metrics} has lost rows that {self.file.name} counts on. Restore it to go on.")
        return state | {"tracking": {"metrics_bytes": length, "first_step": state["step"]}}

    def settled(self, config: Config) -> Config:
        """`config` with this run's precision, and its values for all that is `auto`."""
        then = settings_of(self.folder.config())
        return amend(config, {key: then[key] for key in ("train.precision", *config.undecided)})

    def hand_over(self, folder: RunFolder) -> None:
        """Its rows, and its record of the data."""
        for path in filter(Path.exists, (self.folder.metrics_file, self.folder.path / MANIFEST_FILE)):
            with atomic(folder.path / path.name) as file:
                file.write(path.read_bytes())

    def require_longer(self, reached: int, steps: int, steps_per_epoch: int) -> None:
        if steps <= reached:
            raise MocoError(
                f"train.extend: {self.folder.path} has had {reached} steps, or {reached / steps_per_epoch:.3g} epochs, "
                f"and this run would end at step {steps}. train.epochs and train.steps give the total: raise them."
            )


def find_origin(config: Config) -> Origin | None:
    """None for a run that extends nothing, or that has a checkpoint of its own by now."""
    out = RunFolder(config.out or "")
    if not config.train.extend:
        return None
    path = Path(config.train.extend)
    folder = RunFolder(path.parent if path.is_file() else path)
    if out.path.resolve().is_relative_to(folder.path.resolve()):
        raise MocoError(f"train.extend leaves {folder.path} as it is. Choose an `out` outside it.")
    if out.checkpoint.exists() or out.finished:
        return None
    before = folder.config()
    if not folder.finished and path in (folder.path, folder.checkpoint):
        raise MocoError(f"train.extend: {folder.path} is unfinished. First run: moco train {folder.config_file}")
    then = settings_of(before)
    if changed := differences(before, amend(config, {key: then[key] for key in (*_FREE, *config.undecided)})):
        raise MocoError(
            f"train.extend: {folder.path} has other settings: {', '.join(changed)}. Leave out the recipe to take its "
            "own; only the length and the rates can change. To keep its backbone alone, use model.weights."
        )
    return Origin(folder, path if path.is_file() else folder.checkpoint)
