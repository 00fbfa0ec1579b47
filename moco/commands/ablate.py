"""Train a recipe beside its controls, and say where its gain comes from."""

from argparse import ArgumentParser, Namespace

from moco.commands.arguments import add_settings, split_recipe
from moco.commands.sweep import check_launch_options, declare_launch_options


def declare(parser: ArgumentParser) -> None:
    add_settings(parser, "RECIPE | key=value", "a recipe first, then settings; seed=0,1,2,3,4 for other seeds")
    declare_launch_options(parser)
    parser.set_defaults(trial=None)


def run(options: Namespace) -> None:
    check_launch_options(options)
    from moco.studies.ablation.command import ablate

    ablate(*split_recipe(options.settings), options)
