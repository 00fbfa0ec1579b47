"""Backbones: each maps one view of a batch to features (N, F)."""

import math
from collections.abc import Mapping
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moco.config.registry import Part, find, parts
from moco.data.spec import ImageSpec, InputSpec, TextSpec
from moco.errors import MocoError
from moco.models.hub_images import hub_model, hub_preprocessing
from moco.models.text import TextBackbone
from moco.models.timm_models import plain_name, published_settings, timm_model, timm_name
from moco.system.seeding import repeated, seeded


class Pool(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        # Channels last, so that the gradient comes back in the layout of the convolutions.
        return maps.movedim(1, -1).flatten(1, -2).mean(1)


class Flatten(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.movedim(1, -1).flatten(1)  # channels last, which needs no copy


class RowConv(nn.Conv1d):
    """`Conv1d` on an image of one row, since only images have the faster channels-last layout.

    It maps (N, C, T) or (N, C, 1, T) to the latter.
    """

    def forward(self, input: Tensor) -> Tensor:
        row = (input[:, :, None] if input.ndim == 3 else input).contiguous(memory_format=torch.channels_last)
        return F.conv2d(row, self.weight[:, :, None], self.bias, (1, self.stride[0]), (0, int(self.padding[0])))


def convnet(channels: int, conv: Any, norm: Any, kernel: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width, stride in ((16, 1), (32, 2), (64, 2), (128, 2)):
        layers += [conv(channels, width, kernel, stride, kernel // 2, bias=False), norm(width), nn.ReLU(inplace=True)]
        channels = width
    return nn.Sequential(*layers, Pool())


def convnet16(channels: int) -> nn.Module:
    return convnet(channels, nn.Conv2d, nn.BatchNorm2d, 3)


def convnet16_flat(channels: int, size: int) -> nn.Module:
    """A linear layer over the last map takes the place of pooling, so that a feature knows where a stroke is."""
    convolutions = convnet(channels, nn.Conv2d, nn.BatchNorm2d, 3)[:-1]
    return nn.Sequential(
        *convolutions, Flatten(), nn.Linear(128 * math.ceil(size / 8) ** 2, 128, bias=False), nn.BatchNorm1d(128)
    )


def convnet1d(channels: int) -> nn.Module:
    return convnet(channels, RowConv, nn.BatchNorm2d, 7)


def embedding(spec: dict[str, Any]) -> nn.Module:
    table = nn.Embedding(len(spec["names"]), spec["width"])
    nn.init.normal_(table.weight, std=0.1)
    return table


def _plain_layout(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (inputs[0].clone(memory_format=torch.contiguous_format), *inputs[1:])  # one channel counts as both layouts


def _registered(part: Part, spec: InputSpec, options: Mapping[str, Any]) -> nn.Module:
    channels, size, *_ = spec.shape or (None, None)
    offered = SimpleNamespace(name=part.name, channels=channels, size=size, spec=spec.as_dict())
    model = part.load()(**part.arguments(offered, options))
    if not isinstance(model, nn.Module):
        raise MocoError(f"{part} must give a torch.nn.Module; it gave {type(model).__name__}.")
    if part.foreign and not part.traits.channels_last:
        model.register_forward_pre_hook(_plain_layout)
    return model


def _with_small_stem(model: nn.Module, name: str, channels: int) -> None:
    stem = getattr(model, "conv1", None)
    if not isinstance(stem, nn.Conv2d) or not hasattr(model, "maxpool"):
        raise MocoError(f"model.small_stem needs a ResNet with a one-layer stem, which {name} is not.")
    model.conv1, model.maxpool = nn.Conv2d(channels, stem.out_channels, 3, 1, 1, bias=False), nn.Identity()


def _published(name: str, spec: ImageSpec, pretrained: bool) -> nn.Module:
    known = timm_name(name)
    if known:
        return timm_model(known, spec.channels, spec.size, pretrained)
    return hub_model(name, spec, pretrained)


def published_preprocessing(name: str) -> dict[str, Any]:
    """The fields of an `ImageSpec` that an image model's published weights ask for, with the size that they know.

    Where we cannot do what they ask, `differs` has the reason, and the `data.*` settings for the user to choose.
    """
    name = plain_name(name)
    known = timm_name(name)
    if not known:
        return hub_preprocessing(name)
    published = published_settings(known)
    _, height, width = published["input_size"]
    found = {key: published[key] for key in ("mean", "std", "interpolation")}
    found |= {"size": width, "centre_crop": published["crop_pct"], "squash": published["crop_mode"] != "center"}
    if published["crop_mode"] == "border" or published["crop_pct"] > 1 or height != width:
        found["differs"] = "padded or oblong inputs, which moco does not make.", ("centre_crop",)
    return found


def create_backbone(
    name: str,
    spec: InputSpec,
    pretrained: bool = False,
    small_stem: bool = False,
    options: Mapping[str, Any] | None = None,
) -> nn.Module:
    """A registered one with its `options`, or else timm's or Hugging Face's."""
    part, kind = find("model.backbone", name), spec.kind
    if pretrained and part:
        raise MocoError(f"model.pretrained: {name} has no published weights. For a file, set model.weights.")
    if part and part.traits.input in (kind, None) and kind != "text":
        model = _registered(part, spec, options or {})
    elif isinstance(spec, TextSpec) and not part:
        return TextBackbone(name, pretrained, spec.pooling, spec.dense, spec.truncate_dim)
    elif isinstance(spec, ImageSpec) and not part:
        model = _published(plain_name(name), spec, pretrained)
    else:
        fitting = next((one.name for one in parts("model.backbone") if one.traits.input == kind), "a text model's name")
        raise MocoError(f"model.backbone={name} cannot read this data. Set model.backbone={fitting}.")
    if small_stem and isinstance(spec, ImageSpec):
        _with_small_stem(model, name, spec.channels)
    if kind == "image" and (part is None or part.traits.channels_last):
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


def blank_input(spec: InputSpec) -> Tensor:
    """Two samples of the right shape, for a trial forward."""
    if spec.shape:
        return torch.zeros(2, *spec.shape)
    return torch.ones(2, 4, 2, dtype=torch.int64) if spec.kind == "text" else torch.zeros(2, dtype=torch.int64)


@torch.no_grad()
def feature_width(backbone: nn.Module, spec: InputSpec) -> int:
    """From a trial forward, since timm's `num_features` can differ from the pooled output."""
    try:
        width = backbone.eval()(blank_input(spec)).shape[1]
    except Exception as error:  # a foreign model can fail in any way
        if spec.kind == "text":
            raise MocoError(f"The text model cannot encode a text on its own. Choose another. ({error})") from error
        raise MocoError(f"model.backbone cannot read inputs of this size (see data.size): {error}") from error
    backbone.train()
    return width


@torch.no_grad()
def check_foreign(backbone: nn.Module, spec: InputSpec, name: str) -> None:
    """One that draws random numbers in training is marked, and is then seeded for each group as dropout is."""
    inputs = blank_input(spec)
    with seeded(0):
        inputs = torch.randn_like(inputs) if inputs.is_floating_point() else inputs
        features = backbone.eval()(inputs)  # which also gives lazy layers their weights
        before = torch.get_rng_state()
        deepcopy(backbone.train())(inputs)
        if not torch.equal(before, torch.get_rng_state()):
            backbone.draws_at_random = True  # type: ignore[assignment]
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != len(inputs):
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise MocoError(f"{name} must turn {tuple(inputs.shape)} into ({len(inputs)}, features); it gave {found}.")
    repeated(name, lambda: deepcopy(backbone)(inputs))
