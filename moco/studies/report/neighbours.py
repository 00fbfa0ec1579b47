"""A finished run's nearest neighbours. They are found once, since that needs torch and the data, and then kept."""

import logging
from pathlib import Path

from pydantic import ValidationError

from moco.errors import MocoError, first_line
from moco.runs.sheets.sheet import Sheet
from moco.studies.report.results import Result
from moco.system.formats import read_json, write_json

log = logging.getLogger("moco")
KEPT = "neighbours.json"


def _find(result: Result) -> Sheet:
    log.info("Finding the nearest neighbours of some samples. --no-neighbours skips that.")
    from moco.runs.opening import build_source
    from moco.runs.record import changes
    from moco.runs.sheets.neighbours import neighbours_sheet
    from moco.runs.trained import load_trained

    trained = load_trained(result.folder.path, {}, {"eval.metrics": []})
    source = build_source(trained.config, trained.device, trained.known, views=False)
    if changes(trained.known, source):
        raise MocoError("The data has changed since training.")
    return neighbours_sheet(trained.config, source, trained.encoder)


def _kept(path: Path) -> Sheet:
    try:
        return Sheet.model_validate(read_json(path))
    except ValidationError as error:
        raise MocoError(f"{path} is damaged. Remove it.") from error


def neighbours(result: Result, out: Path) -> Sheet | str:
    """Or why there are none. Only a report in the run's own folder writes there."""
    path = result.folder.path / KEPT
    if not result.summary:
        return "Shown once the run has finished. `moco search` works on its checkpoint."
    try:
        if path.exists():
            return _kept(path)
        sheet = _find(result)
    except (MocoError, OSError) as error:
        return f"None can be shown. {first_line(error)}"
    if out == result.folder.path:
        write_json(path, sheet.model_dump())
    return sheet
