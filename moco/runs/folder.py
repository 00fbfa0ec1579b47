"""The files of a run folder."""

import itertools
import json
import os
import shutil
from pathlib import Path
from typing import Any

import yaml

from moco.config import recipes
from moco.config.identity import differences
from moco.config.parse import amend, read_yaml, settings_of, validate
from moco.config.registry import Part
from moco.config.schema import Config
from moco.errors import MocoError
from moco.system.files import write_text
from moco.system.formats import FORMAT, read_json

MANIFEST = "sweep.json"
Row = dict[str, Any]


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config_file, self.metrics_file = self.path / "config.yaml", self.path / "metrics.jsonl"
        self.checkpoint, self.summary_file = self.path / "checkpoint.pt", self.path / "summary.json"
        self.details_file, self.best = self.path / "details.json", self.path / "best.pt"
        self.log_file, self.failure_file = self.path / "train.log", self.path / "failure.txt"  # of a sweep's trial

    @staticmethod
    def of_checkpoint(path: Path) -> "RunFolder | None":
        """The run whose checkpoint this file is."""
        folder = RunFolder(path.parent)
        is_checkpoint = path in (folder.checkpoint, folder.best) or path.match("step-*.pt")
        return folder if is_checkpoint and path.is_file() and folder.config_file.is_file() else None

    def kept_at(self, step: int) -> Path:
        return self.path / f"step-{step:06d}.pt"

    @property
    def finished(self) -> bool:
        return self.summary_file.exists()

    @property
    def status(self) -> str:
        if self.finished:
            return "finished"
        if self.failure_file.exists():
            return "failed"
        return "unfinished" if self.checkpoint.exists() else "waiting"

    def config(self) -> Config:
        if not self.config_file.is_file():
            raise MocoError(f"{self.path} is not a run folder: it has no config.yaml.")
        return validate(recipes.read(self.config_file) | {"out": str(self.path)})

    def _require_no_foreign_files(self, wanted: Config) -> None:
        """The names of a run's files are its own once it has begun. A config.yaml alone may be the user's recipe."""
        if self.config_file.exists() and (self.metrics_file.exists() or self.checkpoint.exists()):
            return
        paths = [self.metrics_file, self.checkpoint, self.summary_file, self.details_file, self.path / "trained_on.npz"]
        if wanted.train.keep:
            paths += [self.best, *self.path.glob("step-*.pt")]
        for path in filter(os.path.lexists, paths):
            raise MocoError(f"{path} exists, but is from no run in this folder. Choose another `out`, or move it.")

    def chosen(self) -> list[str]:
        """The settings that the run decided at its start."""
        return list(read_yaml(self.config_file).get("chosen", [])) if self.config_file.exists() else []

    def continuing(self, wanted: Config) -> Config:
        """`wanted` with what the run here has decided already, if there is one. Another experiment is refused."""
        self._require_no_foreign_files(wanted)
        if not self.config_file.exists():
            return wanted
        saved = self.config()
        settings, chosen = settings_of(saved), self.chosen()
        wanted = amend(wanted, {key: settings[key] for key in wanted.open_settings if key in chosen})
        if changed := differences(saved, wanted):
            raise MocoError(f"{self.path} holds a run with other settings: {', '.join(changed)}. Choose another `out`.")
        return amend(wanted, {"train.precision": saved.train.precision})

    def changed_parts(self, config: Config, last: bool = False) -> list[Part]:
        """Foreign parts whose source is not what the run here was trained with all along, or at `last`."""
        records = read_yaml(self.config_file).get("parts", {}) if self.config_file.exists() else {}
        saved = {label: record["digest"].split()[-1] if last else record["digest"] for label, record in records.items()}
        return [part for part in config.foreign_parts if saved.get(part.label, part.digest) != part.digest]

    def write_config(self, saved: Row) -> None:
        text = yaml.safe_dump({"format": FORMAT, **saved}, sort_keys=False, allow_unicode=True)
        if self.config_file.exists() and not self.checkpoint.exists():
            given = self.config_file.read_bytes()
            if given != text.encode():
                self._keep_given_config(given)
        write_text(self.config_file, text)
        self.metrics_file.touch()

    def _keep_given_config(self, given: bytes) -> None:
        """The user's own file, with its comments, under the first name that is free."""
        for number in itertools.count(1):
            path = self.path / ("config.given.yaml" if number == 1 else f"config.given-{number}.yaml")
            if not os.path.lexists(path):
                shutil.copy(self.config_file, path)
            if path.is_file() and path.read_bytes() == given:
                return

    def append(self, row: Row) -> None:
        try:
            with self.metrics_file.open("a") as file:
                file.write(json.dumps(row) + "\n")
        except OSError as error:
            raise MocoError(
                f"Cannot write {self.metrics_file}: {error.strerror}. The last checkpoint is intact."
            ) from error

    def sync_metrics(self) -> int:
        """Put the rows so far on the disk, and return their length for the checkpoint."""
        with self.metrics_file.open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()

    def rewind_metrics(self, length: int) -> None:
        """Drop rows from after the checkpoint, which the resumed run writes again."""
        with self.metrics_file.open("ab") as file:
            if file.tell() < length:
                raise MocoError(
                    f"{self.metrics_file} has lost rows that the checkpoint counts on. Restore it to continue."
                )
            file.truncate(length)

    def rows(self) -> list[Row]:
        """Complete rows only: a running or killed writer may have left half of one."""
        lines = self.metrics_file.read_bytes().split(b"\n")[:-1] if self.metrics_file.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise MocoError(f"{self.metrics_file} is damaged: {error}") from error

    def summary(self) -> Row:
        return read_json(self.summary_file) if self.finished else {}
