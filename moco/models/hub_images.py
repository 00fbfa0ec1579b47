"""Image models in the format of transformers, such as facebook/dinov2-small."""

import inspect
import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from moco.config.schema import Augment
from moco.data.spec import ImageSpec
from moco.data.views.augment import Augmenter
from moco.errors import MocoError, first_line
from moco.system.pretrained import from_pretrained, model_json, silenced, whole_model

_HEIGHT, _WIDTH = 300, 430  # of the images that a processor is tried on
_TOLERANCE = 0.01  # the mean difference from its output, where black is 0 and white is 1


def _processed(processor: Any, pixels: np.ndarray) -> np.ndarray:
    """From (H, W, 3), or anything that broadcasts to it, to the model's input (3, h, w)."""
    image = Image.fromarray(np.broadcast_to(pixels, (_HEIGHT, _WIDTH, 3)).round().astype(np.uint8))
    return processor(image, return_tensors="pt")["pixel_values"][0].double().numpy()


def _measured_colours(processor: Any) -> dict[str, Any]:
    """From what becomes of black, white and red."""
    outputs = (_processed(processor, np.array(colour)) for colour in (0, 255, [255, 0, 0]))
    black, white, red = (np.median(output, (1, 2)) for output in outputs)
    bgr = bool(np.abs(red - black).argmax() == 2)
    order = slice(None, None, -1 if bgr else 1)
    mean, std = (values[order].round(6) + 0.0 for values in (black / (black - white), 1 / (white - black)))
    return {"mean": mean.tolist(), "std": std.tolist(), "bgr": bgr}


def _as_levels(output: np.ndarray, colours: dict[str, Any]) -> np.ndarray:
    """A processor's output back in RGB, from 0 to 1."""
    mean, std = (np.reshape(colours[key], (3, 1, 1)) for key in ("mean", "std"))
    return (output[::-1] if colours["bgr"] else output) * std + mean


def _measured_crop(processor: Any, colours: dict[str, Any]) -> dict[str, Any]:
    """The slopes of a ramp down and a ramp across show the shape that the image had before it was cropped."""
    ramps = np.stack([*(255 * np.indices((_HEIGHT, _WIDTH)) / [[[_HEIGHT]], [[_WIDTH]]]), np.zeros((_HEIGHT, _WIDTH))])
    down, across, _ = _as_levels(_processed(processor, ramps.transpose(1, 2, 0)), colours)
    if down.shape == (_HEIGHT, _WIDTH):  # it does not resize
        return {"size": 224, "centre_crop": 1.0, "squash": True}
    size = len(down)
    profiles = down.mean(1)[2:-2], across.mean(0)[2:-2]  # resizing bends their ends
    height, width = (1 / np.polyfit(np.arange(len(profile)), profile, 1)[0] for profile in profiles)
    short = max(size, round(height))
    shares = getattr(processor, "crop_pct", None) or 1.0, size / short, size / (short + 0.5)
    share = next(share for share in shares if math.floor(size / share) == short)
    return {"size": size, "centre_crop": share, "squash": bool(width < 1.1 * height), "floor_margin": True}


def _agrees(processor: Any, found: dict[str, Any]) -> bool:
    """Whether our view of a random image is the processor's. It is smooth, so that the filter matters little."""
    coarse = Image.fromarray(np.random.default_rng(0).integers(32, 224, (6, 8, 3), np.uint8))
    pixels = np.array(coarse.resize((_WIDTH, _HEIGHT), Image.Resampling.BICUBIC))
    theirs = _as_levels(_processed(processor, pixels), found)
    if theirs.shape[1:] == pixels.shape[:2]:
        return np.abs(theirs - pixels.transpose(2, 0, 1) / 255).mean() < _TOLERANCE
    spec = replace(ImageSpec(channels=3, **found), mean=[0.0], std=[1.0])
    ours = Augmenter(Augment(), spec, torch.device("cpu")).plain(torch.from_numpy(pixels).permute(2, 0, 1)[None])[0]
    return ours.shape == theirs.shape and np.abs(ours.numpy() - theirs).mean() < _TOLERANCE


