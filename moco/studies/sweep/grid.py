"""From a command line or a W&B sweep file to the values of each setting."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from moco.config import recipes
from moco.config.parse import collect, from_words, read_yaml
from moco.errors import MocoError

Grid = dict[str, list[Any]]
MAX_TRIALS = 10_000


def _parameters(specs: dict[str, Any], path: Path, prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    for name, spec in specs.items():
        if isinstance(spec, dict) and isinstance(spec.get("parameters"), dict):
            yield from _parameters(spec["parameters"], path, f"{prefix}{name}.")
        else:
            yield prefix + name, _values(prefix + name, spec, path)


def _values(key: str, spec: Any, path: Path) -> list[Any]:
    if not isinstance(spec, dict):
        raise MocoError(f"{path}: {key} needs `value:` or `values:` under it.")
    if "value" in spec:
        return [spec["value"]]
    if isinstance(spec.get("values"), list) and spec["values"]:
        return spec["values"]
    bounds = [str(spec.get(end)) for end in ("min", "max")]
    if all(map(str.isdecimal, bounds)) and spec.get("distribution", "int_uniform") == "int_uniform":
        return list(range(int(bounds[0]), int(bounds[1]) + 1)[: MAX_TRIALS + 1])
    raise MocoError(f"{path}: {key} needs a list of `values`. For distributions, run the file with `wandb sweep`.")


def _from_file(path: Path, content: dict[str, Any]) -> Grid:
    if str(content.get("method", "grid")).lower() != "grid":
        raise MocoError(f"{path}: only grids run locally. For method {content['method']}, use: wandb sweep {path}")
    if not isinstance(content.get("parameters"), dict):
        raise MocoError(f"{path}: `parameters` must map each setting to its `values`.")
    grid = collect(_parameters(content["parameters"], path))
    if "recipe" in grid:
        grid["recipe"] = [
            name if name in recipes.names() else str(recipes.find(str(name), path.parent)) for name in grid["recipe"]
        ]
    project = {f"wandb.{key}": [content[key]] for key in ("project", "entity") if key in content}
    return project | grid


def find_file(first: str | None) -> Path:
    """The recipe, study or sweep file that a command line names."""
    return recipes.find(first or recipes.DEMO, folders=(recipes.FOLDER, recipes.STUDIES))


def read_grid(first: str | None, words: Sequence[str]) -> tuple[str, Grid]:
    """The sweep's name and grid. Commas separate values, except inside [brackets]."""
    given = {key: re.split(r",(?![^\[]*\])", value) for key, value in from_words(words).items()}
    for key, values in given.items():
        if len(values) > 1 and not all(value.strip() for value in values):
            raise MocoError(f"{key} has an empty value. Write its values with commas and no spaces.")
    path = find_file(first)
    content = read_yaml(path)
    if "parameters" in content:
        grid = _from_file(path, content) | given
    elif first and "recipe" in given:
        raise MocoError(f"Two recipes are named: {first} and {given['recipe'][0]}.")
    else:
        grid = {"recipe": [first or recipes.DEMO]} | given
    if not 0 < math.prod(map(len, grid.values())) <= MAX_TRIALS:
        raise MocoError(f"A grid must have from 1 to {MAX_TRIALS:,} trials.")
    return path.stem, grid
