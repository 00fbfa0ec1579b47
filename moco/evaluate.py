"""`moco eval`."""

import logging
from pathlib import Path

from moco.build import build_source
from moco.config.identity import short_hash
from moco.config.parse import Settings, amend
from moco.config.rules import metrics_for
from moco.config.schema import Config
from moco.data.source import Retrieval, Source
from moco.device import tune_process
from moco.errors import MocoError
from moco.evaluation import published_probe
from moco.evaluation.evaluator import Evaluator
from moco.files import write_text
from moco.formats import write_json
from moco.report.page import details_section, page
from moco.trained import load_trained

log = logging.getLogger("moco")


def _every_metric(config: Config, source: Source) -> list[str]:
    prompts = isinstance(source.benchmark, Retrieval) and source.benchmark.class_names
    return [name for name in metrics_for(config) if name != "zero_shot" or prompts]


def evaluate(path: Path, overrides: Settings) -> dict[str, float]:
    trained = load_trained(path, overrides, {"eval.metrics": []})
    config, device = trained.config, trained.device
    if config.data.root == str(path.absolute()):
        raise MocoError(f"{path} names no data. Set data.root to a folder with train/ and val/ class folders.")
    if config.data.root and not Path(config.data.root).exists():
        raise MocoError(f"data.root: {config.data.root} does not exist. Set it to the data to evaluate on.")
    if config.eval.probe == "imagenet":  # its views are not those that alignment is measured on
        config = amend(config, published_probe.AUGMENT | {"eval.metrics": config.eval.metrics or ["linear"]})
    tune_process(device, config.train.precision)
    source = build_source(config, device, like=trained.inputs[0])
    if source.benchmark is None:
        raise MocoError(f"{config.data.root} has no held-out split with labels or scores (see docs/data.md).")
    carved = config.data.held_out == "validation" and trained.fingerprint not in (None, source.fingerprint)
    if carved and "data.held_out" in overrides and "data.root" not in overrides:
        log.warning("This validation split is cut from samples that the encoder was trained on.")
    config = amend(config, {"eval.metrics": config.eval.metrics or _every_metric(config, source)})
    evaluator = Evaluator(config, source, device, picture="eval.metrics" not in overrides)
    scores = evaluator(trained.encoder, trained.step or 0)
    for name, value in scores.items():
        log.info("%-24s %8.2f", name, value)
    for first, second, count in evaluator.state.get("confused", []):
        log.info("confused: %s / %s, %d times", first, second, count)

    # Named for what was evaluated, so that only a repeat of the same evaluation replaces a result.
    name = f"eval-{short_hash([overrides, trained.step, source.fingerprint])}"
    stem = path / name if path.is_dir() else path.with_name(f"{path.name}.{name}")
    write_json(Path(f"{stem}.json"), {"settings": overrides, "step": trained.step, "scores": scores, **evaluator.state})
    write_text(
        Path(f"{stem}.html"), page(path.resolve().name, [details_section("Evaluation", scores, evaluator.state)])
    )
    log.info("Wrote %s.json and .html", stem)
    return scores
