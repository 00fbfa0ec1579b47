"""Every trial of a grid, checked and given its folder."""

import itertools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from moco.config import recipes
from moco.config.identity import experiment, experiment_hash, short_hash
from moco.config.parse import FIELDS, Settings, amend, fields, settings_of
from moco.config.rules import check_launch
from moco.config.schema import Config
from moco.errors import MocoError
from moco.runs.folder import RunFolder
from moco.studies.naming import SPLIT, describe
from moco.studies.sweep.grid import Grid
from moco.studies.sweep.split import default_split, names_split


@dataclass(frozen=True)
class Trial:
    values: Settings  # of the swept keys
    config: Config
    folder: RunFolder

    def __str__(self) -> str:
        return describe(self.values) or "the only trial"


def sweep_folder(name: str, grid: Grid) -> Path:
    if len(grid.get("out", ())) > 1:
        raise MocoError("out is the folder of the whole sweep, and takes one value.")
    # Named for the keys and not their values, so that adding a value finds the finished trials.
    keys = sorted(grid.keys() & (experiment(Config()).keys() | fields().keys() - FIELDS.keys()) - {"seed"})
    if "out" in grid:
        return Path(grid["out"][0]).expanduser().absolute()
    # A sweep from format 1 had these without saying so. Saying so, as the studies do, still finds it.
    implied = {SPLIT: ["test"], "refresh.budget": ["256"]}
    unsaid = [key for key in keys if grid[key] != implied.get(key)]
    named, unpinned = (Path(f"sweeps/{name}-{short_hash(each)}") for each in (keys, unsaid))
    earlier = grid.get(SPLIT) == ["test"] and not named.exists() and default_split(unpinned) == "test"
    return (unpinned if earlier else named).absolute()


def plan(
    name: str, grid: Grid, processes: int, can_validate: Callable[[Config], bool] = lambda config: True
) -> tuple[Path, list[Trial]]:
    root = sweep_folder(name, grid)
    if RunFolder(root).config_file.exists():
        raise MocoError(f"{root} is a run folder. Choose another `out` for the sweep.")
    existing = {path.name.rpartition("-")[2]: path for path in root.glob("*-*") if path.is_dir()}
    swept = [key for key, values in grid.items() if len(values) > 1]
    group = (os.environ.get("WANDB_RUN_GROUP") or root.name)[:128]
    validates = default_split(root) == "validation"
    trials: dict[str, Trial] = {}
    for combination in itertools.product(*grid.values()):
        chosen = dict(zip(grid, combination))
        try:
            config = recipes.load(None, chosen | {"out": str(root)})
            check_launch(config, processes)
        except MocoError as error:
            raise MocoError(f"Nothing was started. {describe({k: chosen[k] for k in swept})}\n{error}") from error
        if validates and not names_split(chosen) and can_validate(config):
            config = amend(config, {SPLIT: "validation"})
        settings = settings_of(config)
        values = {key: settings.get(key, chosen[key]) for key in swept}
        incidental = {key: settings[key] for key in swept if key in settings.keys() - experiment(config).keys()}
        code = short_hash([experiment_hash(config), incidental]) if incidental else experiment_hash(config)
        label = re.sub(r"[^\w.=]+", "_", describe(values), flags=re.ASCII).strip("._")[:100] or "trial"
        path = existing.get(code, root / f"{label}-{code}")
        config = amend(config, {"out": str(path), "wandb.group": config.wandb.group or group})
        trials.setdefault(code, Trial(values, config, RunFolder(path)))
    return root, list(trials.values())
