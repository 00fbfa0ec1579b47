"""The files of a run folder."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import yaml

from moco.config import recipes
from moco.config.identity import differences
from moco.config.parse import read_yaml, validate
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

    def kept_at(self, step: int) -> Path:
        return self.path / f"step-{step:06d}.pt"

    @property
    def finished(self) -> bool:
        return self.summary_file.exists()

    @property
    def status(self) -> str:
        if self.finished:
            return "finished"
        return "failed" if self.failure_file.exists() else "unfinished" if self.checkpoint.exists() else "waiting"

    def config(self) -> Config:
        if not self.config_file.is_file():
            raise MocoError(f"{self.path} is not a run folder: it has no config.yaml.")
        return validate(recipes.read(self.config_file) | {"out": str(self.path)})

    def saved_config(self, wanted: Config) -> Config | None:
        """The settings of the run that is here already, if any. Another experiment's are refused."""
        if not self.config_file.exists():
            ours = [self.metrics_file, self.checkpoint, self.summary_file, self.details_file]
            kept = [self.best, *self.path.glob("step-*.pt")] if wanted.train.keep else []
            for path in filter(Path.exists, ours + kept):
                raise MocoError(f"{path} exists, but no config.yaml says what run it is from. Choose another `out`.")
            return None
        saved = self.config()
        if changed := differences(saved, wanted):
            raise MocoError(f"{self.path} holds a run with other settings: {', '.join(changed)}. Choose another `out`.")
        return saved

    def changed_parts(self, config: Config, last: bool = False) -> list[Part]:
        """Foreign parts whose source is not what the run here was trained with all along, or at `last`."""
        records = read_yaml(self.config_file).get("parts", {}) if self.config_file.exists() else {}
        saved = {label: record["digest"].split()[-1] if last else record["digest"] for label, record in records.items()}
        return [part for part in config.foreign_parts if saved.get(part.label, part.digest) != part.digest]

    def write_config(self, saved: Row) -> None:
        text = yaml.safe_dump({"format": FORMAT, **saved}, sort_keys=False, allow_unicode=True)
        if (
            self.config_file.exists()
            and not self.checkpoint.exists()
            and self.config_file.read_bytes() != text.encode()
        ):
            shutil.copy(self.config_file, self.path / "config.given.yaml")  # the user's own, with its comments
        write_text(self.config_file, text)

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
