"""Which split a sweep's trials are scored on."""

from pathlib import Path

from moco.config import recipes
from moco.config.parse import Settings, expand_variant
from moco.runs.folder import MANIFEST, RunFolder
from moco.studies.naming import SPLIT
from moco.system.formats import read_json


def names_split(settings: Settings) -> bool:
    """Whether these settings of a trial, their variant or their recipe choose the split."""
    given = expand_variant(settings)
    return SPLIT in given or SPLIT in recipes.read(recipes.find(str(given.get("recipe", recipes.DEMO))))


def default_split(root: Path) -> str:
    """For trials that name none. A sweep from format 1 does not record it, and keeps the one that it began with."""
    if not (root / MANIFEST).is_file():
        return "validation"
    manifest = read_json(root / MANIFEST)
    if "default_split" in manifest:
        return str(manifest["default_split"])
    folders = (RunFolder(root / name) for name in manifest["trials"])
    began_on_test = any(f.config().data.held_out == "test" for f in folders if f.config_file.exists())
    return "test" if began_on_test else "validation"
