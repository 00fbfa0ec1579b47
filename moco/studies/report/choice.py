"""What a report may say of a best setting: it is chosen on validation, and only its test score is shown."""

from collections.abc import Iterator
from dataclasses import replace

from moco.studies.naming import SPLIT
from moco.studies.report.compare import Arm, chosen, difference, group_arms, leagues, splits
from moco.studies.report.results import Result


def with_test_scores(results: list[Result], metric: str | None) -> list[Result]:
    """Adds `test_<name>` to the summaries of the chosen trials. Those of an earlier choice stay out of sight."""
    arms = [arm for arm in chosen(group_arms(results), metric) if all(r.tested for r in arm.results if r.summary)]
    shown = {result.folder.path for arm in arms for result in arm.results if result.summary}
    return [
        replace(r, summary=r.summary | {f"test_{name}": score for name, score in (r.tested or {}).items()})
        if r.folder.path in shown
        else r
        for r in results
    ]


def _test_score(best: Arm, metric: str, alone: bool) -> Iterator[str]:
    if estimate := best.estimate(f"test_{metric}"):
        continual = any(result.config.continual.tasks for result in best.results if result.config)
        note = " Its prototypes are from all training samples, not the exemplars." * continual
        yield f"Test {metric} of {best.name}: {estimate}.{note}"
    elif any(result.tested == {} for result in best.results):
        yield f"{best.name} has no test score: the data has no test split with answers."
    elif best.results[0].origin:
        yield f"To test {best.name}, if the data has a test split: moco eval {best.results[0].folder.path} {SPLIT}=test"
    elif not alone:
        yield f"{best.name} has no test score yet. `moco sweep` takes it once every trial has ended."


def _on_validation(league: list[Arm], metric: str, alone: bool) -> Iterator[str]:
    best, *others = league
    if others:
        yield f"Highest {metric}: {best.name}, {best.estimate(metric)} on the {splits([best])}."
    for other in others:
        gap = difference(best, other, metric)
        yield f"{other.name} is lower by {gap}: {gap.verdict}."
    yield from _test_score(best, metric, alone)


def _on_test(league: list[Arm], metric: str) -> Iterator[str]:
    first, *others = league
    for other in others:
        gap = difference(other, first, metric)
        yield f"{other.name} against {first.name}: {gap.signed} test {metric}, {gap.verdict}."


def verdicts(arms: list[Arm], metric: str) -> Iterator[str]:
    found, alone = leagues(arms, metric), len(arms) == len(arms[0].results) == 1
    for league in found:
        yield from _on_validation(league, metric, alone) if league[0].chooses else _on_test(league, metric)
    if any(len(league) > 1 and not league[0].chooses for league in found):
        yield f"No setting is chosen on the test split. To choose one, sweep with {SPLIT}=validation."
    if len({league[0].uses_labels for league in found}) > 1:
        yield "Runs that used labels are ranked apart from those that did not."
    if len({league[0].split for league in found}) > 1:
        yield "Scores from different splits are not compared."
