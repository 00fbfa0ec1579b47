"""From a command line or a W&B sweep file to the settings of each trial, and the score that ranks them."""

import itertools
import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import NormalDist
from typing import Any

from moco.config import recipes
from moco.config.parse import Settings, collect, from_words, read_yaml
from moco.config.schema import Config
from moco.errors import MocoError, suggestion
from moco.runs.scores import configured_scores, known_scores

MAX_TRIALS = 10_000
_ATTEMPTS = 50  # draws for each trial that is wanted, since repeats are passed over
_DISTRIBUTION = re.compile(r"(q_)?(inv_log_|log_)?(uniform_values|uniform|normal)")
Spec = dict[str, Any]  # a parameter of a sweep file, with every number still as text
Draw = Callable[[float], Any]  # from a uniform number between 0 and 1 to a value


@dataclass(frozen=True)
class Grid:
    """Every combination of `values`, for each of the `draws` of a random search."""

    name: str
    values: dict[str, list[Any]]
    draws: list[Settings] = field(default_factory=lambda: [{}])
    metric: str | None = None  # as the sweep file names it
    metric_may_lapse: bool = False  # the command line has changed what is measured

    @property
    def keys(self) -> list[str]:
        return [*self.draws[0], *self.values]

    @property
    def swept(self) -> list[str]:
        return [*self.draws[0], *(key for key, values in self.values.items() if len(values) > 1)]

    def combinations(self) -> Iterator[Settings]:
        for draw, *values in itertools.product(self.draws, *self.values.values()):
            yield draw | dict(zip(self.values, values))


def _parameters(specs: dict[str, Any], path: Path, prefix: str = "") -> Iterator[tuple[str, Spec]]:
    for name, spec in specs.items():
        if not isinstance(spec, dict):
            raise MocoError(f"{path}: {prefix}{name} needs `value:` or `values:` under it.")
        if isinstance(spec.get("parameters"), dict):
            yield from _parameters(spec["parameters"], path, f"{prefix}{name}.")
        else:
            yield prefix + name, spec


def _is_whole(spec: Spec) -> bool:
    """As in W&B, two whole bounds ask for whole numbers unless another distribution is named."""
    bounds = all(str(spec.get(end)).isdecimal() for end in ("min", "max"))
    return bounds and spec.get("distribution", "int_uniform") == "int_uniform"


def _listed_values(spec: Spec) -> Sequence[Any]:
    """Empty for a continuous distribution."""
    if "value" in spec:
        return [spec["value"]]
    if isinstance(spec.get("values"), list):
        return spec["values"]
    return range(int(spec["min"]), int(spec["max"]) + 1) if _is_whole(spec) else []


def _number(spec: Spec, name: str, default: float = math.nan) -> float:
    try:
        number = float(spec.get(name, default))
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"`{name}` must be a number")
    return number


def _choice(spec: Spec, values: Sequence[Any]) -> Draw:
    if "probabilities" not in spec:
        return lambda share: values[int(share * len(values))]
    weights = [_number({"probabilities": weight}, "probabilities") for weight in spec["probabilities"]]
    if len(weights) != len(values) or min(weights) < 0 or not math.isclose(sum(weights), 1, abs_tol=1e-3):
        raise ValueError("`probabilities` must have a share for each value, and add up to 1")
    ends = [end / sum(weights) for end in itertools.accumulate(weights)]
    return lambda share: values[sum(share >= end for end in ends[:-1])]


def _distribution(spec: Spec) -> Draw:
    """W&B's, by their names: log_uniform takes logarithms as its bounds, and log_uniform_values the values."""
    if values := _listed_values(spec):
        return _choice(spec, values)
    name = str(spec.get("distribution", "uniform"))
    parsed = _DISTRIBUTION.fullmatch(name)
    if not parsed:
        raise ValueError(
            "int_uniform needs two whole bounds" if name == "int_uniform" else f"{name} needs `wandb sweep`"
        )
    rounded, logarithmic, shape = parsed.groups()
    sign = -1 if logarithmic == "inv_log_" and shape != "uniform_values" else 1
    if shape == "normal":
        quantile = NormalDist(_number(spec, "mu", 0), _number(spec, "sigma", 1)).inv_cdf
    else:
        low, high = _number(spec, "min"), _number(spec, "max")
        if low > high:
            raise ValueError("`min` must not exceed `max`")
        if logarithmic and shape == "uniform_values":
            if low <= 0:
                raise ValueError(f"`min` must be above 0 for {name}")
            low, high = math.log(low), math.log(high)

        def quantile(p: float) -> float:
            return low + p * (high - low)

    step = _number(spec, "q", 1)

    def draw(share: float) -> float:
        value = math.exp(sign * quantile(share)) if logarithmic else quantile(share)
        value = float(f"{round(value / step) * step:.12g}" if rounded else f"{value:.5g}")  # short enough for a name
        return int(value) if value.is_integer() else value

    return draw


