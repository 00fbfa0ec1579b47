"""Print the results of runs and sweeps, and write report.html, results.csv, results.tex and figures/."""

from argparse import ArgumentParser, Namespace

from moco.commands.arguments import add_settings, path
from moco.errors import MocoError


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN_OR_SWEEP")
    add_settings(parser, "RUN_OR_SWEEP | out=DIR", "others to put beside it, and where the report goes")
    parser.add_argument("--no-neighbours", action="store_true", help="keep a run's samples out of its page")


def run(options: Namespace) -> None:
    folders, outs = [], []
    for word in (options.folder, *options.settings):
        key, equals, value = word.removeprefix("--").partition("=")
        if path(word).exists() or not equals or "/" in key:  # a trial's folder has = in its name
            folders.append(path(word))
        elif key == "out" and value:
            outs.append(path(value))
        else:
            raise MocoError(f"{word} is neither a folder nor out=DIR, the only setting of a report.")
    if not folders or len(outs) > 1:
        raise MocoError("Name at least one run or sweep, and at most one out=DIR.")
    from moco.studies.report.command import report

    report(*folders, out=next(iter(outs), None), with_neighbours=not options.no_neighbours)
