"""Train, or continue. With no recipe: the digits demo."""

import time
from argparse import ArgumentParser, Namespace

from moco.commands.arguments import add_settings, split_recipe
from moco.config import recipes
from moco.config.parse import from_words
from moco.config.rules import check_launch
from moco.system.processes import process_count


def declare(parser: ArgumentParser) -> None:
    add_settings(parser, "RECIPE | key=value", "a recipe or a FILE.yaml first, then settings")


def run(options: Namespace) -> None:
    began = time.monotonic()
    recipe, rest = split_recipe(options.settings)
    overrides = from_words(rest)
    config = recipes.load(recipe, overrides)
    check_launch(config, process_count())
    from moco.runs.train import train
    from moco.studies.sweep.plan import for_agent

    train(for_agent(config, recipe, overrides), began)