def _random_draws(specs: dict[str, Spec], count: int, path: Path) -> list[Settings]:
    """Each value is a function of its key and its trial's number, so a higher run_cap keeps the earlier trials."""
    columns = []
    for key, spec in specs.items():
        try:
            draw = _distribution(spec)
            draw(1e-9), draw(1 - 1e-9)  # what fails, fails at an end
        except (ValueError, TypeError, ArithmeticError) as error:
            raise MocoError(f"{path}: {key} cannot be drawn: {error}.") from error
        columns.append((key, draw))
    found: dict[str, Settings] = {}
    for number in range(_ATTEMPTS * count):
        settings = {key: draw(random.Random(f"{key} {number}").random()) for key, draw in columns}
        found.setdefault(repr(settings), settings)
        if len(found) == count:
            break
    return list(found.values())


def _run_cap(path: Path, content: Spec) -> int:
    text = str(content.get("run_cap", ""))
    if not text.isdecimal() or not 0 < int(text) <= MAX_TRIALS:
        raise MocoError(f"{path}: a random search needs `run_cap`, its number of trials, from 1 to {MAX_TRIALS:,}.")
    return int(text)


def _named_metric(path: Path, spec: Any) -> str | None:
    if spec is None:
        return None
    if not isinstance(spec, dict) or not isinstance(spec.get("name"), str):
        raise MocoError(f"{path}: `metric` needs a name, as in `metric: {{name: knn, goal: maximize}}`.")
    name = _rankable(spec["name"], f"{path}: metric {spec['name']}")
    better, goal = ("lower", "minimize") if known_scores()[name].lower_is_better else ("higher", "maximize")
    if str(spec.get("goal", goal)).lower() != goal:
        raise MocoError(f"{path}: {better} is better for {name}, so its goal cannot be {spec['goal']}. Use {goal}.")
    return name


def _rankable(name: str, given_as: str) -> str:
    known = known_scores()
    if name not in known:
        raise MocoError(f"{given_as} cannot rank trials.{suggestion(name, known)} Choose from {', '.join(known)}.")
    return name


def _from_file(path: Path, content: Spec, given: dict[str, list[str]]) -> Grid:
    method = str(content.get("method", "grid")).lower()
    if method not in ("grid", "random"):
        raise MocoError(f"{path}: grid and random run locally. For method {content['method']}, use: wandb sweep {path}")
    if not isinstance(content.get("parameters"), dict):
        raise MocoError(f"{path}: `parameters` must map each setting to its `values`.")
    specs = collect(_parameters(content["parameters"], path))
    if "recipe" in specs:  # a file's path is from the sweep file
        names = [str(name) for name in _listed_values(specs["recipe"])]
        found = [name if name in recipes.names() else str(recipes.find(name, path.parent)) for name in names]
        specs["recipe"] = {key: value for key, value in specs["recipe"].items() if key != "value"} | {"values": found}
    values = {f"wandb.{key}": [content[key]] for key in ("project", "entity") if key in content}
    drawn = {}
    for key, spec in specs.items():
        listed = given.get(key) or list(_listed_values(spec)[: MAX_TRIALS + 1])
        if method == "random" and key not in given and len(listed) != 1:
            drawn[key] = spec
        elif listed:
            values[key] = listed
        else:
            raise MocoError(f"{path}: {key} needs a list of `values`. For a distribution, set `method: random`.")
    draws = _random_draws(drawn, _run_cap(path, content), path) if method == "random" else [{}]
    may_lapse = bool(given.keys() & {"recipe", "variant", "eval.metrics"})
    return Grid(path.stem, values | given, draws, _named_metric(path, content.get("metric")), may_lapse)


def read_grid(first: str | None, words: Sequence[str]) -> Grid:
    """`first` names a recipe, a study or a file. Commas separate values, except inside [brackets]."""
    given = {key: re.split(r",(?![^\[]*\])", value) for key, value in from_words(words).items()}
    for key, values in given.items():
        if len(values) > 1 and not all(value.strip() for value in values):
            raise MocoError(f"{key} has an empty value. Write its values with commas and no spaces.")
    path = recipes.find(first or recipes.DEMO, folders=(recipes.FOLDER, recipes.STUDIES))
    content = read_yaml(path)
    if "parameters" in content:
        grid = _from_file(path, content, given)
    elif first and "recipe" in given:
        raise MocoError(f"Two recipes are named: {first} and {given['recipe'][0]}.")
    else:
        grid = Grid(path.stem, {"recipe": [first or recipes.DEMO]} | given)
    if len(grid.draws) * math.prod(map(len, grid.values.values())) > MAX_TRIALS:
        raise MocoError(f"A sweep can have at most {MAX_TRIALS:,} trials.")
    return grid


def ranking_metric(grid: Grid, option: str | None, configs: Sequence[Config]) -> str | None:
    """The score that `--metric` or else the sweep file names, once it is sure that these trials measure it."""
    name = _rankable(option, f"--metric={option}") if option else grid.metric
    if name is None or any(name in configured_scores(config) for config in configs):
        return name
    if not option and grid.metric_may_lapse:  # as when a study is run on another kind of data
        return None
    metrics = " or ".join(known_scores()[name].metrics)
    raise MocoError(f"No trial measures {name}, so it cannot rank them. Add {metrics} to eval.metrics.")
