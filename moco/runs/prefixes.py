"""What stands before each question and each passage. The user's setting wins over what the weights bring."""

import logging
from pathlib import Path

from moco.config.schema import Config
from moco.data.source import Spec
from moco.models.sentence_layout import read_layout
from moco.runs.weights import read_weights

log = logging.getLogger("moco")


def _brought(config: Config, like: Spec | None) -> dict[str, str]:
    if like is None and config.model.weights:
        like = read_weights(Path(config.model.weights)).spec or None
    if like and "prefixes" in like:
        return like["prefixes"]
    return {} if config.data.prompted else read_layout(config.model.backbone).prefixes


def with_prefixes(config: Config, like: Spec | None) -> Config:
    """The settings to read the data with. `like` describes a trained encoder's input."""
    if not config.data_part.traits.prefixes:
        return config
    brought = {f"{side}_prefix": prefix for side, prefix in _brought(config, like).items() if prefix}
    taken = {key: prefix for key, prefix in brought.items() if getattr(config.data, key) is None}
    if taken and like is None:
        log.info("From the weights: %s", " ".join(f"data.{key}={prefix!r}" for key, prefix in taken.items()))
    return config.model_copy(update={"data": config.data.model_copy(update=taken)})
