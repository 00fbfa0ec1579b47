"""Find each query's nearest neighbours in a gallery, and write OUT.csv and OUT.html."""

from argparse import ArgumentParser, Namespace

from moco.commands.arguments import add_settings, path
from moco.config.parse import from_words
from moco.errors import MocoError
from moco.system.files import require_new


def declare(parser: ArgumentParser) -> None:
    for name, shown in (("run", "RUN"), ("gallery", "GALLERY"), ("queries", "QUERIES"), ("out", "OUT.csv")):
        parser.add_argument(name, type=path, metavar=shown)
    parser.add_argument("--top", type=int, default=10, metavar="K", help="matches for each query (10)")
    add_settings(parser, help="data.*, columns.*, eval.layer and the device")


def run(options: Namespace) -> None:
    overrides = from_words(options.settings)
    if options.out.suffix.lower() != ".csv":
        raise MocoError(f"{options.out} must end in .csv.")
    if options.top < 1:
        raise MocoError(f"--top={options.top} must be at least 1.")
    for given in (options.gallery, options.queries):
        if not given.exists():
            raise MocoError(f"{given} does not exist.")
    require_new(options.out, options.out.with_suffix(".html"))
    from moco.studies.search import search

    search(options.run, options.gallery, options.queries, options.out, options.top, overrides)
