"""Recipes: settings files, found by name or path, each optionally built on another."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moco.config.automatic import AUTO, PLAIN
from moco.config.identity import experiment_hash, settings_from_format_1, settings_from_format_2
from moco.config.parse import (
    Settings,
    converted,
    expand_variant,
    from_saved,
    read_yaml,
    settings_of,
    undecided,
    validate,
)
from moco.config.rules import unused
from moco.config.schema import Config
from moco.errors import MocoError, suggestion
from moco.system.formats import check_format

_PACKAGE = Path(__file__).parent.parent
FOLDER = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"
STUDIES = FOLDER / "sweeps"
DEMO = "digits"
_OF_A_RUN = ("checkpoint.pt", "metrics.jsonl", "summary.json")


def names(folder: Path = FOLDER) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def find(recipe: str, beside: Path = Path(), folders: tuple[Path, ...] = (FOLDER,)) -> Path:
    shipped = {name: folder for folder in folders for name in names(folder)}
    name = recipe.lower()
    if name in shipped:
        return shipped[name] / f"{name}.yaml"
    if (beside / recipe).is_file():
        return beside / recipe
    raise MocoError(
        f"{recipe} is neither a recipe nor a file.{suggestion(recipe, shipped)} Recipes: {', '.join(shipped)}."
    )


def read(path: Path, built_on_it: tuple[Path, ...] = (), pretrained: bool = False) -> Settings:
    """With `pretrained`, the recipe that a file names as `if_pretrained` lies on top of that file."""
    if path.resolve() in built_on_it:
        raise MocoError(f"{path} is its own base: `recipe` goes round in a circle.")
    tree = read_yaml(path)
    instead = str(tree.pop("if_pretrained", ""))
    tree.pop("chosen", None)  # a run's record of which settings were `auto`
    version = str(tree.pop("format", ""))  # a run's own settings carry one, from format 2 on
    if version:
        check_format({"format": int(version) if version.isdecimal() else None}, path)
    try:
        settings = from_saved(tree)
    except MocoError as error:
        raise MocoError(f"{path}: {error}") from error
    if not version and path.name == "config.yaml" and any(path.with_name(name).exists() for name in _OF_A_RUN):
        settings = settings_from_format_1(settings)
    if version == "2":
        settings = settings_from_format_2(settings)
    if instead and pretrained:
        settings = {key: value for key, value in settings.items() if key not in undecided(settings)}
        settings |= read(find(instead, path.parent), (*built_on_it, path.resolve()))
    if "recipe" not in settings:
        return settings
    base = find(str(settings.pop("recipe")), path.parent)
    return _on_top(settings, read(base, (*built_on_it, path.resolve()), pretrained))


def _on_top(changes: Settings, base: Settings) -> Settings:
    """A budget in minutes replaces the base's steps, and another length replaces the base's budget."""

    def has(settings: Settings, name: str) -> bool:
        return bool(converted(f"train.{name}", settings[f"train.{name}"])) if f"train.{name}" in settings else False

    replaced = has(changes, "minutes") or (has(base, "minutes") and (has(changes, "epochs") or has(changes, "steps")))
    return base | (dict.fromkeys(["train.steps", "train.minutes"]) if replaced else {}) | changes


def _extended(changes: Settings) -> Path | None:
    """The settings file of the run that `train.extend` names."""
    given = converted("train.extend", changes.get("train.extend"))
    if not given:
        return None
    file = (Path(given).parent if Path(given).is_file() else Path(given)) / "config.yaml"
    if not file.is_file():
        raise MocoError(f"train.extend: {given} is neither a run folder nor a checkpoint in one.")
    return file


def load(recipe: str | None, overrides: Mapping[str, Any]) -> Config:
    """A recipe with overrides on top and `out` filled in. The overrides may name the recipe instead."""
    changes = expand_variant(overrides)
    if recipe and "recipe" in changes:
        raise MocoError(f"Two recipes are named: {recipe} and {changes['recipe']}.")
    extended = _extended(changes)
    path = find(str(changes.pop("recipe", recipe or extended or DEMO)))
    settings, name = read(path), path.stem
    if converted("model.pretrained", (settings | changes).get("model.pretrained", False)):
        settings = read(path, pretrained=True)
    if path.name == "config.yaml" and extended:
        dropped = ["out", "train.steps"] if "train.epochs" in changes else ["out"]
        settings, name = settings | dict.fromkeys(dropped), path.resolve().parent.name
    elif path.name == "config.yaml" and path.with_name("checkpoint.pt").exists():
        settings["out"] = str(path.parent)  # a run's own settings continue it, wherever it has been moved
    if not extended and changes.keys() & {"train.epochs", "train.steps", "train.minutes"}:
        # What a run chose for its own length is chosen again for this one.
        chosen = read_yaml(path).get("chosen", [])
        settings |= {key: AUTO for key in PLAIN if key in chosen}
    settings = _on_top(changes, settings)
    config = validate(settings)
    kept = settings_of(config)
    idle = [key for key in changes if key not in kept]
    if idle:
        raise MocoError(
            f"{idle[0]} would be ignored, since this run does not use the part {idle[0].partition('.')[0]}."
        )
    for key, part in unused(config).items():
        if key in changes:
            raise MocoError(f"{key} would be ignored, since {part} does not take it.")
    return config if config.out else validate(settings | {"out": f"runs/{name}-{experiment_hash(config)}"})
