"""The data as it is now, opened before any trial starts. Torch is imported only then."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from moco.config.parse import amend
from moco.config.schema import Config
from moco.data.notices import some
from moco.errors import MocoError
from moco.runs.folder import RunFolder
from moco.studies.naming import SPLIT
from moco.studies.same_data import FINGERPRINT, NAMED, data_name, data_settings, scheme

if TYPE_CHECKING:
    from moco.data.known import Known
    from moco.data.source import Source

log = logging.getLogger("moco")


class Found(NamedTuple):
    split: str | None  # what would be scored
    fingerprint: str  # as in a summary
    samples: int  # in training
    classes: int


def _open(config: Config, known: "Known | None" = None) -> "Source | None":
    import torch

    from moco.runs.opening import build_source

    try:
        return build_source(config, torch.device("cpu"), known)
    except (MocoError, OSError):
        return None  # a trial meets the same error, and records it


class Survey:
    """Opens the data once for each set of data settings."""

    def __init__(self) -> None:
        self._found: dict[str, Found | None] = {}
        self._changes: dict[tuple[str, str | None], str | None] = {}
        self._unvalidated: set[str] = set()

    def find(self, config: Config) -> Found | None:
        """None if the data cannot be opened."""
        from moco.data.content import unique
        from moco.runs import record

        key = data_settings(config)
        if key not in self._found:
            self._found[key] = None
            if source := _open(config):
                classes = 0 if source.labels is None else len(unique(source.labels))
                split, fingerprint = record.scored_split(source, config), record.data_fingerprint(source)
                self._found[key] = Found(split, fingerprint, source.size, classes)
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
        from moco.runs import record

        then = folder.summary().get(FINGERPRINT)
        if not folder.finished or ((now := self.find(config)) and then == now.fingerprint):
            return None
        known = record.known_of(folder)  # a trial of an earlier format reads its data its own way
        key = data_settings(config), known.fingerprint or known.training or then
        if key not in self._changes:
            source = _open(config, known)
            changed = record.changes(known, source) if source else ""
            if not changed and now and then and scheme(then) == scheme(now.fingerprint):
                changed = "it has other samples"
            self._changes[key] = changed or None
        return self._changes[key]

    def require_unchanged(self, trials: Iterable[tuple[Config, RunFolder]]) -> None:
        stale = [(config, folder, change) for config, folder in trials if (change := self.change(config, folder))]
        if stale:
            config, _, change = stale[0]
            names = some([folder.path.name for _, folder, _ in stale], NAMED)
            raise MocoError(
                f"The data in {data_name(config)} is not what {names} "
                f"trained on: {change}.\nRestore it, or choose another `out`."
            )
