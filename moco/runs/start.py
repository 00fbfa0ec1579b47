"""A tower's backbone as a run starts it: from scratch, from published weights, or from `model.weights`."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from moco.config.registry import find
from moco.config.schema import Config, Model
from moco.data.spec import ImageSpec, InputSpec, TextSpec
from moco.errors import MocoError
from moco.models.backbones import check_foreign, create_backbone, published_preprocessing
from moco.models.batchnorm import freeze_statistics
from moco.models.sentence_folder import Layout, read_layout, require_as_library
from moco.models.text import TextBackbone
from moco.models.timm_models import plain_name
from moco.runs import checkpoint
from moco.runs.weights import Weights, load_exactly, read_export, read_weights, stock_model
from moco.system.pretrained import model_file

log = logging.getLogger("moco")
_SAME_NETWORK = {"moco_v3_vit_base": "vit_base_patch16_224"}


def backbone_name(config: Config, inputs: Sequence[InputSpec], side: int) -> str:
    return config.model.text_backbone if side and inputs[side].kind == "text" else config.model.backbone


def _network(name: str) -> str | None:
    """The architecture that a name stands for. None for a hub's or a folder's name, which does not say."""
    name = plain_name(name)
    return None if {":", "/"} & set(name) or Path(name).is_dir() else _SAME_NETWORK.get(name, name.partition(".")[0])


def require_as_trained(weights: Weights, model: Model, spec: InputSpec, origin: Path) -> None:
    """Tensors of the right names and shapes may still belong to another network, or to other inputs."""
    before = weights.spec
    if before and before.kind != spec.kind:
        raise MocoError(f"model.weights: {origin} reads {before.kind} data, and this is {spec.kind} data.")
    if spec.kind == "image" and before:
        name, stem = weights.model.get("backbone", model.backbone), weights.model.get("small_stem", model.small_stem)
        if len({_network(name), _network(model.backbone)} - {None}) > 1:
            raise MocoError(f"{origin} was trained as {name}, not {model.backbone}. Set model.backbone={name}.")
        if stem != model.small_stem:
            raise MocoError(f"{origin} has another first layer. Set model.small_stem={str(stem).lower()}.")
    names, now = getattr(before, "names", None), getattr(spec, "names", None)
    if names and now and names != now and (spec.kind == "id" or sorted(names) == sorted(now)):
        raise MocoError(f"model.weights: {origin} has other ids or channels, or another order: {', '.join(names[:8])}.")


def _patch_side(backbone: nn.Module) -> int:
    """The side of a ViT's patches, if it cuts them without padding. 1 for any other network."""
    embedding = getattr(backbone, "patch_embed", None)
    if hasattr(getattr(backbone, "embeddings", None), "patch_embeddings"):  # as transformers names it
        embedding = backbone.get_submodule("embeddings.patch_embeddings")
    layer = getattr(embedding, "proj", None) or getattr(embedding, "projection", None)
    if not isinstance(layer, nn.Conv2d) or layer.kernel_size != layer.stride or layer.padding != (0, 0):
        return 1
    return 1 if getattr(embedding, "dynamic_img_pad", False) else layer.stride[0]


def _require_whole_patches(backbone: nn.Module, name: str, size: int) -> None:
    patch = _patch_side(backbone)
    if size % patch and (find("model.backbone", name) or size != published_preprocessing(name)["size"]):
        raise MocoError(
            f"model.backbone={name} reads patches of {patch} pixels, and would never see the last {size % patch} rows "
            f"and columns of a view of {size}. Set data.size={size + patch - size % patch}."
        )


def _load_dense(layers: nn.Module, name: str, layout: Layout) -> None:
    for layer, folder in zip(layers.children(), layout.dense):
        if path := model_file(name, f"{folder}/model.safetensors"):
            load_exactly(layer, read_export(path)[0], path)
        elif path := model_file(name, f"{folder}/pytorch_model.bin"):
            load_exactly(layer, checkpoint.read_tensors(path), path)
        else:
            raise MocoError(f"The text model {name} has no weights for its dense layer in {folder}.")


@torch.no_grad()
def _reset_zeroed_batchnorm(backbone: nn.Module) -> None:
    for layer in backbone.modules():
        if isinstance(layer, nn.BatchNorm2d) and layer.affine and not layer.weight.any():
            layer.weight.fill_(1)


def start_backbone(config: Config, inputs: Sequence[InputSpec], side: int, initialise: bool) -> nn.Module:
    """Without `initialise`, only its shape matters: a checkpoint is about to be loaded."""
    model, spec, name = config.model, inputs[side], backbone_name(config, inputs, side)
    warm = Path(model.weights) if initialise and model.weights and side == 0 else None
    pretrained = initialise and not warm and (model.pretrained or (side > 0 and spec.kind == "text"))
    if pretrained and model.small_stem and spec.kind == "image":
        raise MocoError(
            "model.small_stem would replace the first layer of the published weights with a random one. "
            "Set model.small_stem=false (and data.size to enlarge small images), or model.pretrained=false."
        )
    part = find("model.backbone", name)
    backbone = create_backbone(name, spec, pretrained, model.small_stem, config.options(part) if part else None)
    if part and part.foreign:
        check_foreign(backbone, spec, str(part))
    if warm:
        weights = read_weights(warm)
        require_as_trained(weights, model, spec, warm)
        load_exactly(stock_model(backbone), weights.tensors, warm)
    elif initialise and not pretrained and spec.kind == "image":
        if "/" in name:
            log.warning("%s starts from random weights. For its published ones, set model.pretrained=true.", name)
        if not model.zero_gains:
            _reset_zeroed_batchnorm(backbone)
    elif pretrained and isinstance(spec, TextSpec) and isinstance(backbone, TextBackbone):
        layout = read_layout(name)
        if spec.dense:
            _load_dense(backbone.model.after_pooling, name, layout)
        require_as_library(backbone, name, spec, layout)
    if initialise and isinstance(spec, ImageSpec):
        _require_whole_patches(backbone, name, spec.size)
    if model.freeze_statistics and side == 0:
        freeze_statistics(backbone)
    return backbone
