"""Write the features and names of a folder's files or a table's rows."""

from argparse import ArgumentParser, Namespace

from moco.commands.arguments import add_settings, path
from moco.config.parse import from_words


def declare(parser: ArgumentParser) -> None:
    for name, shown in (("run", "RUN"), ("input", "INPUT"), ("out", "OUT.npz")):
        parser.add_argument(name, type=path, metavar=shown)
    add_settings(parser, help="data.*, columns.*, eval.layer and the device")


def run(options: Namespace) -> None:
    overrides = from_words(options.settings)
    from moco.runs.embed import embed

    embed(options.run, options.input, options.out, overrides)
