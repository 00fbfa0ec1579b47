"""Print the results of a run or a sweep, and write report.html there."""

from argparse import ArgumentParser, Namespace

from moco.commands.arguments import path


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=path, metavar="RUN_OR_SWEEP")


def run(options: Namespace) -> None:
    from moco.studies.report.command import report

    report(options.folder)
