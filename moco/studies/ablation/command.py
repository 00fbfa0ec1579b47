"""`moco ablate`: one sweep in two rounds. The second gives the best controls as much time as the recipe took."""

import argparse
import logging
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace

from moco.config import recipes
from moco.config.identity import experiment_hash
from moco.config.parse import Settings
from moco.config.schema import Config
from moco.errors import MocoError
from moco.runs.folder import Row
from moco.runs.scores import configured_scores
from moco.studies.ablation.conclusion import UNTRAINED, Conclusion, equal_time
from moco.studies.ablation.controls import RIVALS, Control, Name, controls
from moco.studies.report.files import ABLATION, report_files
from moco.studies.report.results import read_manifest
from moco.studies.report.study import Arm, Study
from moco.studies.sweep.command import Sweep
from moco.studies.sweep.grid import Grid, ranking_metric, read_grid
from moco.studies.sweep.plan import plan, sweep_folder
from moco.studies.sweep.survey import Survey

log = logging.getLogger("moco")
_SAME_TIME = 0.03  # a control whose pace is this near the recipe's has had equal time already
_WITHOUT_STORE = (Name.PLAIN, Name.MOMENTUM, Name.TWO_VIEWS, *RIVALS)


def _read_recipe(first: str | None, words: Sequence[str], metric: str | None) -> tuple[Grid, Config]:
    grid = read_grid(first, words)
    if several := [key for key in grid.keys if key == "variant" or (key != "seed" and key in grid.swept)]:
        raise MocoError(f"{several[0]}: moco ablate takes one recipe, and a list only for seed. Write a list [a,b].")
    # Measuring drift would count towards the time of those arms alone that have a store.
    values = {"staleness.every": [0]} | grid.values | {"seed": grid.values.get("seed", [0, 1, 2])}
    grid = replace(grid, name=f"{grid.name}-ablation", values=values)
    config = recipes.load(None, next(grid.combinations()))
    if not configured_scores(config):
        raise MocoError("eval.metrics gives no score that could compare the controls. Add one, such as knn.")
    ranking_metric(grid, metric, [config])
    return grid, config


def _decided(grid: Grid, config: Config, options: argparse.Namespace, survey: Survey) -> tuple[Grid, Row]:
    """The recipe decides its open settings once, for all arms. The manifest keeps them, since a pace never repeats."""
    if not config.open_settings:
        return grid, {}

    def with_values(chosen: Settings) -> Grid:
        return replace(grid, values=grid.values | {key: [value] for key, value in chosen.items()})

    folder = sweep_folder(with_values(dict.fromkeys(config.open_settings)))
    earlier, name = read_manifest(folder).get("chosen", {}), experiment_hash(config)
    if name not in earlier:
        from moco.runs.budget import decide_alone

        first = plan(replace(grid, values=grid.values | {"out": [str(folder)]}), 1, survey.can_validate)[1][0]
        earlier[name] = decide_alone(first.config, options.nproc or 1)[1].chosen
    return with_values(earlier[name]), {"chosen": earlier}


def _announce(arms: Mapping[Name, Control], seeds: int) -> None:
    shares = {control.variant: control.work / arms[Name.RECIPE].work for control in arms.values()}
    log.info("%-32s%5s  %s", "Arm", "Work", "Settings")
    for name, control in arms.items():
        log.info("%-32s%4.1f×  %s", name, shares[control.variant], control.variant)
    log.info(
        "Cost: %d runs, and up to %d more at equal time. By encoder passes, that is about %.0f runs of the recipe.",
        *(len(shares) * seeds, 2 * seeds, (sum(shares.values()) + 2) * seeds),
    )


def _with_variants(grid: Grid, variants: Mapping[str, str]) -> Grid:
    """Seed by seed, so that a machine whose speed changes treats all arms alike."""
    return replace(grid, values=grid.values | {"variant": list(dict.fromkeys(variants.values()))})


def _labels(variants: Mapping[str, str]) -> dict[str, str]:
    """For the report. A variant with several names takes the first."""
    return {variant: name for name, variant in reversed(list(variants.items()))}


def _arms(study: Study, variants: Mapping[str, str]) -> dict[str, Arm]:
    found = {arm.values["variant"]: arm for arm in study.arms}
    return {name: found[variant] for name, variant in variants.items()}


def _seconds(arm: Arm) -> float:
    """At its pace once warm: what a start costs says nothing of the method."""
    return arm.mean("steps") * arm.mean("batch_size") / (arm.mean("samples_per_second") or 1)


