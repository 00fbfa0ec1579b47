"""Evaluate a run, an export or an official MoCo checkpoint, also on other data."""

from argparse import ArgumentParser, Namespace

from moco.commands.arguments import add_settings, path
from moco.config.parse import from_words


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=path, metavar="RUN")
    add_settings(parser, help="data.*, columns.*, eval.* and the device")


def run(options: Namespace) -> None:
    overrides = from_words(options.settings)
    from moco.studies.evaluate import evaluate

    evaluate(options.run, overrides)
