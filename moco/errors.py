"""Failures that the command line reports in a sentence, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class MocoError(Exception):
    """Something the user can act on. The message names the setting or file, and what to do."""


class Stopped(Exception):
    """A signal ended the work early, after it was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def suggestion(word: str, known: Iterable[str]) -> str:
    """' Did you mean …?' for the nearest known word, or nothing."""
    near = get_close_matches(word, list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
