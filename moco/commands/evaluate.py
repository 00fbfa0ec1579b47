"""Score a run, an export, an official MoCo checkpoint, a sweep's trials, or published weights by their name."""

from argparse import ArgumentParser, Namespace

from moco.commands.arguments import add_settings, path
from moco.config.parse import from_words
from moco.errors import MocoError
from moco.runs.folder import MANIFEST

_FILES = (".pt", ".pth", ".tar", ".safetensors")


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("target", metavar="RUN|SWEEP|BACKBONE_NAME")
    add_settings(parser, help="data.*, columns.*, eval.* and the device; with a name, also recipe and out")


def _is_name(word: str) -> bool:
    """Of a model, or its folder. A mistyped path must not be looked up on a hub."""
    place = path(word)
    if place.exists():
        return (place / "config.json").is_file()
    if word.startswith(("hf-hub:", "local-dir:")):
        return True
    inside_a_folder = len(place.parts) > 2 or (len(place.parts) == 2 and place.parent.is_dir())
    return not (inside_a_folder or word.startswith(".") or word.endswith("/") or place.suffix.lower() in _FILES)


def run(options: Namespace) -> None:
    overrides, place = from_words(options.settings), path(options.target)
    if _is_name(options.target):
        if not overrides.keys() & {"data.root", "data.name", "recipe"}:
            raise MocoError(f"There is no run at {place}. To score published weights of that name, set data.root.")
        from moco.studies.baseline import score_published

        score_published(str(place.absolute()) if place.exists() else options.target, overrides)
    elif (place / MANIFEST).is_file():
        from moco.studies.sweep.scoring import rescore

        rescore(place, overrides)
    else:
        from moco.studies.evaluate import evaluate

        evaluate(place, overrides)
