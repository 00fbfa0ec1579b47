"""`moco train` as a trial of a W&B sweep."""

import os

from moco.config import recipes
from moco.config.parse import Settings
from moco.config.schema import Config
from moco.studies.naming import SPLIT
from moco.studies.sweep.split import names_split
from moco.studies.sweep.survey import Survey


def for_agent(config: Config, recipe: str | None, overrides: Settings) -> Config:
    """W&B chooses by the scores that it is sent, so they are from validation, as in a local sweep.

    `config` is what `recipe` and `overrides` give.
    """
    given = ({"recipe": recipe} if recipe else {}) | overrides
    if os.environ.get("WANDB_SWEEP_ID") and not names_split(given) and Survey().can_validate(config):
        return recipes.load(recipe, overrides | {SPLIT: "validation"})
    return config
