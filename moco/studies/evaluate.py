"""`moco eval`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from moco.config.identity import short_hash
from moco.config.parse import FIELDS, Settings, amend
from moco.config.registry import missing
from moco.config.rules import metrics_for
from moco.config.schema import Config
from moco.data import ledger
from moco.data.format_one import STAMP
from moco.data.notices import some
from moco.data.source import Retrieval, Source, Spec
from moco.data.sources.interactions import require_same_ids
from moco.errors import MocoError
from moco.evaluation import published_probe
from moco.evaluation.evaluator import Evaluator
from moco.evaluation.metrics import Scores
from moco.runs.opening import build_source
from moco.runs.trained import Trained, load_trained
from moco.studies.report.page import details_section, page
from moco.system.device import tune_process
from moco.system.files import write_text
from moco.system.formats import write_json

log = logging.getLogger("moco")


def _every_metric(config: Config, source: Source) -> list[str]:
    prompts = isinstance(source.benchmark, Retrieval) and source.benchmark.class_names
    return [
        part.name for part in metrics_for(config) if part.target and ("prompts" not in part.traits.tasks or prompts)
    ]


@contextmanager
def quietly(level: int = logging.ERROR) -> Iterator[None]:
    before = log.level
    log.setLevel(max(level, before))
    try:
        yield
    finally:
        log.setLevel(before)


def _is_ours(path: Path, trained: Trained) -> bool:
    """A run, its checkpoint or its export. Nothing is known of the data behind other weights."""
    return trained.step is not None or path.suffix.lower() == ".safetensors"


def _recall(trained: Trained, own: Config, source: Source) -> np.ndarray | None:
    """The keys of what an encoder without a ledger was trained on: its data is read again, here or where it was."""
    like = trained.inputs[0]
    for root in dict.fromkeys([own.data.root, trained.config.data.root]):
        with suppress(MocoError, OSError):
            config = amend(own, {"data.root": root})
            same = (config.data, config.columns) == (trained.config.data, trained.config.columns)
            then = source if same else build_source(config, torch.device("cpu"), like, views=False)
            if STAMP in like:
                intact = like[STAMP] == ledger.data_fingerprint(then)
            else:  # an export of format 1 has no fingerprint
                intact = trained.fingerprint in (None, then.fingerprint)
            if intact and then.census:
                return then.census.trained_keys
    return None


def _refuse_trained_on(path: Path, trained: Trained, source: Source, other_data: bool) -> None:
    if not (census := source.census):
        return
    if record := ledger.read_ledger(path) if path.is_dir() else None:
        keys: np.ndarray | None = record.trained
    else:
        with quietly():
            own = load_trained(path, {}, {"eval.metrics": []}).config
            keys, other_data = _recall(trained, own, source), own.data.root != trained.config.data.root
    changed = ledger.changes(record.inventory, census.inventory) if record and not other_data else ""
    since = f"The data has changed since training: {changed}."
    if keys is None:
        unknown = f"{path} has no record of its samples, and the data that it was trained on has changed or is gone"
        if census.drawn and not other_data:
            raise MocoError(f"{unknown}. Drawn again, the {census.split} split could hold some. Restore the data.")
        log.warning("%s. The %s split cannot be checked against them.", unknown, census.split)
    elif len(rows := census.scored_among(keys)):
        names = some([census.inventory.name(row) for row in rows[:3]])
        advice = "Score another split (data.held_out) or other data (data.root), or train again without them."
        raise MocoError(
            f"{path} was trained on {len(rows):,} of the {len(census.scored):,} samples of this {census.split} split, "
            f"such as {names}.\n{f'{since} Restore it.' if changed else advice}"
        )
    elif changed:
        log.warning("%s", since)


def ready(config: Config, device: torch.device, like: Spec | None) -> tuple[Config, Source]:
    """The settings to evaluate with, and their data."""
    if config.data.root and not Path(config.data.root).exists():
        raise MocoError(f"data.root: {config.data.root} does not exist. Set it to the data to evaluate on.")
    if config.eval.probe == "imagenet":  # its views are not those that alignment is measured on
        config = amend(config, published_probe.AUGMENT | {"eval.metrics": config.eval.metrics or ["linear"]})
    tune_process(device, config.train.precision)
    source = build_source(config, device, like, views=config.views_part.target is not None)
    if source.benchmark is None:
        hint = ": no test split, though data.held_out=validation may draw one" * (config.data.held_out == "test")
        raise MocoError(f"{config.data.root} has no held-out split with labels or scores{hint} (see docs/data.md).")
    return config, source


def with_metrics(config: Config, source: Source, overrides: Settings) -> Config:
    """Those that were asked for, or else all that the data allows."""
    own = {key: value for key, value in overrides.items() if key not in FIELDS}  # a metric's, once it is in use
    config = amend(config, {"eval.metrics": config.eval.metrics or _every_metric(config, source)} | own)
    if config.views_part.target is None and any(
        p.name == "views" for part in config.metric_parts for p in part.wants()
    ):
        raise missing([config.views_part])
    return config


def show(split: str | None, scores: Scores, details: dict[str, Any]) -> None:
    log.info("Scores on the %s split:", split)
    for name, value in scores.items():
        log.info("%-28s %8.2f", name, value)
    for first, second, count in details.get("confused", []):
        log.info("confused: %s / %s, %d times", first, second, count)


def evaluate(path: Path, overrides: Settings, picture: bool = True) -> Scores:
    """`picture` allows a t-SNE picture, which is drawn where no metric is named."""
    trained = load_trained(path, overrides, {"eval.metrics": []})
    if trained.config.data.root == str(path.absolute()):
        raise MocoError(f"{path} names no data. Set data.root to a folder with train/ and val/ class folders.")
    ours = _is_ours(path, trained)
    like = trained.inputs[0] if ours else trained.inputs[0] | {STAMP: ""}
    config, source = ready(trained.config, trained.device, like)
    if trained.inputs[-1]["kind"] == "id":
        require_same_ids("item", trained.inputs[-1]["names"], source.inputs[-1].get("names", []))
    if ours:
        _refuse_trained_on(path, trained, source, other_data=bool({"data.root", "data.name"} & overrides.keys()))
    config = with_metrics(config, source, overrides)
    evaluator = Evaluator(config, source, trained.device, picture and "eval.metrics" not in overrides)
    scores = evaluator(trained.encoder, trained.step or 0)
    about = ledger.describe(source, config)
    show(about["split"], scores, evaluator.state)

    # Named for what was evaluated, so that only a repeat of the same evaluation replaces a result.
    name = f"eval-{short_hash([overrides, trained.step, about])}"
    stem = path / name if path.is_dir() else path.with_name(f"{path.name}.{name}")
    result = {"settings": overrides, "step": trained.step, **about, "scores": scores}
    write_json(Path(f"{stem}.json"), result | evaluator.state)
    section = details_section(f"Evaluation on the {about['split']} split", scores, evaluator.state)
    write_text(Path(f"{stem}.html"), page(path.resolve().name, [section]))
    log.info("Wrote %s.json and .html", stem)
    return scores
