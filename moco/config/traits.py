"""What the rest of the package needs to know of a part, so that nothing has to know its name."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Traits(BaseModel):
    """The keyword arguments of `register`. docs/python.md lists those that a plugin is likely to need."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    # Any part of the step
    capturable: bool = False  # reads no value back, draws no random number, and holds no number that changes

    # Losses and methods
    labels: bool = False  # needs them; also of an eviction rule
    tempered: bool = True  # takes `method.temperature`
    classes: bool = False  # contrasts with classes, not samples
    per_process: bool = False  # its result may depend on the number of processes

    # Losses
    whole: bool = False  # gives the batch's mean, and itself applies and logs the choice of negatives
    decays: bool = False  # applies `candidates.weights`
    cosine: bool = False  # is defined on unit vectors only
    bank: bool = False  # needs one
    soft: bool = False  # ranks the query's negatives by the key too
    two_views: bool = False  # without store and momentum, both views are its anchors

    # Methods
    loss: str | None = None  # its default; None: it has its own, and takes no other
    stores: bool = False  # takes a store, and can swap its views
    one_view: bool = False  # stores the view that it trains on, and has a key encoder only to fill its store
    sides: bool = False  # takes a store on either side of a pair
    both_ways: bool = False  # its second side always picks its first too
    forms: bool = False  # has a form for a bank, and one for a loss with `two_views`
    predictor: bool = False  # its encoder ends in one
    one_tower: bool = False
    given: bool = False  # can use the data's own negatives
    probe: Literal["moco", "moco_v3"] = "moco"  # which published linear protocol is its own

    # Methods and sources
    descriptions: bool = False  # needs, or has, texts that describe the classes

    # Data sets, sources, backbones and metrics
    input: Literal["image", "text", "series", "id"] | None = None  # a source's first; None: not known beforehand

    # Data sets and sources
    root: Literal["needed", "optional", "refused"] = "optional"
    towers: int = 1
    grey: bool = False
    prefixes: bool = False  # of questions and passages: takes `data.corpus`, and a prefix for either side

    # Sources and metrics
    tasks: tuple[Literal["classes", "similarity", "retrieval", "prompts"], ...] = ("classes",)

    # Metrics
    lower_is_better: bool = False
    slow: bool = False  # `moco eval` leaves it out unless `eval.metrics` names it
    score: str | None = None  # which of a shipped metric's scores ranks encoders, if any

    # Policies
    budget: int | None = None  # its default, if it spends one

    # Backbones
    channels_last: bool = False  # takes images in that layout, which is faster but breaks `.view`

    @property
    def keys_without_store(self) -> bool:
        """Whether a method that can store also has keys, of a second view, when it does not."""
        return self.stores and not self.one_view
