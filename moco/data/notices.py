"""Telling the user, in a line, what was read and what was left out."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from moco.errors import MocoError

log = logging.getLogger("moco")


def printable(name: str) -> str:
    """A file's name as text that can be saved. Bytes that are not UTF-8 become escapes, such as `caf\\xe9`."""
    return os.fsencode(name).decode(errors="backslashreplace")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def some(names: Sequence[str | Path], limit: int = 5) -> str:
    listed = ", ".join(map(str, names[:limit]))
    return f"{listed} and {len(names) - limit:,} more" if len(names) > limit else listed


def leave_out(names: Sequence[str | Path], why: str, noun: str = "file") -> None:
    if names:
        log.warning("%s", printable(f"Left out {counted(len(names), noun)} {why}: {some(names, 3)}."))


def error_at(path: Path, line: int, problem: str) -> MocoError:
    return MocoError(f"{path}, line {line}: {problem}")
