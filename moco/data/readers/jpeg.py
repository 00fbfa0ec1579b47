"""JPEG files that a GPU decodes, a batch at a time, to what Pillow would give."""

import io
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from moco.data.readers.sample import Sample, content_of
from moco.data.readers.stored import orientation_of


@cache
def _decoder() -> Callable[..., Any]:
    try:
        from torchcodec.decoders import decode_jpeg
    except (ImportError, OSError, RuntimeError):  # it needs torch 2.11, and torchvision has its own until then
        from torchvision.io import decode_jpeg  # type: ignore[no-redef]
    return decode_jpeg


def decode_batch(files: list[bytes], device: torch.device) -> list[Tensor]:
    """Each (H, W, 3)."""
    sizes = [len(file) for file in files]
    packed = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=device.type == "cuda")  # or each copy would wait
    np.concatenate([np.frombuffer(file, np.uint8) for file in files], out=packed.numpy())
    images = _decoder()(list(packed.split(sizes)), mode="RGB", device=device)
    return [image.permute(1, 2, 0) for image in images]


def whole_file(sample: Sample) -> bytes | None:
    """Its bytes, if it begins and ends as a JPEG does. A GPU would fill in one that is cut short."""
    if isinstance(content := content_of(sample), np.ndarray):
        return None
    with content:
        file = content.read()
    return file if file.startswith(b"\xff\xd8") and file.endswith(b"\xff\xd9") else None


def suits_a_gpu(file: bytes, longest_short_side: float) -> bool:
    """Baseline, in colour, upright, and not so large that the host would decode it at a smaller scale."""
    image = Image.open(io.BytesIO(file), formats=["JPEG"])
    colour = image.mode == "RGB" and image.info.get("adobe_transform", 1) == 1  # stored as YCbCr
    baseline = image.format == "JPEG" and not image.info.get("progressive")
    return colour and baseline and min(image.size) <= longest_short_side and orientation_of(image) == 1


def decoder_trial(device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    coarse, file = np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8), io.BytesIO()
    Image.fromarray(coarse).resize((131, 97), Image.Resampling.BICUBIC).save(file, "JPEG")
    return [decode_batch([file.getvalue()], device)[0].cpu()], [torch.tensor(np.asarray(Image.open(file)))]
