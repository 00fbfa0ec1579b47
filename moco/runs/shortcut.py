"""When the two views of an image can be matched by colour alone, so that the encoder need learn nothing else."""

import math
from statistics import fmean

from moco.config.schema import Config
from moco.runs.folder import Row

SHORTCUT = "The encoder seems to have taken a shortcut"
IMAGES = 1024  # the most that are compared
_LIMIT = 13.0  # percent, among `IMAGES`
_FALL = 2.0  # points of the score, at least
_HIGH_PAIR_ACCURACY = 50
# Views that hide colour. Advice names the settings that are weaker than these.
_STRONG = {"jitter": 1, "brightness": 0.4, "contrast": 0.4}
_STRONG_RGB = {"saturation": 0.4, "hue": 0.1, "grey": 0.2}


def limit(images: int) -> float:
    """Above this, colour is a shortcut. It finds the positive more often among fewer images."""
    return _LIMIT * (IMAGES / min(images, IMAGES)) ** 0.3


def at_risk(config: Config) -> bool:
    """Labels give other positives, and published weights have learnt more than colour already."""
    source = config.data_part.traits
    from_scratch = not (config.model.pretrained or config.model.freeze_statistics)
    return source.input == "image" and source.towers == 1 and from_scratch and not config.uses_labels


def advice(config: Config, rgb: bool = True) -> str:
    if config.views_part.foreign:
        return "Give your own views stronger colour jitter and smaller crops."
    augment, strong = config.augment, _STRONG | (_STRONG_RGB if rgb else {})
    changes = [f"augment.{name}={value}" for name, value in strong.items() if getattr(augment, name) < value]
    if augment.strength[0] < 1 or (not changes and augment.strength[1] < 1):
        changes.append("augment.strength=1,1")
    if not changes:
        return "Lower augment.crop, or raise augment.brightness, augment.contrast and augment.grey."
    return f"Set {' '.join(changes)}."


def too_easy(config: Config, accuracy: float | None, images: int, shape: tuple[int, ...]) -> str | None:
    """A warning, from the `colour_accuracy` of a training split with so many images."""
    if accuracy is None or not at_risk(config) or accuracy <= limit(images):
        return None
    return (
        f"These views leave a shortcut: colour alone finds the positive for {accuracy:.0f}% of queries, where up to "
        f"{limit(images):.0f}% is usual. {advice(config, shape[0] == 3)}"
    )


def taken(
    config: Config, rows: list[Row], name: str, scores: dict[int, float], sign: int, scored: int | None
) -> str | None:
    """A warning, if the score has fallen from its best while pair accuracy rose.

    `scores` are by step, each on `scored` samples. The fall must exceed what their number leaves in doubt.
    """
    if not scores or not at_risk(config):
        return None
    best, last = max(scores, key=lambda step: sign * scores[step]), max(scores)
    # A queue that is still filling has few negatives, and makes any encoder look good.
    since = (row for row in rows if best < row["step"] <= last and row.get("queue_fill", 1) == 1)
    pairs = [row["pair_accuracy"] for row in since if "pair_accuracy" in row]
    quarter = len(pairs) // 4
    share = min(max(scores[last] / 100, 0), 1)
    noise = 200 * math.sqrt(share * (1 - share) / scored) if scored else 0.0
    if not quarter or sign * (scores[best] - scores[last]) < max(_FALL, noise):
        return None
    early, late = fmean(pairs[:quarter]), fmean(pairs[-quarter:])
    if late < max(early, _HIGH_PAIR_ACCURACY):
        return None
    return (
        f"{SHORTCUT}: from step {best} to {last}, pair accuracy went from {early:.0f}% to {late:.0f}% while {name} "
        f"went from {scores[best]:.1f} to {scores[last]:.1f}. {advice(config)}"
    )
