"""Train every combination of some values, or a random draw of them, and compare."""

from argparse import ArgumentParser, Namespace

from moco.commands.arguments import add_settings, split_recipe
from moco.errors import MocoError


def declare_launch_options(parser: ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="list the trials")
    parser.add_argument("--reuse", action="store_true", help="copy finished trials from the sweeps beside this one")
    parser.add_argument("--jobs", type=int, metavar="N", help="run N trials at once")
    parser.add_argument("--nproc", type=int, metavar="N", help="give each trial N processes")
    parser.add_argument("--metric", metavar="NAME", help="the score that ranks the trials, such as recall_at_1")


def check_launch_options(options: Namespace) -> None:
    if any(count is not None and count < 1 for count in (options.jobs, options.nproc)):
        raise MocoError("--jobs and --nproc must be at least 1.")


def declare(parser: ArgumentParser) -> None:
    add_settings(
        parser, "RECIPE | key=a,b,c", "a recipe, a study or a SWEEP.yaml first, then settings and their values"
    )
    declare_launch_options(parser)
    parser.add_argument("--trial", type=int, metavar="I", help="run trial I alone")


def run(options: Namespace) -> None:
    check_launch_options(options)
    from moco.studies.sweep.command import sweep

    sweep(*split_recipe(options.settings), options)
