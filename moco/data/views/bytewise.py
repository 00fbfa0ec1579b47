"""The operations of `ops` for a CPU: on one image (H, W, C) of bytes, so that each costs only those that it drew."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moco.data.views import ops
from moco.data.views.augment import Augmenter

_LUMINANCE = np.array([0.2989, 0.587, 0.114])
_FAINT = 1 / 1024  # a tap that moves no pixel by a quarter of a level
_SOLARISED = np.minimum(np.arange(256), 255 - np.arange(256)).astype(np.uint8)


def resized_crop(image: np.ndarray, box: np.ndarray, mode: str, out: np.ndarray) -> None:
    """With Pillow's antialiasing, which OpenCV lacks and torch does several times faster."""
    top, left, height, width, flip = map(int, box)
    crop = torch.from_numpy(image[None, top : top + height, left : left + width].copy()).permute(0, 3, 1, 2)
    resized = F.interpolate(crop, out.shape[:2], mode=mode, antialias=True).numpy()[0].transpose(1, 2, 0)
    out[:] = cv2.flip(resized, 1).reshape(out.shape) if flip else resized


def orient(image: np.ndarray, chosen: list[float]) -> np.ndarray:
    transposed, down, across = chosen
    image = cv2.transpose(image) if transposed else image
    return cv2.flip(image, -1 if down and across else int(across)) if down or across else image


def warp(image: np.ndarray, matrix: list[float]) -> np.ndarray:
    side, in_pixels = len(image), np.reshape(matrix, (2, 3))
    in_pixels[:, 2] = in_pixels[:, 2] * side / 2 + (1 - in_pixels[:, :2].sum(1)) * (side - 1) / 2
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, in_pixels, (side, side), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def blend(image: np.ndarray, weights: list[float]) -> np.ndarray:
    own, greyed, flat = weights
    if (own, greyed, flat) == (1, 0, 0):
        return image
    coloured = image.shape[2:] == (3,)
    offset = flat and flat * float(_LUMINANCE @ cv2.mean(image)[:3] if coloured else cv2.mean(image)[0])
    if coloured and greyed:
        return cv2.transform(image, np.column_stack([own * np.eye(3) + greyed * _LUMINANCE, np.full(3, offset)]))
    return cv2.addWeighted(image, own + greyed, image, 0, offset)


def shift_hue(image: np.ndarray, turns: list[float]) -> np.ndarray:
    if not turns[0]:
        return image
    # In bytes, one step of hue would be up to six levels.
    hsv: np.ndarray = cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2HSV)
    hsv[..., 0] += 360 * (turns[0] - math.floor(turns[0]))
    return cv2.convertScaleAbs(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))


def blur(image: np.ndarray, kernel: list[float]) -> np.ndarray:
    taps = np.array([tap for tap in kernel if tap > _FAINT], np.float32)
    taps /= taps.sum()
    return cv2.sepFilter2D(image, -1, taps, taps, borderType=cv2.BORDER_REFLECT_101) if len(taps) > 1 else image


def solarise(image: np.ndarray, chosen: list[float]) -> np.ndarray:
    return cv2.LUT(image, _SOLARISED) if chosen[0] else image


_FOR: dict[Any, Callable[[np.ndarray, list[float]], np.ndarray]] = {
    ops.orient: orient,
    ops.warp: warp,
    ops.blend: blend,
    ops.shift_hue: shift_hue,
    ops.blur: blur,
    ops.solarise: solarise,
}


@cache
def _threads(count: int) -> ThreadPoolExecutor:
    """Not those that decode, where a step would queue behind later batches."""
    return ThreadPoolExecutor(count, "colour")


def apply(augmenter: Augmenter, crops: Tensor, table: Tensor, view: int) -> Tensor:
    """`Augmenter.apply` for crops (N, size, size, C) of bytes, rounded to bytes after each operation."""
    steps = [(_FOR[operation], values.flatten(1).tolist()) for operation, values in augmenter.steps(table, view)]
    views, size = torch.empty(crops.shape), augmenter.size
    images, lines = crops.numpy(), views.numpy().reshape(len(crops), size, -1)
    mean, std = (np.tile(np.array(values, np.float32), size) for values in (augmenter.spec.mean, augmenter.spec.std))
    scale, offset = 1 / (255 * std), -mean / std

    def finish(rows: np.ndarray) -> None:
        for row in rows.tolist():
            image = images[row]
            for operation, values in steps:
                image = operation(image, values[row])
            np.multiply(image.reshape(size, -1), scale, lines[row])
            lines[row] += offset

    count = torch.get_num_threads()
    list(_threads(count).map(finish, np.array_split(np.arange(len(crops)), count)))
    return views.permute(0, 3, 1, 2)
