"""Which columns of a recording are its channels."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from moco.data.notices import some
from moco.errors import MocoError

_TIME_UNIT = r"[mnuµμ]?s|m?secs?|(milli|micro|nano)?seconds?|min(ute)?s?|h|hours?"
_CLOCK = (
    r"(t|time|time ?stamps?|date|date ?time|elapsed( time)?|index|idx|sample( index| number| no)?|frame|seconds"
    rf"|unnamed 0)( ({_TIME_UNIT}|utc))?|"
)
_ANNOTATION = (
    r"(labels?|class|target|category|annotations?|events?|markers?|trigger|subject|patient|participant|session|trial"
    r"|condition|activity|remarks?|comments?|notes)( ?(id|name|label))?|id"
)
_UNIT = (
    rf"[(\[].*[)\]]|{_TIME_UNIT}|[munµμk]?(v|a|g|hz|pa|n|w|m)(/s[²2^]*)?|(micro|milli)?volts?|(deg|rad)(/s)?|°.?|%|-|"
)
_RARE = 0.01  # a label changes at fewer than this share of the instants


def _words(name: str) -> str:
    """Lower case, without a unit in brackets or punctuation."""
    return re.sub(r"[\W_]+", " ", re.sub(r"(?<=.)[(\[].*", "", name.lower())).strip()


def is_clock(name: str) -> bool:
    return bool(re.fullmatch(_CLOCK, _words(name)))


def is_channel(name: str) -> bool:
    return not is_clock(name) and not re.fullmatch(_ANNOTATION, _words(name))


def are_units(cells: Sequence[str]) -> bool:
    return all(re.fullmatch(_UNIT, cell.lower()) for cell in cells)


def choose_header(path: Path, rows: list[list[str]]) -> list[str]:
    """Of the rows above the readings, the one that names the columns and not their units. There may be none."""
    naming = [row for row in rows if not are_units(row)] or rows[:1]
    timed = [row for row in naming if any(name and is_clock(name) for name in row)]
    if len(naming) > 1 and len(timed) != 1:
        raise MocoError(
            f"{path} has several rows that could be its header: {' and '.join(repr(some(row)) for row in naming[:3])}. "
            "Name the channels in data.channels."
        )
    return next(iter(timed or naming), [])


def find_columns(header: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """Where each wanted name stands, if all do. A name that is wanted twice takes its columns in turn."""
    left: list[str | None] = [name.lstrip("# ") for name in header]
    columns = []
    for name in (name.lower().lstrip("# ") for name in wanted):
        if name not in left:
            return None
        columns.append(left.index(name))
        left[columns[-1]] = None
    return columns


def refuse_doubtful(path: str, recordings: Sequence[np.ndarray], names: Sequence[str]) -> None:
    """Whatever their names, times and labels show in their values. `path` is that of the first recording."""
    count = recordings[0].shape[1]
    rising, changes = np.ones(count, dtype=bool), np.zeros(count)
    for values in recordings:
        rising &= (values[1:] >= values[:-1]).all(0) & (values[-1] > values[0])
        changes += (values[1:] != values[:-1]).sum(0)
    varies = (changes > 0) | np.ptp([values[0] for values in recordings], axis=0).astype(bool)
    doubtful = rising | (varies & (changes < _RARE * sum(map(len, recordings))))
    if count > 1 and doubtful.any():
        names, column = names or [str(number + 1) for number in range(count)], doubtful.argmax()
        like = "only rises, like a time" if rising[column] else "hardly changes within a recording, like a label"
        rest = ",".join(name for name, doubt in zip(names, doubtful) if not doubt) or ",".join(names)
        raise MocoError(
            f"In {path} and the other recordings, the column {names[column]} {like}. "
            f"Say which columns are signals, as in data.channels={rest}"
        )
