"""Kinds of argument that commands share."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path


def path(word: str) -> Path:
    return Path(word).expanduser()


def add_settings(parser: ArgumentParser, metavar: str = "key=value", help: str = "settings") -> None:
    parser.add_argument("settings", nargs="*", default=[], metavar=metavar, help=help)


def split_recipe(words: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    """The leading recipe or path, if there is one, and the settings after it."""
    named = words and not words[0].startswith("-") and ("=" not in words[0] or Path(words[0]).exists())
    return (words[0], words[1:]) if named else (None, words)
