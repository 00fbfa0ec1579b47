"""Draws each sample's augmentation on the host and applies it to the batch on the device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moco.config.schema import Augment
from moco.data.draws import hashed, uniform
from moco.data.spec import ImageSpec
from moco.data.views import ops
from moco.system.device import copy_by_kernel, on_gpu_path

Steps = list[tuple[Any, np.ndarray]]  # operations in order, each with a parameter row for every sample
ASPECT = 4 / 3
_ATTEMPTS = 10
_CPU_CHUNK = 1 << 19  # elements worked on at once, so that they stay in the cache


def _extents(augment: Augment) -> tuple[float, float]:
    """The greatest height over width of a crop, and the greatest width over height."""
    return (1 / min(augment.aspect), max(augment.aspect)) if augment.aspect else (ASPECT, ASPECT)


def stretch(augment: Augment) -> float:
    """A crop's short side is at least the image's times sqrt(`augment.crop` / this)."""
    return max(_extents(augment)) / min(1, *_extents(augment))


def _first_fit(draws: np.ndarray, whole: Any, height: Any, width: Any, augment: Augment) -> tuple[np.ndarray, ...]:
    """Whether any attempt at a share of the area `whole` fits the image, and the height and width of the first."""
    area = whole * (augment.crop + (1 - augment.crop) * draws[:, :_ATTEMPTS].T)  # (attempts, N)
    tallest, widest = _extents(augment)
    middle = math.sqrt(widest / tallest)
    ratio = middle * (widest / middle) ** (2 * draws[:, _ATTEMPTS:-3].T - 1)
    heights, widths = np.round(np.sqrt(area / ratio)), np.round(np.sqrt(area * ratio))
    fits = (heights >= 1) & (heights <= height) & (widths >= 1) & (widths <= width)
    first = fits.argmax(0), np.arange(len(draws))
    return fits.any(0), heights[first], widths[first]


def draw_boxes(seeds: np.ndarray, height: Any, width: Any, augment: Augment, anywhere: bool = False) -> np.ndarray:
    """(N, 5): top, left, height, width and flip, distributed as torchvision's RandomResizedCrop.

    The images' height and width are numbers or (N,). Where no attempt fits, as often in a long image, torchvision takes
    the largest box at the centre. `anywhere` takes a share of the largest box instead, at any place.
    """
    draws = uniform(seeds, 2 * _ATTEMPTS + 3)
    found, tall, wide = _first_fit(draws, height * width, height, width, augment)
    if not found.all():
        tallest, widest = _extents(augment)
        highest, broadest = np.round(width * tallest).clip(1, height), np.round(height * widest).clip(1, width)
        tall, wide = np.where(found, tall, highest), np.where(found, wide, broadest)
        if anywhere:
            again = uniform(hashed(seeds, 2), draws.shape[1])
            fits, *smaller = _first_fit(again, highest * broadest, height, width, augment)
            tall, wide = np.where(fits & ~found & (highest * broadest < height * width), smaller, [tall, wide])
    top = np.where(found | anywhere, np.floor(draws[:, -3] * (height - tall + 1)), (height - tall) // 2)
    left = np.where(found | anywhere, np.floor(draws[:, -2] * (width - wide + 1)), (width - wide) // 2)
    return np.stack([top, left, tall, wide, draws[:, -1] < augment.flip], 1).astype(np.float32)


def centre_window(height: int, width: int, spec: ImageSpec) -> tuple[list[int], list[int]]:
    """For evaluation: the shape to resize to, and the view's top left corner in it."""
    short = math.floor(spec.size / spec.centre_crop)
    shape = [short if spec.squash else short * side // min(height, width) for side in (height, width)]
    rounded = math.floor if spec.floor_margin else round
    return shape, [rounded((side - spec.size) / 2) for side in shape]


def needing_rgb(augment: Augment) -> str:
    """The augmentations in use that are left out where the bands are not RGB."""
    used = {
        "saturation": augment.jitter * augment.saturation,
        "hue": augment.jitter * augment.hue,
        "grey": augment.grey,
    }
    return ", ".join(f"augment.{name}" for name in used if used[name] and augment.views == "standard")


def draw_turns(seeds: np.ndarray, augment: Augment) -> Steps:
    """A quarter turn anticlockwise is a transposition and a flip down; three are one and a flip across."""
    if not (augment.flip_vertical or augment.turn):
        return []
    draws = uniform(hashed(seeds, 3), 3)
    quarters = np.floor(4 * draws[:, 1]) * (draws[:, 0] < augment.turn)
    down = np.isin(quarters, (1, 2)) ^ (draws[:, 2] < augment.flip_vertical)
    return [(ops.orient, np.stack([quarters % 2, down, quarters >= 2], 1))]


def warp_matrices(angle: np.ndarray, shift: np.ndarray, scale: np.ndarray, shear: np.ndarray) -> np.ndarray:
    """(N, 6) for `ops.warp`: the inverse of a shear, a scaling, a rotation and then a `shift` (N, 2), in sides."""
    cos, sin, slant = np.cos(angle), np.sin(angle), np.tan(shear)
    inverse = np.stack([cos - slant * sin, sin + slant * cos, -sin, cos], 1).reshape(-1, 2, 2) / scale[:, None, None]
    return np.concatenate([inverse, -2 * inverse @ shift[..., None]], 2).reshape(-1, 6)


def draw_warps(seeds: np.ndarray, augment: Augment) -> Steps:
    """Distributed as torchvision's RandomAffine, except that shifts are not rounded to pixels."""
    limits = [math.radians(augment.degrees), *[augment.translate] * 2, augment.zoom, math.radians(augment.shear)]
    if not any(limits):
        return []
    draws = (2 * uniform(hashed(seeds, 4), 5) - 1) * limits
    return [(ops.warp, warp_matrices(draws[:, 0], draws[:, 1:3], 1 + draws[:, 3], draws[:, 4]))]


def draw_colours(seeds: np.ndarray, augment: Augment, view: int, channels: int, size: int) -> Steps:
    draws, strength = uniform(hashed(seeds, 1), 13), augment.strength[view]
    if not strength:
        return []
    draws[:, [0, 9, 10, 12]] /= strength  # those that are compared with a chance
    steps = _jitter(draws[:, :9], augment, channels)
    if augment.grey and channels == 3:
        grey = draws[:, 9] < augment.grey
        steps.insert(0 if augment.grey_first else len(steps), (ops.blend, np.stack([~grey, grey, 0 * grey], 1)))
    if chance := augment.blur if view == 0 or augment.blur_second is None else augment.blur_second:
        reach = min(6, max(1, size // 20))  # a tenth of the side in all; 6 is three of the largest σ
        sigma = np.where(draws[:, 10] < chance, 0.1 + 1.9 * draws[:, 11], 1e-3)
        kernels = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma[:, None]) ** 2)
        steps.append((ops.blur, np.where(kernels > 1e-9, kernels, 0) / kernels.sum(1, keepdims=True)))
    if augment.solarise and view == 1:
        steps.append((ops.solarise, draws[:, 12] < augment.solarise))
    return steps


def _jitter(draws: np.ndarray, augment: Augment, channels: int) -> Steps:
    """Brightness, contrast, saturation and hue in each sample's own order.

    The first three are all blends. Hue, the costly one, runs once for the batch: each sample's blends are placed
    before or after it, and its other turns are the identity.
    """
    strengths = np.array([augment.brightness, augment.contrast, augment.saturation * (channels == 3)])
    used, count = np.flatnonzero(strengths), len(draws)
    if not augment.jitter:
        return []
    on = draws[:, 0] < augment.jitter
    low = np.maximum(0, 1 - strengths)
    factor = np.where(on[:, None], low + (1 + strengths - low) * draws[:, 1:4], 1)
    blends = np.stack([factor, (1 - factor) * [0, 0, 1], (1 - factor) * [0, 1, 0]], 2)  # (N, operation, weights)
    order = used[np.argsort(draws[:, 5 + used], 1)]
    rounds = [(blends[np.arange(count), turn], draws[np.arange(count), 5 + turn] < draws[:, 8]) for turn in order.T]
    if not (augment.hue and channels == 3):
        return [(ops.blend, weights) for weights, _ in rounds]
    return [
        *((ops.blend, np.where(early[:, None], weights, [1, 0, 0])) for weights, early in rounds),
        (ops.shift_hue, on * augment.hue * (2 * draws[:, 4] - 1)),
        *((ops.blend, np.where(early[:, None], [1, 0, 0], weights)) for weights, early in rounds),
    ]


class Augmenter:
    """Turns pixels of 0 to 255 into normalised, channels-last views: `draw` on the host, then `apply` on the device."""

    def __init__(self, augment: Augment, spec: ImageSpec, device: torch.device) -> None:
        self.augment, self.size, self.channels, self.device = augment, spec.size, spec.channels, device
        self.spec = spec
        mean, std = (torch.tensor(values, device=device)[:, None, None] for values in (spec.mean, spec.std))
        self._scale, self._offset = 1 / std, -mean / std
        one = [self._steps(hashed(0), view) for view in (0, 1)]
        self._operations = [[operation for operation, _ in steps] for steps in one]
        self._widths = [[values.size for _, values in steps] for steps in one]

    def _steps(self, seeds: np.ndarray, view: int) -> Steps:
        geometry = draw_turns(seeds, self.augment) + draw_warps(seeds, self.augment)
        return geometry + draw_colours(seeds, self.augment, view, self.channels, self.size)

    def _crops(self, shape: Sequence[int]) -> bool:
        """Whether a crop of images of this shape can change them."""
        augment = self.augment
        return tuple(shape) != (self.size, self.size) or augment.crop < 1 or bool(augment.flip or augment.aspect)

    def draw(self, seeds: np.ndarray, view: int, shape: Sequence[int] | None = None) -> np.ndarray:
        """A row of parameters for each seed. With the images' (height, width), it ends in a crop's."""
        columns = [values for _, values in self._steps(seeds, view)]
        boxes = np.empty((len(seeds), 0))
        if shape and self._crops(shape):
            boxes = draw_boxes(seeds, shape[0], shape[1], self.augment, self.spec.crops == "anywhere")
        return np.column_stack([*columns, boxes]).astype(np.float32)

    def steps(self, table: Tensor, view: int) -> list[tuple[Any, Tensor]]:
        """The operations after the crop, each with its columns of a table that has no others."""
        return list(zip(self._operations[view], table.split(self._widths[view], 1))) if self._widths[view] else []

    def _transform(self, images: Tensor, table: Tensor, view: int) -> Tensor:
        widths = self._widths[view]
        *parameters, boxes = table[..., None, None].split([*widths, table.shape[1] - sum(widths)], 1)
        views = images / 255
        if boxes.shape[1]:
            views = ops.resized_crop(views, boxes, self.size)
        for operation, values in zip(self._operations[view], parameters):
            views = operation(views, values)
        return self.normalise(views)

    def normalise(self, views: Tensor) -> Tensor:
        return views.mul_(self._scale).add_(self._offset)

    def apply(self, images: Tensor, table: Tensor, view: int) -> Tensor:
        shape = (self.channels, self.size, self.size)
        views = torch.empty(len(images), *shape, device=self.device, memory_format=torch.channels_last)
        if on_gpu_path(self.device):
            return copy_by_kernel(views, self._transform(images, table, view))
        each = max(1, _CPU_CHUNK // math.prod(shape))
        for part, some, rows in zip(views.split(each), images.split(each), table.split(each)):
            part.copy_(self._transform(some, rows, view))
        return views

    def plain(self, images: Tensor, cropped: bool = False) -> Tensor:
        """The view for evaluation: resized, cut to its centre unless `cropped` already, and normalised."""
        views, size, mode = images / 255, self.size, self.spec.interpolation
        shape, (top, left) = [size, size], (0, 0)
        if self.spec.rounded_centre and not cropped:
            shape, (top, left) = centre_window(images.shape[2], images.shape[3], self.spec)
        if list(views.shape[2:]) != shape:
            views = torch.nn.functional.interpolate(views, shape, mode=mode, antialias=True)
            views = views.clamp_(0, 1) if mode == "bicubic" else views
        views = views[..., top : top + size, left : left + size]
        return self.normalise(views).contiguous(memory_format=torch.channels_last)
