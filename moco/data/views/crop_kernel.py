"""Resized crops of images of any sizes and layouts, in one Triton kernel, with Pillow's antialiasing."""

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from moco.system.device import upload

_PIXELS = 256  # of the output, for each program


@triton.jit
def _weight(distance, BICUBIC: tl.constexpr):  # type: ignore[no-untyped-def]
    x = tl.abs(distance)
    if BICUBIC:
        weight = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, tl.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0.0))
    else:
        weight = tl.maximum(1 - x, 0.0)
    return weight


@triton.jit
def _axis(outputs, length, size, BICUBIC: tl.constexpr):  # type: ignore[no-untyped-def]
    """Each output's centre and first tap, the filter's inverse width, and the number of taps."""
    scale = length.to(tl.float32) / size
    reach = tl.maximum(scale, 1.0) * (2 if BICUBIC else 1)
    centre = (outputs + 0.5) * scale - 0.5
    return centre, tl.ceil(centre - reach).to(tl.int32), 1 / tl.maximum(scale, 1.0), (2 * reach).to(tl.int32) + 1


@triton.jit
def crop_kernel(table, crops, size, CHANNELS: tl.constexpr, BICUBIC: tl.constexpr, PIXELS: tl.constexpr):  # type: ignore[no-untyped-def]
    """A row of `table`: the address of the box's corner, three strides, the box's height and width, and a flip."""
    row = table + tl.program_id(0) * 7
    corner = tl.load(row).to(tl.pointer_type(tl.uint8))
    down, across, deep = tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
    height, width = tl.load(row + 4).to(tl.int32), tl.load(row + 5).to(tl.int32)
    pixels, bands = tl.program_id(1) * PIXELS + tl.arange(0, PIXELS), tl.arange(0, 4)
    real = (pixels < size * size)[:, None] & (bands < CHANNELS)[None, :]
    columns = tl.where(tl.load(row + 6) > 0, size - 1 - pixels % size, pixels % size)
    y, top, y_inverse, y_taps = _axis(pixels // size, height, size, BICUBIC)
    x, left, x_inverse, x_taps = _axis(columns, width, size, BICUBIC)
    sums, mass = tl.zeros([PIXELS, 4], tl.float32), tl.zeros([PIXELS], tl.float32)
    for i in range(y_taps):
        vertical = tl.where((top + i >= 0) & (top + i < height), _weight((top + i - y) * y_inverse, BICUBIC), 0.0)
        for j in range(x_taps):
            inside = (left + j >= 0) & (left + j < width)
            weight = tl.where(inside, vertical * _weight((left + j - x) * x_inverse, BICUBIC), 0.0)
            places = ((top + i) * down + (left + j) * across)[:, None] + bands[None, :] * deep
            values = tl.load(corner + places, mask=real & (weight != 0)[:, None], other=0)
            sums += weight[:, None] * values.to(tl.float32)
            mass += weight
    levels = tl.minimum(tl.maximum(sums / mass[:, None] + 0.5, 0.0), 255.0).to(tl.uint8)
    places = (tl.program_id(0).to(tl.int64) * size * size + pixels)[:, None] * CHANNELS + bands[None, :]
    tl.store(crops + places, levels, mask=real)


def layouts(images: list[Tensor]) -> np.ndarray:
    """For images (H, W, C) of bytes: height, width, address and three strides."""
    return np.array([(*image.shape[:2], image.data_ptr(), *image.stride()) for image in images], np.int64)


def resized_crops(images: np.ndarray, boxes: np.ndarray, crops: Tensor, mode: str) -> None:
    """Into `crops` (N, size, size, C). `images` are N `layouts`, and `boxes` are as `draw_boxes` gives them."""
    boxes, (count, size, _, channels) = boxes.astype(np.int64), crops.shape
    corners = images[:, 2] + (boxes[:, :2] * images[:, 3:5]).sum(1)
    table = upload(np.column_stack([corners, images[:, 3:], boxes[:, 2:]]), crops.device)
    crop_kernel[count, triton.cdiv(size * size, _PIXELS)](table, crops, size, channels, mode == "bicubic", _PIXELS)


def kernel_trial(device: torch.device, channels: int, mode: str, size: int) -> tuple[list[Tensor], list[Tensor]]:
    """A shrunk crop of interleaved bands and an enlarged, flipped one of planes: by the kernel, and by torch."""
    planes = torch.randint(256, (channels, 3 * size, 2 * size), generator=torch.Generator().manual_seed(0)).byte()
    images = [planes.permute(1, 2, 0).contiguous().to(device), planes.to(device).permute(1, 2, 0)]
    boxes = np.array([[1, 2, 3 * size - 1, size + 3, 0], [size, 0, size - 3, size // 2, 1]])
    crops = torch.empty(2, size, size, channels, dtype=torch.uint8, device=device)
    resized_crops(layouts(images), boxes, crops, mode)
    expected = []
    for top, left, height, width, flip in boxes:
        part = planes[None, :, top : top + height, left : left + width].double()
        exact = F.interpolate(part, size, mode=mode, antialias=True)[0].permute(1, 2, 0).clamp(0, 255)
        expected.append(exact.flip(1) if flip else exact)
    return list(crops.cpu()), expected
