"""The controls of a recipe that stores features, each as the settings that it changes."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from moco.config.identity import experiment_hash
from moco.config.parse import FIELDS, Settings, amend, as_words, settings_of
from moco.config.schema import Config
from moco.errors import MocoError, first_line

log = logging.getLogger("moco")
_SMALL = 4  # a small store has a quarter of the negatives, and at most this many batches
_REFRESHED = 3  # batches encoded again in each step of the younger store
_WITH_GRADIENT = 3  # a forward and a backward pass, in forward passes
_NEGLIGIBLE = 1e-9  # a momentum with which the key encoder equals the query encoder in float32
_OF_MINING = ("negatives.count", "negatives.skip", "negatives.fresh")
_OF_THE_STORE = ("queue.", "refresh.", "method.age_decay", *_OF_MINING)


class Name(StrEnum):
    RECIPE = "recipe"
    PLAIN = "no store, no momentum"
    MOMENTUM = "no store, momentum"
    TWO_VIEWS = "no store, both views as anchors"
    YOUNGER = "same count, younger"
    FEWER = "same age, fewer"
    EXACT = "fewer, no staleness"
    EXACT_PLAIN = "that, no momentum"
    UNREFRESHED = "no refresh"
    STALE = "stored, not mined"


@dataclass(frozen=True)
class Control:
    variant: str  # `key=value` words
    config: Config

    @property
    def work(self) -> float:
        """A guess at the encoder's work on each sample, in forward passes."""
        config, batch = self.config, self.config.train.batch_size
        if config.method_part.traits.forms and not config.two_views:
            key_passes, directions = 0 if config.uses_bank else 1, 2 if config.method.symmetric else 1
            work = directions * (_WITH_GRADIENT + key_passes)
        else:
            key_passes = 1 if config.stores_features and has_momentum(config) else 0
            work = 2 * _WITH_GRADIENT + key_passes
        if not config.stores_features:
            return work
        if config.negatives.fresh:
            work += _WITH_GRADIENT * (config.negatives.count or 0)
        budget = config.refresh_budget if config.policy_part.traits.budget else 0
        again = config.queue.size if config.refresh.policy == "full" else budget
        return work + again / batch / config.refresh.every


def has_momentum(config: Config) -> bool:
    return config.method.momentum > 0 and not config.uses_bank


def _younger(config: Config) -> Settings:
    """Without encoding anything again, where the recipe has made its negatives older than their count needs."""
    queue = config.queue
    if not config.uses_bank and (queue.delay or (queue.sample or queue.size) < queue.size):
        return {"queue.delay": 0, "queue.size": queue.sample or queue.size, "queue.sample": None}
    return {"refresh.policy": "oldest", "refresh.budget": _REFRESHED * config.train.batch_size, "refresh.every": 1}


def _changes(config: Config) -> Iterator[tuple[Name, Settings]]:
    queue, negatives = config.queue, config.negatives
    defaults = {key: field.default for key, field in FIELDS.items()}
    unrefreshed = {key: value for key, value in defaults.items() if key.startswith("refresh.")}
    no_store = {key: value for key, value in defaults.items() if key.startswith(_OF_THE_STORE)}
    no_store |= {"negatives.strategy": "batch", "queue.size": queue.size, "queue.mask_same_id": queue.mask_same_id}
    momentum = config.method.momentum if has_momentum(config) else 0
    # At a momentum of exactly 0 and without a store, SupCon and CPL take another form, with twice the negatives.
    changes_form = config.method_part.traits.forms and config.objective_has("two_views")
    yield Name.PLAIN, no_store | {"method.momentum": _NEGLIGIBLE if changes_form else 0}
    keys_without_store = config.method_part.traits.stores  # methods on pairs have a key encoder only to fill a store
    if keys_without_store:
        yield Name.MOMENTUM, no_store | {"method.momentum": momentum or defaults["method.momentum"]}
    if changes_form:
        yield Name.TWO_VIEWS, no_store | {"method.momentum": 0, "method.symmetric": False}
    if config.refresh.policy != "full":
        yield Name.YOUNGER, _younger(config)
    count = queue.sample or (math.inf if config.uses_bank else queue.size)
    least = (negatives.count or 1) + negatives.skip
    few = int(min(count, max(least, min(count / _SMALL, _SMALL * config.train.batch_size))))
    yield Name.FEWER, {"queue.sample": few}
    small = {"queue.kind": "fifo", "queue.size": few, "queue.sample": None, "queue.delay": 0}
    exact = small | unrefreshed | {"refresh.policy": "full"}
    yield Name.EXACT, exact | {"method.momentum": momentum}
    if momentum and not keys_without_store:
        yield Name.EXACT_PLAIN, exact | {"method.momentum": 0}
    if config.refresh.policy != "none":
        yield Name.UNREFRESHED, unrefreshed
    if config.negatives.fresh:
        side = {} if keys_without_store else {"queue.sides": config.queue.sides or "second"}
        yield Name.STALE, side | {key: defaults[key] for key in ("negatives.strategy", *_OF_MINING)}


def _words(settings: Settings) -> str:
    return " ".join(as_words(settings))


def controls(config: Config) -> dict[Name, Control]:
    """The recipe comes first. Names for one experiment share a control, which is trained once."""
    if not config.stores_features:
        raise MocoError(
            f"method.name={config.method.name} with negatives.strategy={config.negatives.strategy} stores no features "
            "here, so it is its own control. Give it a store, or compare settings with `moco sweep`."
        )
    own = settings_of(config)
    store = "queue.kind" if config.uses_bank else "queue.size"  # restated, so that its trials have a name
    found = {Name.RECIPE: Control(_words({store: own[store]}), config)}
    known = {experiment_hash(config): found[Name.RECIPE]}
    for name, settings in _changes(config):
        changed = {key: value for key, value in settings.items() if value != own[key]}
        try:
            control = Control(_words(changed), amend(config, changed))
        except MocoError as error:
            log.warning('The control "%s" is left out: %s', name, first_line(error))
        else:
            found[name] = known.setdefault(experiment_hash(control.config), control)
    return found
