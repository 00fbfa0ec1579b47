"""Runs and sweeps from anywhere, read as one study: what differs between them, and what may not be compared."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from moco.config.automatic import AUTO
from moco.config.identity import experiment
from moco.config.parse import Settings
from moco.data.notices import counted, some
from moco.errors import MocoError
from moco.studies.naming import describe
from moco.studies.report.results import Result, read_results, with_data_names
from moco.studies.same_data import FINGERPRINT, scheme

log = logging.getLogger("moco")
ORIGIN = "from"  # a value like a swept key's, which tells apart runs that their settings do not
_ABSENT = "–"
_CHANGE_A_SCORE = ("eval.", "data.limit", "data.min_score", "data.size", "data.window", "data.max_tokens")
_OF_A_BASELINE = ("data.", "columns.", "eval.", "model.backbone", "model.pretrained", "model.pooling")
_LEAVE_SCORES_ALONE = ("eval.metrics", "eval.during")
_LONGEST_NAME = 48  # characters of settings; beyond that, a folder's name reads better


def _names(paths: Sequence[Path]) -> list[str]:
    """The folders' own, or else as much of their paths as tells them apart."""
    if len({path.name for path in paths}) == len(paths):
        return [path.name for path in paths]
    return [str(path.relative_to(os.path.commonpath(paths))) for path in paths]


def _read(paths: Sequence[Path]) -> list[Result]:
    """Each run once, though it be named twice or copied. Trials that have not begun have no settings to compare."""
    given = {path.resolve(): path for path in paths}
    found: dict[str, Result] = {}
    for path, name in zip(given.values(), _names(list(given))):
        results = read_results(path)
        if waiting := sum(result.config is None for result in results):
            log.warning("Left out %s of %s that never began.", counted(waiting, "trial"), path)
        for result in results:
            if result.config:
                same = repr([experiment(result.config), result.summary or result.folder.path.resolve()])
                found.setdefault(same, replace(result, origin=name))
    if not found:
        raise MocoError("None of these runs has begun, so there is nothing to compare.")
    return list(found.values())


def _settings(result: Result) -> Settings:
    settings = experiment(result.config) if result.config else {}
    if not result.data:  # all read the same, wherever each found it
        settings.pop("data.root", None)
    if result.is_baseline:
        return {key: value for key, value in settings.items() if key.startswith(_OF_A_BASELINE)}
    # As they were given: what follows from a policy, from the data or from the time is no difference of its own.
    settings |= dict.fromkeys(result.folder.chosen(), AUTO)
    return settings | {"refresh.budget": result.config and result.config.refresh.budget}


def _differing(settings: list[Settings]) -> list[str]:
    keys = dict.fromkeys(key for one in settings for key in one if key not in ("seed", *_LEAVE_SCORES_ALONE))
    return [key for key in keys if len({repr(one[key]) for one in settings if key in one}) > 1]


def _groups(results: list[Result], keys: list[str]) -> Iterator[tuple[Settings, list[Result]]]:
    """Runs that differ by seed alone. Where a seed recurs, as after a change of code, each origin stands alone."""
    alike = defaultdict(list)
    for result in results:
        settings = _settings(result)
        values = {key: settings.get(key, _ABSENT) for key in keys}
        alike[repr([values, result.data, result.is_baseline])].append((values, result))
    for members in alike.values():
        values, own = members[0][0], [result for _, result in members]
        if len({result.seed for result in own}) == len(own):
            yield values, own
        else:
            for origin in dict.fromkeys(result.origin for result in own):
                yield values | {ORIGIN: origin}, [result for result in own if result.origin == origin]


def _origins(results: list[Result]) -> str:
    return some(list(dict.fromkeys(result.origin for result in results)), 2)


def _label(values: Settings, own: list[Result], keys: list[str]) -> str:
    """`keys` are those in which trained runs differ."""
    first = own[0]
    swept = first.label or describe({key: value for key, value in first.values.items() if key != "seed"})
    by_settings = describe({key: values[key] for key in keys})
    if first.is_baseline and first.config and ORIGIN not in values:
        return f"{first.config.model.backbone}, as published"
    if by_settings and len(by_settings) <= _LONGEST_NAME and ORIGIN not in values:
        return by_settings
    return f"{_origins(own)} {swept}".strip()


def gather(paths: Sequence[Path]) -> list[Result]:
    results = with_data_names(_read(paths))
    keys = _differing([_settings(result) for result in results])
    trained = _differing([_settings(result) for result in results if not result.is_baseline])
    groups = list(_groups(results, keys))
    labels = [_label(values, own, trained) for values, own in groups]
    told_apart = {ORIGIN: _ABSENT} if any(ORIGIN in values for values, _ in groups) else {}
    return [
        replace(
            result,
            values=told_apart | values | {"seed": _settings(result).get("seed")},
            label=label if labels.count(label) == 1 else f"{label} ({_origins(own)})",
        )
        for (values, own), label in zip(groups, labels)
        for result in own
    ]


def mismatches(results: list[Result]) -> Iterator[str]:
    """What a reader must know before comparing these runs."""
    if names := sorted({result.data for result in results} - {""}):
        yield f"These runs read different data ({', '.join(names)}). Scores are compared only within each."
    if len({scheme(result.summary[FINGERPRINT]) for result in results if result.summary.get(FINGERPRINT)}) > 1:
        yield (
            "These runs are from releases whose records of the data cannot be compared. "
            "Where their data settings are the same, the data is taken to be the same."
        )
    if not results[0].origin:
        return
    if unknown := [result for result in results if result.summary and not result.summary.get(FINGERPRINT)]:
        yield f"{_origins(unknown)}: there is no record of the data, which is taken to be what its settings now name."
    for data in dict.fromkeys(result.data for result in results):
        differing = _differing([_settings(result) for result in results if result.data == data])
        if keys := [key for key in differing if key.startswith(_CHANGE_A_SCORE)]:
            yield f"These runs differ in {', '.join(keys)}, which changes how they are scored as well."
