"""The version of what is saved, and JSON files that carry it."""

import json
from pathlib import Path
from typing import Any

from moco.errors import MocoError
from moco.system.files import write_text

FORMAT = 3  # of run folders, checkpoints and exports


def check_format(content: dict[str, Any], path: Path) -> None:
    version = content.get("format")
    if not isinstance(version, int):
        raise MocoError(f"{path} was not written by moco.")
    if version > FORMAT:
        raise MocoError(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade moco.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise MocoError(f"{path} is damaged: {error}") from error
    check_format(content if isinstance(content, dict) else {}, path)
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({**content, "format": FORMAT}, indent=1) + "\n")
