"""Telling the user, in a line, what was read and what was left out."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

log = logging.getLogger("moco")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_note(name: str) -> bool:
    """A file that comes with data and holds none, so that its being left out is no news."""
    return name.lower().startswith(("readme", "license", "licence", "~$", "thumbs.db", "desktop.ini"))


def printable(name: str) -> str:
    """A file's name as text that can be saved. Bytes that are not UTF-8 become escapes, such as `caf\\xe9`."""
    return os.fsencode(name).decode(errors="backslashreplace")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some(names: Sequence[str | Path], limit: int = 5) -> str:
    return ", ".join(map(str, names[:limit])) + f" and {len(names) - limit:,} more" * (len(names) > limit)


def leave_out(names: Sequence[str | Path], why: str, noun: str = "file") -> None:
    if names:
        log.warning("%s", printable(f"Left out {counted(len(names), noun)} {why}: {some(names, 3)}."))
