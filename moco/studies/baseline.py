"""`moco eval BACKBONE_NAME`: published weights, scored as they are and kept as a run of no steps."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from moco.config import recipes
from moco.config.identity import experiment_hash, short_hash
from moco.config.parse import Settings, amend, as_saved, expand_variant
from moco.config.schema import Config
from moco.data.known import Known
from moco.data.source import Source
from moco.errors import MocoError
from moco.evaluation.evaluator import Evaluator
from moco.models.encoder import Encoder
from moco.runs import checkpoint, record
from moco.runs.build import build_encoder, with_precision
from moco.runs.folder import MANIFEST, RunFolder
from moco.runs.opening import build_source
from moco.runs.summary import provenance
from moco.studies.evaluate import ready, show, with_metrics
from moco.system.device import choose_device, device_name
from moco.system.files import exclusive
from moco.system.formats import read_json, write_json

log = logging.getLogger("moco")
_AS_PUBLISHED = {"model.pretrained": True, "model.weights": None, "model.small_stem": False, "model.head": "none"}
_OF_TRAINING = ("model.", "method.", "queue.", "negatives.", "staleness.", "refresh.", "continual.", "train.", "wandb.")
_FREE = ("model.pooling", "method.similarity", "train.device", "train.precision")


def _settings(name: str, recipe: str, given: Settings) -> Config:
    """A recipe gives the data and the way to score it, so that the baseline is where its runs would start."""
    for key in given:
        if key.startswith(_OF_TRAINING) and key not in _FREE:
            raise MocoError(f"{key} would be ignored, since the weights of {name} are scored as they were published.")
    unscored: Settings = {"out": None, "eval.metrics": [], "eval.layer": "backbone", "continual.tasks": None}
    config = recipes.load(recipe, unscored | given | _AS_PUBLISHED | {"model.backbone": name})
    if config.eval.layer == "head":
        raise MocoError(f"eval.layer=head: {name} is a backbone alone.")
    if config.data_part.traits.towers > 1:
        raise MocoError(f"{config.data.name} data needs two towers that were trained together, and {name} is one.")
    return config


def _keep(folder: RunFolder, config: Config, source: Source, encoder: Encoder) -> None:
    """With a checkpoint, so that every command that opens a run opens this."""
    folder.write_config(settings := as_saved(config))
    if source.splits:  # none of it was trained on
        source.splits = replace(source.splits, train=source.splits.train[:0])
    record.write_record(folder.path, source)
    about = {"config": settings, "step": 0, **source.known.as_saved()}
    checkpoint.save(folder.checkpoint, {"method": encoder.state_dict(prefix="encoder."), **about})


def score_published(name: str, overrides: Settings) -> Path:
    """Returns the folder."""
    overrides = expand_variant(overrides)
    config = _settings(name, str(overrides.pop("recipe", "folder")), overrides)
    device = choose_device(config.train.device)
    log.info("Scoring the published weights of %s.", name)
    config, source = ready(with_precision(config, device), device, Known())
    config, about = with_metrics(config, source, overrides), record.describe(source, config)
    label = re.sub(r"[^\w.-]+", "_", Path(name).name, flags=re.ASCII).strip("._")[:100]
    default = f"runs/{label}-published-{short_hash([experiment_hash(config), about])}"
    folder = RunFolder(str(config.out) if "out" in overrides else default)
    if (folder.path / MANIFEST).exists():
        raise MocoError(f"{folder.path} is a sweep's folder. Choose another `out`.")
    config = amend(config, {"out": str(folder.path)})
    encoder = build_encoder(config, source.inputs, device)  # before the folder, which a wrong name must not leave
    with exclusive(folder.path):
        folder.continuing(config)
        if folder.checkpoint.exists() and "optimizer" in checkpoint.load(folder.checkpoint):
            raise MocoError(f"{folder.path} holds a training run. Choose another `out`.")
        if not folder.finished:
            evaluator = Evaluator(config, source, device, picture="eval.metrics" not in overrides)
            scores = evaluator(encoder, 0)
            _keep(folder, config, source, encoder)
            folder.rewind_metrics(0)
            folder.append({"step": 0, **scores})
            write_json(folder.details_file, {"scores": scores, **evaluator.state})
            work = {"uses_labels": False, "batch_size": config.train.batch_size, "device": device_name(device)}
            write_json(folder.summary_file, {"steps": 0, **scores, **work, **about, **provenance()})
        elif record.changes(known := record.known_of(folder), build_source(config, device, known, views=False)):
            raise MocoError(f"{folder.path} holds scores on data that has since changed. Choose another `out`.")
    details = read_json(folder.details_file)
    show(about["split"], details["scores"], details)
    log.info("Kept in %s. To put runs beside it: moco report %s RUN", folder.path, folder.path)
    return folder.path
