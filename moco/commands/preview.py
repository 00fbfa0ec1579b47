"""Draw samples beside their views, and say what was read and how long an epoch will take."""

from argparse import ArgumentParser, Namespace

from moco.commands.arguments import add_settings, path
from moco.config import recipes
from moco.config.parse import from_words
from moco.config.rules import check_launch
from moco.errors import MocoError
from moco.system.files import require_new


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a recipe or a FILE.yaml")
    parser.add_argument("out", type=path, metavar="OUT.png")
    parser.add_argument("--no-timing", action="store_true", help="take no training steps")
    add_settings(parser, help="as for moco train")


def run(options: Namespace) -> None:
    if options.out.suffix.lower() != ".png":
        raise MocoError(f"{options.out} must end in .png: moco preview RECIPE OUT.png [key=value ...]")
    require_new(options.out)
    config = recipes.load(options.recipe, from_words(options.settings))
    check_launch(config, 1)
    from moco.studies.preview import preview

    preview(config, options.out, timed=not options.no_timing)
