"""The controls of a recipe that stores features, each as the settings that it changes."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from moco.config.identity import experiment_hash
from moco.config.parse import FIELDS, Settings, amend, as_words, settings_of
from moco.config.schema import Config
from moco.data.order import fitting_per_class
from moco.errors import MocoError, first_line
from moco.studies.sweep.survey import Found

log = logging.getLogger("moco")
_SMALL = 4  # a small store has a quarter of the negatives, and at most this many batches
_REFRESHED = 3  # batches encoded again in each step of the younger store
_WITH_GRADIENT = 3  # a forward and a backward pass, in forward passes
_NEGLIGIBLE = 1e-9  # a momentum with which the key encoder equals the query encoder in float32
_PER_CLASS = 4
_LARGER = 8  # times the batch, at most. Any size fits in micro-batches, but a larger one would leave few steps.
_CLASS_VECTORS = {"method.name": "proxy", "method.temperature": 0.08, "method.margin": 0.1}
_OF_MINING = ("negatives.count", "negatives.skip", "negatives.fresh", "negatives.min_effect", "negatives.from_corpus")
_OF_THE_STORE = ("queue.", "refresh.", "method.age_decay", *_OF_MINING)
_OF_PAIRS = ("negatives.", "method.loss", "method.symmetric", "method.similarity", "train.per_class")
_DEFAULTS = {key: field.default for key, field in FIELDS.items()}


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
    POSITIVES = "stored positives only"
    NEGATIVES = "stored negatives only"
    BALANCED = "no store, balanced batches"
    LARGE = "no store, large batch"
    CLASS_VECTORS = "no store, class vectors"


RIVALS = Name.BALANCED, Name.LARGE, Name.CLASS_VECTORS


@dataclass(frozen=True)
class Control:
    variant: str  # `key=value` words
    config: Config

    @property
    def work(self) -> float:
        """A guess at the encoder's work on each sample, in forward passes."""
        config, batch = self.config, self.config.train.batch_size
        if config.method_part.traits.one_view or config.method_part.traits.classes:
            work = _WITH_GRADIENT + (1 if config.stores_features and has_momentum(config) else 0)
        elif config.method_part.traits.forms and not config.two_views:
            key_passes, directions = 0 if config.uses_bank else 1, 2 if config.method.symmetric else 1
            work = directions * (_WITH_GRADIENT + key_passes)
        else:
            key_passes = 1 if config.stores_features and has_momentum(config) else 0
            work = 2 * _WITH_GRADIENT + key_passes
        if config.train.micro_batch and config.train.micro_batch < batch:
            work += work // _WITH_GRADIENT  # each pass with a gradient is first made without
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


def _per_class(config: Config, batch: int, classes: float) -> int | None:
    """The recipe's or the usual one, or more where the classes are too few. None if nothing divides the batch."""
    own = config.train.per_class or 1
    count = fitting_per_class(batch, classes, own if own > 1 else min(_PER_CLASS, max(2, batch // _PER_CLASS)))
    return count if count < batch else None


def _rivals(config: Config, no_store: Settings, data: Found | None) -> Iterator[tuple[Name, Settings]]:
    """What one would do with labels in place of storing features. Each meets as many samples as the recipe."""
    train, batch = config.train, config.train.batch_size
    samples, classes = (data.samples, max(1, data.classes)) if data else (math.inf, math.inf)
    in_batch = no_store | {"method.momentum": 0, "method.symmetric": False}
    yield Name.BALANCED, in_batch | {"train.per_class": _per_class(config, batch, classes)}
    stored = samples if config.uses_bank else min(config.queue.size, samples)
    if (times := int(min(_LARGER * batch, stored) // batch)) > 1:
        large = {"train.batch_size": times * batch, "train.per_class": _per_class(config, times * batch, classes)}
        large |= {"train.micro_batch": train.micro_batch or batch, "model.bn_group": config.group_size}
        yield Name.LARGE, in_batch | large | {"train.steps": train.steps and max(1, train.steps // times)}
    unset = {key: value for key, value in _DEFAULTS.items() if key.startswith(_OF_PAIRS)}
    yield Name.CLASS_VECTORS, no_store | unset | _CLASS_VECTORS


def _changes(config: Config, data: Found | None) -> Iterator[tuple[Name, Settings]]:
    queue, negatives, traits = config.queue, config.negatives, config.method_part.traits
    unrefreshed = {key: value for key, value in _DEFAULTS.items() if key.startswith("refresh.")}
    no_store = {key: value for key, value in _DEFAULTS.items() if key.startswith(_OF_THE_STORE)}
    no_store |= {"negatives.strategy": "batch", "queue.size": queue.size, "queue.mask_same_id": queue.mask_same_id}
    momentum = config.method.momentum if has_momentum(config) else 0
    # At a momentum of exactly 0 and without a store, SupCon and CPL take another form, with twice the negatives.
    changes_form = traits.forms and config.objective_has("two_views")
    yield Name.PLAIN, no_store | {"method.momentum": _NEGLIGIBLE if changes_form else 0}
    if traits.keys_without_store:
        yield Name.MOMENTUM, no_store | {"method.momentum": momentum or _DEFAULTS["method.momentum"]}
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
    if momentum and not traits.keys_without_store:
        yield Name.EXACT_PLAIN, exact | {"method.momentum": 0}
    if config.refresh.policy != "none":
        yield Name.UNREFRESHED, unrefreshed
    if config.negatives.fresh:
        side = {} if traits.keys_without_store else {"queue.sides": config.queue.sides or "second"}
        yield Name.STALE, side | {key: _DEFAULTS[key] for key in ("negatives.strategy", *_OF_MINING)}
    if not config.takes_stored_positives:
        return
    if not config.uses_bank and negatives.strategy == "all":
        yield Name.POSITIVES, {"queue.offers": "positives"}
        yield Name.NEGATIVES, {"queue.offers": "negatives"}
    if not config.continual.tasks:
        yield from _rivals(config, no_store, data)


def _words(settings: Settings) -> str:
    return " ".join(as_words(settings))


def controls(config: Config, data: Found | None = None) -> dict[Name, Control]:
    """The recipe comes first. Names for one experiment share a control, which is trained once.

    The batches of a labelled recipe's rivals are fitted to `data`.
    """
    if not config.stores_features:
        raise MocoError(
            f"method.name={config.method.name} with negatives.strategy={config.negatives.strategy} stores no features "
            "here, so it is its own control. Give it a store, or compare settings with `moco sweep`."
        )
    own = settings_of(config)
    store = "queue.kind" if config.uses_bank else "queue.size"  # restated, so that its trials have a name
    found = {Name.RECIPE: Control(_words({store: own[store]}), config)}
    known = {experiment_hash(config): found[Name.RECIPE]}
    for name, settings in _changes(config, data):
        changed = {key: value for key, value in settings.items() if value != own[key]}
        try:
            control = Control(_words(changed), amend(config, changed))
        except MocoError as error:
            log.warning('The control "%s" is left out: %s', name, first_line(error))
        else:
            found[name] = known.setdefault(experiment_hash(control.config), control)
    return found
