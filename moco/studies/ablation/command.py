"""`moco ablate`: one sweep in two rounds. The second gives the best controls as much time as the recipe took."""

import argparse
import logging
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from moco.config import recipes
from moco.config.schema import Config
from moco.errors import MocoError
from moco.studies.ablation.account import UNTRAINED, Account, equal_time, paired
from moco.studies.ablation.controls import Control, Name, controls, has_momentum
from moco.studies.naming import quality
from moco.studies.report.compare import Arm, group_arms, quality_metric
from moco.studies.report.results import read_results
from moco.studies.sweep.command import require_finished, run_grid
from moco.studies.sweep.grid import Grid, read_grid
from moco.studies.sweep.plan import plan
from moco.studies.sweep.survey import Survey
from moco.system.files import write_text

log = logging.getLogger("moco")
CONCLUSION = "ablation.txt"
_SAME_TIME = 0.03  # a control whose pace is this near the recipe's has had equal time already


def _read(first: str | None, words: Sequence[str], metric: str | None) -> tuple[str, Grid, Config]:
    name, grid = read_grid(first, words)
    if several := [key for key, values in grid.items() if key == "variant" or (key != "seed" and len(values) > 1)]:
        raise MocoError(f"{several[0]}: moco ablate takes one recipe, and a list only for seed. Write a list [a,b].")
    # Measuring drift would count towards the time of those arms alone that have a store.
    grid = {"staleness.every": [0]} | grid | {"seed": grid.get("seed", [0, 1, 2])}
    config = recipes.load(None, {key: values[0] for key, values in grid.items()})
    given = [name for name, score in quality().items() if set(score.sources) & set(config.eval.metrics)]
    if not given:
        raise MocoError("eval.metrics gives no score that could compare the controls. Add one, such as knn.")
    if metric and metric not in given:
        raise MocoError(f"--metric={metric}: eval.metrics gives {', '.join(given)}.")
    return f"{name}-ablation", grid, config


def _announce(arms: Mapping[Name, Control], seeds: int) -> None:
    shares = {control.variant: control.work / arms[Name.RECIPE].work for control in arms.values()}
    log.info("%-26s%5s  %s", "Arm", "Work", "Settings")
    for name, control in arms.items():
        log.info("%-26s%4.1f×  %s", name, shares[control.variant], control.variant)
    log.info(
        "Cost: %d runs, and up to %d more at equal time. By encoder passes, that is about %.0f runs of the recipe.",
        *(len(shares) * seeds, 2 * seeds, (sum(shares.values()) + 2) * seeds),
    )


def _arms(root: Path, variants: Mapping[str, str]) -> dict[str, Arm]:
    found = {arm.values["variant"]: arm for arm in group_arms(read_results(root))}
    return {name: found[variant] for name, variant in variants.items()}


def _seconds(arm: Arm) -> float:
    """At its pace once warm: what a start costs says nothing of the method."""
    return arm.mean("steps") * arm.mean("batch_size") / (arm.mean("samples_per_second") or 1)


def _at_equal_time(arms: Mapping[str, Arm], config: Config, metric: str) -> dict[str, str]:
    """The variants for the best control, and for the best without a store: a slow one may lead at equal steps only."""
    recipe, found = arms[Name.RECIPE], {}
    scored = [name for name, arm in arms.items() if arm is not recipe and arm.by_seed(metric)]
    ranked = sorted(scored, key=lambda name: -arms[name].mean(metric)) if recipe.by_seed(metric) else []
    for name in [*ranked[:1], *[name for name in ranked if name in (Name.PLAIN, Name.MOMENTUM)][:1]]:
        scale = _seconds(recipe) / _seconds(arms[name])
        key, now = ("epochs", config.train.epochs) if config.continual.tasks else ("steps", arms[name].mean("steps"))
        length = max(1, round(now * scale))
        longer = f" train.{key}={length}" * (abs(scale - 1) > _SAME_TIME and length != now)
        found[name] = arms[name].values["variant"] + longer
    return found


def _table(arms: Mapping[str, Arm], scores: Mapping[str, Mapping[int, float]], metric: str) -> list[str]:
    rows = [["Arm", metric, "Against the recipe", "Negatives", "Age", "Steps", "Seconds"]]
    for name, arm in arms.items():
        gap = None if name == Name.RECIPE else paired(scores, (name, Name.RECIPE))
        measured = [f"{arm.mean('negatives'):,.0f}", f"{arm.mean('age'):.1f}", f"{arm.mean('steps'):,.0f}"]
        cells = [str(arm.estimate(metric)), gap.signed if gap else "", *measured, f"{_seconds(arm):,.1f}"]
        rows.append([name, *(cells if scores[name] else ["failed", *[""] * (len(cells) - 1)])])
    first, *widths = (max(map(len, column)) for column in zip(*rows))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows]


def _conclusion(arms: Mapping[str, Arm], planned: Mapping[Name, Control], metric: str) -> str:
    recipe, config = arms[Name.RECIPE], planned[Name.RECIPE].config
    scores = {name: arm.by_seed(metric) for name, arm in arms.items()}
    timed = {name: _seconds(arms[equal_time(name)]) / _seconds(recipe) for name in arms if equal_time(name) in arms}
    replaced = Name.YOUNGER in planned and planned[Name.YOUNGER].config.refresh != config.refresh
    account = Account(
        scores | {UNTRAINED: recipe.by_seed(f"{metric}_untrained")},
        has_momentum(config),
        Name.UNREFRESHED if replaced and Name.UNREFRESHED in arms else Name.RECIPE,
        timed,
    )
    return "\n".join([*_table(arms, scores, metric), "", textwrap.fill(account.paragraph(metric, recipe.split), 120)])


def ablate(first: str | None, words: Sequence[str], options: argparse.Namespace) -> None:
    name, grid, config = _read(first, words, options.metric)
    planned, survey = controls(config), Survey()
    variants: dict[str, str] = {name: control.variant for name, control in planned.items()}

    def with_variants() -> Grid:
        """Seed by seed, so that a machine whose speed changes treats all arms alike."""
        return grid | {"variant": list(dict.fromkeys(variants.values()))}

    _, trials = plan(name, with_variants(), options.nproc or 1)
    _announce(planned, len({trial.config.seed for trial in trials}))
    if (options.jobs or 1) > 1:
        log.warning("Trials that share a device slow each other unevenly, so equal time is rough with --jobs.")
    opened = (survey.on_split(config, split) for split in ("validation", "test"))
    if not options.dry_run and all(found and not found.split for found in opened):
        raise MocoError("The data has no held-out split with labels or scores, so the controls cannot be compared.")
    root, trials = run_grid(name, with_variants(), options.metric, options, survey, last=False)
    if options.dry_run:
        return
    if not (metric := quality_metric(read_results(root), options.metric)):
        require_finished(trials)
        raise MocoError(f"No trial in {root} has a score that could compare the controls.")
    again = _at_equal_time(_arms(root, variants), config, metric)
    variants |= {equal_time(name): variant for name, variant in again.items()}
    root, trials = run_grid(name, with_variants(), options.metric, options, survey, tried=trials)
    write_text(root / CONCLUSION, (text := _conclusion(_arms(root, variants), planned, metric)) + "\n")
    log.info("\n%s", text)
    require_finished(trials)