def _at_equal_time(study: Study, variants: Mapping[str, str], config: Config) -> dict[str, str]:
    """The variants for the best control, and for the best without a store: a slow one may lead at equal steps only."""
    arms = _arms(study, variants)
    recipe, found = arms[Name.RECIPE], {}
    if recipe not in study.scored:
        return {}
    ranked = [name for arm in study.best_first(study.scored) for name in arms if arms[name] is arm is not recipe]
    for name in [*ranked[:1], *[name for name in ranked if name in _WITHOUT_STORE][:1]]:
        scale = _seconds(recipe) / _seconds(arms[name])
        key, now = ("epochs", config.train.epochs) if config.continual.tasks else ("steps", arms[name].mean("steps"))
        length = max(1, round(now * scale))
        differs = abs(scale - 1) > _SAME_TIME and length != now
        found[equal_time(name)] = f"{variants[name]} train.{key}={length}" if differs else variants[name]
    return found


def _table(arms: Mapping[str, Arm], conclusion: Conclusion) -> list[str]:
    rows = [["Arm", conclusion.metric, "Against the recipe", "Negatives", "Age", "Steps", "Seconds"]]
    for name, arm in arms.items():
        gap = None if name == Name.RECIPE else conclusion.effect([(name, Name.RECIPE)])
        measured = [f"{arm.mean('negatives'):,.0f}", f"{arm.mean('age'):.1f}", f"{arm.mean('steps'):,.0f}"]
        cells = [str(arm.estimate(conclusion.metric)), f"{gap:+}" if gap else "", *measured, f"{_seconds(arm):,.1f}"]
        rows.append([name, *(cells if arm.finished else ["failed", *[""] * (len(cells) - 1)])])
    first, *widths = (max(map(len, column)) for column in zip(*rows))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows]


def _conclude(arms: Mapping[str, Arm], planned: Mapping[Name, Control], metric: str) -> tuple[list[str], list[str]]:
    """The lines of the table, and the sentences."""
    recipe = arms[Name.RECIPE]
    scores = {name: arm.scores(metric) for name, arm in arms.items()}
    scores[UNTRAINED] = recipe.scores(f"{metric}_untrained")
    younger = planned[Name.YOUNGER].config if Name.YOUNGER in planned else None
    conclusion = Conclusion(scores, planned[Name.RECIPE].config, younger, metric)
    time_shares = {name: _seconds(arm) / _seconds(recipe) for name, arm in arms.items() if name not in planned}
    return _table(arms, conclusion), conclusion.sentences(recipe.split, time_shares)


def ablate(first: str | None, words: Sequence[str], options: argparse.Namespace) -> None:
    grid, config = _read_recipe(first, words, options.metric)
    survey = Survey()
    grid, kept = _decided(grid, config, options, survey)
    config = recipes.load(None, next(grid.combinations()))
    planned = controls(config, survey.on_split(config, "validation") if config.uses_labels else None)
    variants: dict[str, str] = {name: control.variant for name, control in planned.items()}
    _, trials = plan(_with_variants(grid, variants), options.nproc or 1)
    _announce(planned, len({trial.config.seed for trial in trials}))
    if (options.jobs or 1) > 1:
        log.warning("Trials that share a device slow each other unevenly, so equal time is rough with --jobs.")
    equal_steps = Sweep(_with_variants(grid, variants), options, survey)
    if options.dry_run:
        equal_steps.list_trials()
        return
    opened = (survey.on_split(config, split) for split in ("validation", "test"))
    if all(found and not found.split for found in opened):
        raise MocoError("The data has no held-out split with labels or scores, so the controls cannot be compared.")
    files = report_files(equal_steps.root)
    files.require_free(ABLATION)
    equal_steps.check()
    with equal_steps.held():
        equal_steps.train(kept | {"labels": _labels(variants)})
        study = Study.read(equal_steps.root)
        if not study.metric:
            equal_steps.require_finished()
            raise MocoError(f"No trial in {equal_steps.root} has a score that could compare the controls.")
        variants |= _at_equal_time(study, variants, config)
        whole = Sweep(_with_variants(grid, variants), options, survey)
        whole.check()
        whole.train(kept | {"labels": _labels(variants)}, tried=equal_steps.trials)
        table, sentences = _conclude(_arms(Study.read(whole.root), variants), planned, study.metric)
        whole.write_manifest(kept | {"labels": _labels(variants), "conclusion": sentences})
        wrapped = [textwrap.fill(sentence, 120, subsequent_indent="  ") for sentence in sentences]
        text = "\n".join([*table, "", *wrapped])
        files.write(ABLATION, f"{text}\n".encode())
        whole.conclude()
    log.info("The controls against the recipe are in %s", whole.root / ABLATION)
    whole.require_finished()
