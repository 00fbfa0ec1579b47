"""The data as it is now, opened before any trial starts. Torch is imported only then."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from moco.config.parse import amend
from moco.config.schema import Config
from moco.data.notices import some
from moco.errors import MocoError
from moco.runs.folder import RunFolder
from moco.studies.naming import SPLIT
from moco.studies.same_data import FINGERPRINT, NAMED, data_name, data_settings

if TYPE_CHECKING:
    from moco.data.census import Inventory

log = logging.getLogger("moco")


class Found(NamedTuple):
    split: str | None  # what would be scored
    fingerprint: str | None  # as in a summary
    training: str  # the fingerprint of the training samples, as in a checkpoint
    inventory: "Inventory | None"


def _open(config: Config, like: dict[str, Any] | None) -> Found | None:
    import torch

    from moco.data.ledger import describe
    from moco.runs.opening import build_source

    try:
        source = build_source(config, torch.device("cpu"), like)
    except (MocoError, OSError):
        return None  # a trial meets the same error, and records it
    about, inventory = describe(source, config), source.census.inventory if source.census else None
    return Found(about["split"], about[FINGERPRINT], source.fingerprint, inventory)


class Survey:
    """Opens the data once for each set of data settings."""

    def __init__(self) -> None:
        self._found: dict[str, Found | None] = {}
        self._unvalidated: set[str] = set()

    def find(self, config: Config, like: dict[str, Any] | None = None) -> Found | None:
        """None if the data cannot be opened. `like` has it read as a stored run read it."""
        if (key := f"{data_settings(config)} {like}") not in self._found:
            self._found[key] = _open(config, like)
        return self._found[key]

    def on_split(self, config: Config, split: str) -> Found | None:
        return self.find(amend(config, {SPLIT: split}))

    def can_validate(self, config: Config) -> bool:
        """Where nothing could be scored on validation, taking samples out of training would only lose them."""
        validation = self.on_split(config, "validation")
        if (validation and validation.split) or not (test := self.on_split(config, "test")):
            return True
        if test.split and data_name(config) not in self._unvalidated:
            self._unvalidated.add(data_name(config))
            log.warning("%s gives no validation split with answers, so trials are scored on test.", data_name(config))
        return False

    def change(self, config: Config, folder: RunFolder) -> str | None:
        """How the data differs from what this finished trial read, if it does."""
        from moco.data import ledger
        from moco.data.format_one import splits_by_content
        from moco.runs import checkpoint

        then = folder.summary().get(FINGERPRINT)
        if not folder.finished or not (now := self.find(config)) or then == now.fingerprint:
            return None
        if folder.checkpoint.exists():
            saved = checkpoint.load(folder.checkpoint)
            if not splits_by_content(like := saved["inputs"][0]):  # begun in format 1, which read data its own way
                now = self.find(config, like)
                if not now or (now.training == saved["fingerprint"] and then in (None, now.fingerprint)):
                    return None
        elif then is None:
            return None
        record = ledger.read_ledger(folder.path)
        return (record and now.inventory and ledger.changes(record.inventory, now.inventory)) or "other samples"

    def require_unchanged(self, trials: Iterable[tuple[Config, RunFolder]]) -> None:
        stale = [(config, folder, change) for config, folder in trials if (change := self.change(config, folder))]
        if stale:
            config, _, change = stale[0]
            names = some([folder.path.name for _, folder, _ in stale], NAMED)
            raise MocoError(
                f"The data in {data_name(config)} is not what {names} "
                f"trained on: {change}.\nRestore it, or choose another `out`."
            )
