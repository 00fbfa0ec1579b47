"""Every trial of a grid, checked and given its folder."""

import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from moco.config import recipes
from moco.config.identity import experiment, experiment_hash, short_hash
from moco.config.parse import Settings, amend, settings_of
from moco.config.rules import check_launch
from moco.config.schema import Config
from moco.errors import MocoError
from moco.sweep.grid import Grid
from moco.tracking.folder import RunFolder


@dataclass(frozen=True)
class Trial:
    values: Settings  # of the swept keys
    config: Config
    folder: RunFolder

    def __str__(self) -> str:
        return describe(self.values) or "the only trial"


def describe(values: Settings) -> str:
    return " ".join(str(value) if key == "variant" else f"{key}={value}" for key, value in values.items())


def _sweep_folder(name: str, grid: Grid) -> Path:
    if len(grid.get("out", ())) > 1:
        raise MocoError("out is the folder of the whole sweep, and takes one value.")
    # Named for the keys and not their values, so that adding a value finds the finished trials.
    keys = sorted(grid.keys() & experiment(Config()).keys() - {"seed"})
    return Path(grid["out"][0] if "out" in grid else f"sweeps/{name}-{short_hash(keys)}").expanduser().absolute()


def plan(name: str, grid: Grid, processes: int) -> tuple[Path, list[Trial]]:
    root = _sweep_folder(name, grid)
    if RunFolder(root).config_file.exists():
        raise MocoError(f"{root} is a run folder. Choose another `out` for the sweep.")
    existing = {path.name.rpartition("-")[2]: path for path in root.glob("*-*") if path.is_dir()}
    swept = [key for key, values in grid.items() if len(values) > 1]
    group = (os.environ.get("WANDB_RUN_GROUP") or root.name)[:128]
    trials: dict[str, Trial] = {}
    for combination in itertools.product(*grid.values()):
        chosen = dict(zip(grid, combination))
        try:
            config = recipes.load(None, chosen | {"out": str(root)})
            check_launch(config, processes)
        except MocoError as error:
            raise MocoError(f"Nothing was started. {describe({k: chosen[k] for k in swept})}\n{error}") from error
        settings = settings_of(config)
        values = {key: settings.get(key, chosen[key]) for key in swept}
        incidental = {key: settings[key] for key in swept if key in settings.keys() - experiment(config).keys()}
        code = short_hash([experiment_hash(config), incidental]) if incidental else experiment_hash(config)
        label = re.sub(r"[^\w.=]+", "_", describe(values), flags=re.ASCII).strip("._")[:100] or "trial"
        path = existing.get(code, root / f"{label}-{code}")
        config = amend(config, {"out": str(path), "wandb.group": config.wandb.group or group})
        trials.setdefault(code, Trial(values, config, RunFolder(path)))
    return root, list(trials.values())
