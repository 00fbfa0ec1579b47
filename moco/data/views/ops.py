"""Image operations on a batch (N, C, H, W) of floats in [0, 1], with a separate parameter for each sample."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _each(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def _resampling(start: Tensor, length: Tensor, source: int, size: int, flip: Tensor) -> Tensor:
    """(N, 2, size, source) weights of a triangle filter over [start, start + length), widened when shrinking.

    The arguments are (N, 2, 1, 1): down and across.
    """
    outputs = torch.arange(0.5, size, device=start.device)[:, None]
    outputs = torch.where(flip > 0, size - outputs, outputs)
    pixels = torch.arange(0.5, source, device=start.device) - start  # centres, from the edge of the box
    pixels = pixels.masked_fill((pixels < 0) | (pixels > length), 1e9)
    scale = length / size
    inverse = 1 / scale.clamp_min(1)
    weights = (pixels * inverse - outputs * (scale * inverse)).abs_().neg_().add_(1).clamp_min_(0)
    return weights / weights.sum(3, keepdim=True)


def resized_crop(images: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Antialiased bilinear crops, as two matrix products. `boxes` (N, 5, 1, 1): top, left, height, width, flip."""
    count, channels, height, width = images.shape
    start, length, flip = boxes.split(2, 1)
    rows, columns = _resampling(start, length, max(height, width), size, F.pad(flip, (0, 0, 0, 0, 1, 0))).unbind(1)
    rows, columns = rows[..., :height], columns[..., :width]
    narrowed = torch.bmm(images.reshape(count, channels * height, width), columns.mT)
    return rows[:, None] @ narrowed.view(count, channels, height, size)


def orient(images: Tensor, chosen: Tensor) -> Tensor:
    """Flips and quarter turns of squares. `chosen` (N, 3, 1, 1): transpose, then flip down, then flip across."""
    transposed, down, across = (chosen > 0).split(1, 1)
    images = torch.where(transposed, images.mT, images)
    images = torch.where(down, images.flip(2), images)
    return torch.where(across, images.flip(3), images)


def warp(images: Tensor, matrices: Tensor) -> Tensor:
    """Bilinear, with repeated edges. `matrices` (N, 6, 1, 1) take the output's (x, y, 1) to the input, in −1 to 1."""
    count, _, height, width = images.shape
    across, down = ((torch.arange(side, device=images.device) * 2 + 1) / side - 1 for side in (width, height))
    by_x, by_y, shift = matrices.reshape(count, 2, 3, 1, 1).unbind(2)
    grid = (by_x * across + shift) + by_y * down[:, None]  # (N, 2, H, W)
    return F.grid_sample(images, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False)


def luminance(images: Tensor) -> Tensor:
    """Bands that are not RGB are each their own grey."""
    if images.shape[1] != 3:
        return images
    red, green, blue = images.split(1, 1)
    return (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def blend(images: Tensor, weights: Tensor) -> Tensor:
    """Mix each image with its grey version and its mean grey; `weights` is (N, 3, 1, 1) in that order.

    Brightness f is (f, 0, 0), saturation (f, 1 − f, 0), contrast (f, 0, 1 − f) and grey (0, 1, 0).
    """
    grey = luminance(images)
    own, greyed, flat = weights.split(1, 1)
    rest = torch.addcmul(flat * grey.mean((2, 3), keepdim=True), grey, greyed)
    return torch.addcmul(rest, images, own).clamp_(0, 1)


def shift_hue(images: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    high, low = torch.maximum(green, blue), torch.minimum(green, blue)
    value, floor = torch.maximum(red, high), torch.minimum(red, low)
    chroma = value - floor
    # The path round the colour hexagon from red, in sixths of a turn: up through green, down through blue.
    path = (high - floor).add_(value - red).add_(low - floor).div_(chroma.clamp_min(1e-12))
    hue = path.copysign_(green - blue).add_(6 * _each(turns))
    apart = hue - 2 * torch.arange(3, device=images.device)[:, None, None]  # from each primary
    apart = apart.sub_((apart / 6).round_(), alpha=6).abs_()
    return torch.addcmul(value, chroma, apart.sub_(1).clamp_(0, 1), value=-1)


def blur(images: Tensor, kernels: Tensor) -> Tensor:
    """A separable filter with reflected edges; `kernels` is (N, taps)."""
    height, width = images.shape[2:]
    taps = kernels.shape[1]
    padded = F.pad(images, (taps // 2,) * 4, mode="reflect")
    weights = kernels.view(-1, taps, 1, 1).split(1, 1)
    across = padded[..., :width] * weights[0]
    for tap in range(1, taps):
        across.addcmul_(padded[..., tap : tap + width], weights[tap])
    down = across[:, :, :height] * weights[0]
    for tap in range(1, taps):
        down.addcmul_(across[:, :, tap : tap + height], weights[tap])
    return down


def solarise(images: Tensor, chosen: Tensor) -> Tensor:
    return torch.lerp(images, torch.minimum(images, 1 - images), _each(chosen))
