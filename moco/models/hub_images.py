"""Image models in the format of transformers, such as facebook/dinov2-small."""

import inspect
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from moco.errors import MocoError
from moco.system.pretrained import from_pretrained, loading, model_json, whole_model

_RESAMPLING = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


def hub_preprocessing(name: str) -> dict[str, Any]:
    """Its image processor's settings, under the names of `data.*`. Moments that it does not state are None."""
    stated = model_json(name, "preprocessor_config.json") or {}
    with loading(name, "image"):
        size, crop = stated.get("size"), stated.get("crop_size") if stated.get("do_center_crop") else None
        share = stated.get("crop_pct") or (_side(crop) / _side(size) if crop and size else None)
        normalised = stated.get("do_normalize", True)
        return {
            "size": _side(crop or size or 224),
            "mean": _numbers(stated.get("image_mean")) if normalised else [0.0] * 3,
            "std": _numbers(stated.get("image_std")) if normalised else [1.0] * 3,
            "interpolation": _RESAMPLING.get(stated.get("resample", 2), "bicubic"),
            "centre_crop": min(1.0, share or 1.0),
            "squash": "height" in size if isinstance(size, dict) else not share,
        }


def _numbers(values: Any) -> list[float] | None:
    return None if values is None else np.asarray_chkfinite(values, float).reshape(-1).tolist()


def _side(size: int | dict[str, int]) -> int:
    return size.get("shortest_edge") or size["height"] if isinstance(size, dict) else size


def _inputs(options: dict[str, bool], model: Any, given: tuple[Tensor], named: dict[str, Any]) -> Any:
    return (given[0].expand(-1, model.config.num_channels, -1, -1),), named | options


def _features(model: nn.Module, given: Any, output: Any) -> Tensor:
    if (pooled := getattr(output, "pooler_output", None)) is not None:
        return pooled.flatten(1)
    states = output.last_hidden_state  # maps (N, F, H, W) or tokens (N, L, F)
    if states.ndim == 4:
        return states.mean((2, 3))
    return states[:, 0] if hasattr(getattr(model, "embeddings", None), "cls_token") else states.mean(1)


def hub_model(name: str, channels: int, pretrained: bool) -> nn.Module:
    """The stock model, hooked to map images to features: its pooled output, or else its class token or its mean."""
    settings = from_pretrained("AutoConfig", name, "image")
    import transformers

    own = getattr(settings, "vision_config", settings)  # of CLIP and its kin, the image tower
    decodes = getattr(own, "is_encoder_decoder", False)
    if decodes or not hasattr(own, "num_channels") or type(own) not in transformers.MODEL_MAPPING:
        raise MocoError(f"model.backbone={name} is a {settings.model_type} model, which is no image backbone.")
    if channels not in (1, own.num_channels):
        raise MocoError(f"model.backbone={name} reads {own.num_channels} bands, not {channels}. timm's read any.")
    if getattr(own, "mask_ratio", 0):  # a masked autoencoder would see a quarter of each image
        own.mask_ratio = 0.0
    model = whole_model("AutoModel", name, own, pretrained, "image")
    if own.model_type in ("vit", "deit"):  # their pooler is a layer that published weights leave untrained
        model.pooler = None
    # Most ViTs resize their position table only when asked to.
    options = {key: True for key in inspect.signature(model.forward).parameters if key == "interpolate_pos_encoding"}
    model.register_forward_pre_hook(partial(_inputs, options), with_kwargs=True)
    model.register_forward_hook(_features)
    return model
