"""Every trial of a grid, checked and given its folder and the split that it is scored on."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from moco.config import recipes
from moco.config.identity import experiment, experiment_hash, short_hash
from moco.config.parse import FIELDS, Settings, amend, expand_variant, fields, settings_of
from moco.config.rules import check_launch
from moco.config.schema import Config
from moco.errors import MocoError
from moco.runs.folder import MANIFEST, RunFolder
from moco.studies.naming import SPLIT, describe
from moco.studies.sweep.grid import Grid
from moco.studies.sweep.survey import Survey
from moco.system.formats import read_json


@dataclass(frozen=True)
class Trial:
    values: Settings  # of the swept keys
    config: Config
    folder: RunFolder

    def __str__(self) -> str:
        return describe(self.values) or "the only trial"


def _names_split(settings: Settings) -> bool:
    """Whether these settings of a trial, their variant or their recipe choose the split."""
    given = expand_variant(settings)
    return SPLIT in given or SPLIT in recipes.read(recipes.find(str(given.get("recipe", recipes.DEMO))))


def default_split(root: Path) -> str:
    """For trials that name none. A sweep from format 1 does not record it, and keeps the one that it began with."""
    if not (root / MANIFEST).is_file():
        return "validation"
    manifest = read_json(root / MANIFEST)
    if "default_split" in manifest:
        return str(manifest["default_split"])
    folders = (RunFolder(root / name) for name in manifest["trials"])
    began_on_test = any(f.config().data.held_out == "test" for f in folders if f.config_file.exists())
    return "test" if began_on_test else "validation"


def for_agent(config: Config, recipe: str | None, overrides: Settings) -> Config:
    """W&B chooses by the scores that it is sent, so they are from validation, as in a local sweep.

    `config` is what `recipe` and `overrides` give.
    """
    given = ({"recipe": recipe} if recipe else {}) | overrides
    if os.environ.get("WANDB_SWEEP_ID") and not _names_split(given) and Survey().can_validate(config):
        return recipes.load(recipe, overrides | {SPLIT: "validation"})
    return config


def sweep_folder(grid: Grid) -> Path:
    if "out" in grid.swept:
        raise MocoError("out is the folder of the whole sweep, and takes one value.")
    if "out" in grid.values:
        return Path(grid.values["out"][0]).expanduser().absolute()
    # Named for the keys and not their values, so that adding a value finds the finished trials.
    keys = sorted(set(grid.keys) & (experiment(Config()).keys() | fields().keys() - FIELDS.keys()) - {"seed"})
    folder = Path(f"sweeps/{grid.name}-{short_hash(keys)}").absolute()
    # These were the defaults in format 1. The studies now state them, and still find the folders that they had then.
    old_defaults = {SPLIT: ["test"], "refresh.budget": ["256"]}
    old_keys = [key for key in keys if key not in old_defaults or grid.values.get(key) != old_defaults[key]]
    old_folder = folder.with_name(f"{grid.name}-{short_hash(old_keys)}")
    is_old = grid.values.get(SPLIT) == ["test"] and not folder.exists() and default_split(old_folder) == "test"
    return old_folder if is_old else folder


def plan(
    grid: Grid, processes: int, can_validate: Callable[[Config], bool] = lambda config: True
) -> tuple[Path, list[Trial]]:
    root, swept = sweep_folder(grid), grid.swept
    if RunFolder(root).config_file.exists():
        raise MocoError(f"{root} is a run folder. Choose another `out` for the sweep.")
    existing = {path.name.rpartition("-")[2]: path for path in root.glob("*-*") if path.is_dir()}
    group = (os.environ.get("WANDB_RUN_GROUP") or root.name)[:128]
    validates = default_split(root) == "validation"
    trials: dict[str, Trial] = {}
    for chosen in grid.combinations():
        try:
            config = recipes.load(None, chosen | {"out": str(root)})
            check_launch(config, processes)
        except MocoError as error:
            raise MocoError(f"Nothing was started. {describe({k: chosen[k] for k in swept})}\n{error}") from error
        if validates and not _names_split(chosen) and can_validate(config):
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
