"""Write the backbone for use elsewhere."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from moco.commands.arguments import path
from moco.runs.best_checkpoint import finished_decline
from moco.runs.collapse import describe_collapse
from moco.runs.folder import RunFolder

log = logging.getLogger("moco")


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=path, metavar="RUN")
    parser.add_argument("out", type=path, metavar="OUT.safetensors|DIR", help="DIR: for sentence-transformers")


def _warn_of_bad_ending(given: Path) -> None:
    """Only where the run's last step is exported, and not a kept checkpoint."""
    folder = RunFolder(given.parent if given.name == "checkpoint.pt" else given)
    if not folder.config_file.is_file():
        return
    rows = folder.rows()
    if decline := finished_decline(folder.config(), rows, folder.summary()):
        log.warning("%s", decline)
    if collapse := describe_collapse(rows):
        log.warning("In this run, %s.", collapse)


def run(options: Namespace) -> None:
    from moco.runs.export import export

    export(options.run, options.out)
    _warn_of_bad_ending(options.run)
