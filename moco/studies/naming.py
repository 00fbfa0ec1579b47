"""The names that sweeps and reports give to trials and settings."""

from collections.abc import Sequence

from moco.config.parse import Settings

SPLIT = "data.held_out"
# Settings whose values are clear without their key, such as `supcon`.
_SELF_EXPLAINING = ("recipe", "method.name", "method.loss", "model.backbone", "train.optimizer")
_SHORT_KEYS = {"queue.size": "K", "method.temperature": "temp", "refresh.policy": "refresh"}


def describe(values: Settings) -> str:
    return " ".join(str(value) if key == "variant" else f"{key}={value}" for key, value in values.items())


def listed(items: Sequence[str], last: str = "and") -> str:
    """As in 'a, b and c'."""
    return f"{', '.join(items[:-1])} {last} {items[-1]}" if len(items) > 1 else "".join(items)


def _shortened(word: str) -> str:
    key, equals, value = word.partition("=")
    if not equals:
        return word
    if key in _SELF_EXPLAINING:
        return value.rpartition("/")[2]
    name = key if key.startswith("refresh.") else key.rpartition(".")[2]  # "every" would not say of what
    return f"{_SHORT_KEYS.get(key, name)}={value}"


def short_names(names: Sequence[str]) -> list[str]:
    """For legends: without the sections of keys, and without the `key=value` words that all names share."""
    words = [name.split() for name in names]
    shared = {word for word in words[0] if "=" in word and all(word in own for own in words)}
    kept = [[word for word in own if word not in shared] or own for own in words]
    return [" ".join(map(_shortened, own)) for own in kept]