def _measured(processor: Any, bands: int) -> dict[str, Any]:
    own_bands = bands != 3 and getattr(processor, "do_normalize", False)
    if own_bands:  # the images that it is tried on are RGB
        processor.do_normalize = False
    colours = _measured_colours(processor)
    found = colours | _measured_crop(processor, colours)
    if _agrees(processor, found):
        found["interpolation"] = Image.Resampling(getattr(processor, "resample", 2)).name.lower()
    else:
        reason = "an image processor that does more than resize, crop a square and normalise."
        found = colours | {"size": found["size"], "differs": (reason, ("centre_crop",))}
    if own_bands:
        found["mean"] = (colours["mean"][0] + colours["std"][0] * np.ravel(processor.image_mean)).tolist()
        found["std"] = (colours["std"][0] * np.ravel(processor.image_std)).tolist()
    return found


def _vision_settings(name: str) -> Any:
    settings = from_pretrained("AutoConfig", name, "image")
    import transformers

    own = getattr(settings, "vision_config", settings)  # of CLIP and its kin, the image tower
    decodes = getattr(own, "is_encoder_decoder", False)
    if decodes or not hasattr(own, "num_channels") or type(own) not in transformers.MODEL_MAPPING:
        raise MocoError(f"model.backbone={name} is a {settings.model_type} model, which is no image backbone.")
    return own


def hub_preprocessing(name: str) -> dict[str, Any]:
    """What the model's own image processor does, as `published_preprocessing` gives it.

    It is measured on a few images: the same settings mean different things to different classes of processor.
    """
    bands = _vision_settings(name).num_channels
    if not any(model_json(name, f"{kind}_config.json", "image") for kind in ("preprocessor", "processor")):
        return {"size": 224, "interpolation": "bilinear", "centre_crop": 1.0, "squash": True}
    try:
        with silenced(name) as transformers, np.errstate(divide="raise", invalid="raise"):
            return _measured(transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False), bands)
    except Exception as error:  # its settings can be damaged in any way
        reason = f"an image processor that cannot be run ({first_line(error):.120})."
        return {"size": 224, "differs": (reason, ("mean", "std", "centre_crop"))}


def _inputs(bgr: bool, options: dict[str, bool], model: Any, given: tuple[Tensor], named: dict[str, Any]) -> Any:
    images = given[0].flip(1) if bgr else given[0]
    return (images.expand(-1, model.config.num_channels, -1, -1),), named | options


def _features(model: nn.Module, given: Any, output: Any) -> Tensor:
    if (pooled := getattr(output, "pooler_output", None)) is not None:
        return pooled.flatten(1)
    states = output.last_hidden_state  # maps (N, F, H, W) or tokens (N, L, F)
    if states.ndim == 4:
        return states.mean((2, 3))
    return states[:, 0] if hasattr(getattr(model, "embeddings", None), "cls_token") else states.mean(1)


def hub_model(name: str, spec: ImageSpec, pretrained: bool) -> nn.Module:
    """The stock model, hooked to map images to features: its pooled output, or else its class token or its mean."""
    own, channels = _vision_settings(name), spec.channels
    if channels not in (1, own.num_channels):
        raise MocoError(f"model.backbone={name} reads {own.num_channels} bands, not {channels}. timm's read any.")
    if getattr(own, "mask_ratio", 0):  # a masked autoencoder would see a quarter of each image
        own.mask_ratio = 0.0
    no_pooler = own.model_type in ("vit", "deit")  # theirs is a layer that published weights leave untrained
    model = whole_model("AutoModel", name, own, pretrained, "image", "pooler." if no_pooler else "pooler.layernorm.")
    if no_pooler:
        model.pooler = None
    # Most ViTs resize their position table only when asked to.
    options = {key: True for key in inspect.signature(model.forward).parameters if key == "interpolate_pos_encoding"}
    model.register_forward_pre_hook(partial(_inputs, spec.bgr, options), with_kwargs=True)
    model.register_forward_hook(_features)
    return model
