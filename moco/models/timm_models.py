"""timm's models, from its registry, a hub or a folder."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from moco.errors import MocoError, suggestion
from moco.models.vit import VITS
from moco.system.pretrained import model_json

_SOURCES = ("hf-hub:", "local-dir:")


def plain_name(name: str) -> str:
    """Without what people copy with it: the hub's address, and `timm/` before a name that timm itself knows."""
    import timm

    name = re.sub(r"^https?://(huggingface|hf)\.co/([^/]+/[^/?#]+).*", r"\2", name.replace("hf_hub:", "hf-hub:"))
    bare = name.removeprefix("timm/")
    return bare if bare != name and bare in timm.list_pretrained() else name


def timm_name(name: str) -> str | None:
    """What timm calls the model of this plain name. None: it is in the format of transformers."""
    import timm

    folder = Path(name, "config.json").is_file()
    if name.startswith(_SOURCES) or ("/" not in name and (timm.is_model(name) or not folder)):
        return name
    about = model_json(name, "config.json", "image")
    if not isinstance(about, dict):
        hint = suggestion(name, [f"timm/{known}" for known in timm.list_pretrained() if name.startswith("timm/")])
        raise MocoError(f"model.backbone={name} is neither a folder with a config.json nor a model on the hub.{hint}")
    return _SOURCES[folder] + name if "architecture" in about else None


@contextmanager
def _loading(name: str) -> Iterator[None]:
    import timm

    if not name.startswith(_SOURCES) and not timm.is_model(name):
        known = ["convnet16", *VITS, *timm.list_models()]
        raise MocoError(f"model.backbone={name} is neither convnet16 nor a timm model.{suggestion(name, known)}")
    try:
        yield
    except Exception as error:
        raise MocoError(f"model.backbone={name} could not be loaded: {' '.join(str(error).split()):.500}") from error


def published_settings(name: str) -> dict[str, Any]:
    """timm's `pretrained_cfg` for these weights, without fetching them."""
    import timm
    from timm.models._hub import load_model_config_from_hf, load_model_config_from_path

    with _loading(name):
        if not name.startswith(_SOURCES):
            return (timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()).to_dict()
        source, _, place = name.partition(":")
        own, architecture, _ = (load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path)(place)
        stock = timm.get_pretrained_cfg(architecture)
        return timm.models.PretrainedCfg(fixed_input_size=bool(stock and stock.fixed_input_size)).to_dict() | own


def _published_tensors(name: str, options: dict[str, Any]) -> dict[str, torch.Tensor]:
    """timm passes over missing tensors whenever it is asked for another classifier than the weights have."""
    import timm

    with torch.random.fork_rng(devices=[]):
        try:
            return timm.create_model(name, pretrained=True, **options).state_dict()
        except RuntimeError:  # they may have been saved without the classifier that their settings name
            headless = {"num_classes": 0, "pretrained_cfg_overlay": {"num_classes": 0}}
            return timm.create_model(name, pretrained=True, **headless, **options).state_dict()


def timm_model(name: str, channels: int, size: int, pretrained: bool) -> nn.Module:
    import timm

    options = {"in_chans": channels} | ({"img_size": size} if published_settings(name)["fixed_input_size"] else {})
    with _loading(name):
        model = timm.create_model(name, num_classes=0, **options)
        if pretrained:
            published = _published_tensors(name, options)
            model.load_state_dict({key: published[key] for key in model.state_dict()})
        return model
