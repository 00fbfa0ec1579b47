"""Backbones: each maps one view of a batch to features (N, F)."""

from typing import Any

import torch
from torch import Tensor, nn

from moco.errors import MocoError
from moco.models.timm_models import timm_model
from moco.models.vit import VITS, moco_v3_vit

Spec = dict[str, Any]  # a source's description of one kind of input; JSON
OWN_BACKBONES = ("convnet16", "convnet1d", "embedding", *VITS)


class Pool(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        # Channels last, so that the gradient comes back in the layout of the convolutions.
        return maps.movedim(1, -1).flatten(1, -2).mean(1)


def convnet(channels: int, conv: Any, norm: Any, kernel: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width, stride in ((16, 1), (32, 2), (64, 2), (128, 2)):
        layers += [conv(channels, width, kernel, stride, kernel // 2, bias=False), norm(width), nn.ReLU(inplace=True)]
        channels = width
    return nn.Sequential(*layers, Pool())


def image_backbone(name: str, spec: Spec, pretrained: bool = False, small_stem: bool = False) -> nn.Module:
    model: nn.Module
    if name == "convnet16":
        model = convnet(spec["channels"], nn.Conv2d, nn.BatchNorm2d, 3)
    elif name in VITS:
        model = moco_v3_vit(name, spec["channels"], spec["size"])
    else:
        model = timm_model(name, spec["channels"], spec["size"], pretrained)
    if small_stem:
        stem = getattr(model, "conv1", None)
        if not isinstance(stem, nn.Conv2d) or not hasattr(model, "maxpool"):
            raise MocoError(f"model.small_stem needs a ResNet with a one-layer stem, which {name} is not.")
        model.conv1, model.maxpool = nn.Conv2d(spec["channels"], stem.out_channels, 3, 1, 1, bias=False), nn.Identity()
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def create_backbone(
    name: str, spec: Spec, pretrained: bool = False, small_stem: bool = False, pooling: str = "auto"
) -> nn.Module:
    """`pooling` is for a description that names none, as in format 1."""
    if pretrained and name in OWN_BACKBONES:
        raise MocoError(f"model.pretrained: {name} has no published weights. For a file, set model.weights.")
    if spec["kind"] == "image":
        return image_backbone(name, spec, pretrained, small_stem)
    if spec["kind"] == "text":
        from moco.models.text import TextBackbone

        modes = ["entities"] if spec["entities"] else spec.get("pooling", ["mean" if pooling == "auto" else pooling])
        return TextBackbone(name, pretrained, modes, spec.get("dense", ()))
    expected = "convnet1d" if spec["kind"] == "series" else "embedding"
    if name != expected:
        raise MocoError(f"model.backbone={name} cannot read this data. Set model.backbone={expected}.")
    if spec["kind"] == "series":
        return convnet(spec["channels"], nn.Conv1d, nn.BatchNorm1d, 7)
    table = nn.Embedding(len(spec["names"]), spec["width"])
    nn.init.normal_(table.weight, std=0.1)
    return table


def blank_input(spec: Spec) -> Tensor:
    """Two samples of the right shape, for a trial forward."""
    if spec["kind"] == "image":
        return torch.zeros(2, spec["channels"], spec["size"], spec["size"])
    if spec["kind"] == "series":
        return torch.zeros(2, spec["channels"], spec["window"])
    return torch.ones(2, 4, 2, dtype=torch.int64) if spec["kind"] == "text" else torch.zeros(2, dtype=torch.int64)


@torch.no_grad()
def feature_width(backbone: nn.Module, spec: Spec) -> int:
    """From a trial forward, since timm's `num_features` can differ from the pooled output."""
    try:
        width = backbone.eval()(blank_input(spec)).shape[1]
    except Exception as error:  # a foreign model can fail in any way
        if spec["kind"] == "text":
            raise MocoError(f"The text model cannot encode a text on its own. Choose another. ({error})") from error
        raise MocoError(f"model.backbone cannot read inputs of this size (see data.size): {error}") from error
    backbone.train()
    return width
