"""Training and opening runs from Python. The caller's process is left as it was found."""

import copy
import signal
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from moco.config import plugins as loader
from moco.config import recipes, registry
from moco.config.code_hash import code_hash
from moco.config.identity import short_hash
from moco.config.parse import Settings, amend, flatten, settings_of
from moco.config.registry import PYTHON, SETTING, Part
from moco.config.rules import check_launch
from moco.errors import MocoError, Stopped
from moco.runs import train as training
from moco.runs.export import stock_backbone
from moco.runs.folder import Row, RunFolder
from moco.runs.trained import load_trained
from moco.runs.weights import stock_model
from moco.system.device import restoring_torch_settings
from moco.system.printing import printing
from moco.system.processes import process_count
from moco.system.seeding import seeded

_GIVEN = "given"  # the name of each part that is passed as an object


def _given(kind: str, target: Any, content: Any = None) -> Part:
    return replace(registry.describe(kind, _GIVEN, target, {}), origin=PYTHON, known_digest=code_hash(content))


def _given_backbone(module: nn.Module) -> Part:
    if not isinstance(module, nn.Module):
        raise MocoError(f"backbone must be a torch.nn.Module, not {module!r:.80}. For a name, set model.backbone.")
    kept = copy.deepcopy(module).cpu().train()
    return _given("backbone", lambda: copy.deepcopy(kept), kept)


class Run:
    """A run folder, finished or not."""

    def __init__(self, path: str | Path, given: Iterable[Part] = ()) -> None:
        self.path, self._given = Path(path), list(given)
        self._folder = RunFolder(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self._folder.status})"

    @property
    def summary(self) -> Row:
        """Empty until it has finished."""
        return self._folder.summary()

    @property
    def settings(self) -> Settings:
        """By dotted name."""
        return settings_of(self._folder.config())

    def metrics(self) -> list[Row]:
        """A flat dict for each logged step, as `pandas.DataFrame` takes them."""
        return self._folder.rows()

    def backbone(self, like: nn.Module | None = None) -> nn.Module:
        """The trained backbone, on the CPU and in evaluation mode. Its `preprocessing` describes its input.

        A run that was given a module and has been opened anew needs one `like` it, which is left as it is.
        """
        with registry.lent(self._given if like is None else [_given_backbone(like)]), seeded(0):
            trained = load_trained(self.path, {}, {"train.device": "cpu"})
            config, weights = trained.config, stock_model(trained.encoder.tower(0).backbone).state_dict()
            return stock_backbone(config.model.backbone, config.model_dump(), trained.inputs[0], weights, self.path)


def open_run(path: str | Path, plugins: Iterable[str | Path] = ()) -> Run:
    """A saved run. No code is run from its folder. `plugins` are files or modules to import, as `--plugin` does."""
    loader.load(plugins)
    RunFolder(path).config()
    return Run(path)


def train(
    recipe: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    dataset: Any = None,
    held_out: Any = None,
    backbone: nn.Module | None = None,
    views: Any = None,
    plugins: Iterable[str | Path] = (),
) -> Run:
    """Train, or continue, as `moco train` does. Ctrl-C saves, and then raises `KeyboardInterrupt`.

    `dataset` and `held_out` are map-style data sets of images or of (image, label); the second is the validation split.
    `backbone` is copied, and stays as it is. `views` is a torchvision transform, or one for each view.
    """
    loader.load(plugins)
    if dataset is None and held_out is not None:
        raise MocoError("held_out needs dataset.")
    given, sets = [], {"train": dataset, "validation": held_out}
    if dataset is not None:
        given.append(_given("dataset", lambda split: sets.get(split)))
    if backbone is not None:
        given.append(_given_backbone(backbone))
    if views is not None:
        given.append(_given("views", lambda: views, views))
    with registry.lent(given), printing(), restoring_torch_settings(), seeded(0), torch.enable_grad():
        chosen = {
            key: str(value) if isinstance(value, Path) else value for key, value in flatten(settings or {}).items()
        }
        named = {SETTING[part.kind]: _GIVEN for part in given}
        twice = [key for key in named if chosen.get(key, _GIVEN) != _GIVEN]
        if twice:
            raise MocoError(f"{twice[0]} is set, and an object is passed for it too.")
        config = recipes.load(
            str(recipe) if recipe else None, ({"data.root": None} if dataset is not None else {}) | chosen | named
        )
        if given and "out" not in chosen and not str(recipe).endswith("config.yaml"):  # other objects, another folder
            sizes = [(type(one).__name__, len(one)) for one in sets.values() if hasattr(one, "__len__")]
            config = amend(config, {"out": f"{config.out}-{short_hash([[part.digest for part in given], sizes])}"})
        check_launch(config, process_count())
        try:
            training.train(config)
        except Stopped as stop:
            if stop.exit_code == 128 + signal.SIGINT:
                raise KeyboardInterrupt(str(stop)) from None
            raise
    return Run(config.out or "", given)
