"""`moco eval`."""

import logging
from contextlib import suppress
from pathlib import Path

import torch

from moco.config.identity import short_hash
from moco.config.parse import FIELDS, Settings, amend
from moco.config.registry import missing
from moco.config.rules import metrics_for
from moco.config.schema import Config
from moco.data.known import Known, Rules
from moco.data.manifest import Manifest
from moco.data.notices import some
from moco.data.source import Retrieval, Source
from moco.errors import MocoError
from moco.evaluation import published_probe
from moco.evaluation.evaluator import Evaluator
from moco.evaluation.metrics import Scores
from moco.runs import record
from moco.runs.folder import Row
from moco.runs.opening import build_source
from moco.runs.trained import Trained, load_trained
from moco.studies.report.page import details_section, page
from moco.studies.same_data import names_other_data
from moco.system.device import tune_process
from moco.system.files import WriteError, write_text
from moco.system.formats import write_json
from moco.system.printing import quietly

log = logging.getLogger("moco")


def _every_metric(config: Config, source: Source) -> list[str]:
    prompts = isinstance(source.benchmark, Retrieval) and source.benchmark.class_names
    quick = (part for part in metrics_for(config) if part.target and not part.traits.slow)
    return [part.name for part in quick if "prompts" not in part.traits.tasks or prompts]


def _manifest_from_data(trained: Trained, own: Config, source: Source) -> Manifest | None:
    """What an encoder without a manifest was trained on: its data is read again, here or where it was."""
    for root in dict.fromkeys([own.data.root, trained.config.data.root]):
        with suppress(MocoError, OSError):
            config = amend(own, {"data.root": root})
            same = (config.data, config.columns, trained.known.rules) == (
                trained.config.data,
                trained.config.columns,
                source.known.rules,
            )
            then = source if same else build_source(config, torch.device("cpu"), trained.known, views=False)
            if then.splits and not record.changes(trained.known, then):
                return record.manifest_of(then.splits, trained.known)
    return None


def _refuse_trained_on(path: Path, trained: Trained, source: Source, other_data: bool) -> None:
    splits, manifest, changed = source.splits, trained.known.manifest, ""
    if not splits:
        return
    if not manifest:
        with quietly():
            own = load_trained(path, {}, {"eval.metrics": []}).config
            manifest, other_data = _manifest_from_data(trained, own, source), own.data.root != trained.config.data.root
    elif not other_data:
        changed = record.changes(trained.known, source)
    since = f"The data has changed since training: {changed}."
    if manifest is None:
        unknown = f"{path} has no record of its samples, and the data that it was trained on has changed or is gone"
        if splits.drawn and not other_data:
            raise MocoError(f"{unknown}. Drawn again, the {splits.split} split could hold some. Restore the data.")
        log.warning("%s. The %s split cannot be checked against them.", unknown, splits.split)
    elif len(rows := record.trained_on(splits, manifest)):
        names = some([splits.table.name(row) for row in rows[:3]])
        advice = "Score another split (data.held_out) or other data (data.root), or train again without them."
        raise MocoError(
            f"{path} was trained on {len(rows):,} of the {len(splits.scored):,} samples of this {splits.split} split, "
            f"such as {names}.\n{f'{since} Restore it.' if changed else advice}"
        )
    elif changed:
        log.warning("%s", since)


def _known_of_other_data(trained: Trained) -> Known:
    """Today's rules divide it, unless it is the run's own data in another place."""
    if trained.known.rules != Rules():
        with quietly(), suppress(MocoError, OSError):
            source = build_source(trained.config, torch.device("cpu"), trained.known, views=False)
            if not record.changes(trained.known, source):
                return trained.known
        kept = {
            key: value for key, value in trained.known.rules.settings.items() if key in ("data.ids", "data.decimal")
        }
        return Known(trained.inputs, Rules(settings=kept))
    return trained.known


def ready(config: Config, device: torch.device, known: Known) -> tuple[Config, Source]:
    """The settings to evaluate with, and their data."""
    if config.data.root and not Path(config.data.root).exists():
        raise MocoError(f"data.root: {config.data.root} does not exist. Set it to the data to evaluate on.")
    if config.eval.probe == "imagenet":  # its views are not those that alignment is measured on
        config = amend(config, published_probe.AUGMENT | {"eval.metrics": config.eval.metrics or ["linear"]})
    tune_process(device, config.train.precision)
    source = build_source(config, device, known, views=config.views_part.target is not None)
    if source.benchmark is None:
        hint = ": no test split, though data.held_out=validation may draw one" if config.data.held_out == "test" else ""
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


def show(split: str | None, scores: Scores, details: Row) -> None:
    log.info("Scores on the %s split:", split)
    for name, value in scores.items():
        log.info("%-28s %8.2f", name, value)
    for first, second, count in details.get("confused", []):
        log.info("“%s” and “%s” were mixed up %d times", first, second, count)


def _save(stem: Path, title: str, result: Row, details: Row) -> None:
    section = details_section(f"Evaluation on the {result['split']} split", result["scores"], details)
    try:
        write_json(Path(f"{stem}.json"), result | details)
        write_text(Path(f"{stem}.html"), page(title, [section]))
    except WriteError as error:  # as in a colleague's run
        log.warning("The scores were not saved. %s", error)
    else:
        log.info("Wrote %s.json and .html", stem)


def evaluate(path: Path, overrides: Settings) -> Scores:
    return evaluation(path, overrides, picture="eval.metrics" not in overrides)["scores"]


def evaluation(path: Path, overrides: Settings, picture: bool = False) -> Row:
    """The scores, with what they were taken on. `picture` draws a t-SNE picture too."""
    trained = load_trained(path, overrides, {"eval.metrics": []})
    if trained.config.data.root == str(path.absolute()):
        raise MocoError(f"{path} names no data. Set data.root to a folder with train/ and val/ class folders.")
    other_data = names_other_data(overrides)
    known = _known_of_other_data(trained) if other_data else trained.known
    config, source = ready(trained.config, trained.device, known)
    if trained.step is not None or path.suffix.lower() == ".safetensors":  # nothing is known of others' weights
        _refuse_trained_on(path, trained, source, other_data)
    config = with_metrics(config, source, overrides)
    evaluator = Evaluator(config, source, trained.device, picture)
    scores = evaluator(trained.encoder, trained.step or 0)
    about = record.describe(source, config)
    show(about["split"], scores, evaluator.state)

    # Named for what was evaluated, so that only a repeat of the same evaluation replaces a result.
    name = f"eval-{short_hash([overrides, trained.step, about])}"
    stem = path / name if path.is_dir() else path.with_name(f"{path.name}.{name}")
    result = {"settings": overrides, "step": trained.step, **about, "scores": scores}
    _save(stem, path.resolve().name, result, evaluator.state)
    return result
