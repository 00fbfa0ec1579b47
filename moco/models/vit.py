"""MoCo v3's ViTs: twelve heads at every width, fixed sine-cosine positions and Xavier initialisation."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

# Width and blocks. A convolutional stem takes the place of one block.
VITS = {
    "moco_v3_vit_small": (384, 12),
    "moco_v3_vit_base": (768, 12),
    "moco_v3_vit_conv_small": (384, 11),
    "moco_v3_vit_conv_base": (768, 11),
}
_PATCH = 16


class ConvolutionalStem(nn.Module):
    """Four convolutions that each halve the image, in place of timm's patch embedding."""

    def __init__(self, img_size: int, in_chans: int, embed_dim: int, **unused: Any) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in pairwise([in_chans, embed_dim // 8, embed_dim // 4, embed_dim // 2, embed_dim]):
            layers += [nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
        self.proj = nn.Sequential(*layers, nn.Conv2d(embed_dim, embed_dim, 1))
        self.grid_size = (-(-img_size // _PATCH),) * 2
        self.num_patches = self.grid_size[0] ** 2

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(images).flatten(2).mT


def position_table(side: int, width: int) -> Tensor:
    """(1, 1 + side², width): zeros for the class token, then sines and cosines of each patch's row and column."""
    places, rates = torch.arange(side * side), 10_000 ** -(torch.arange(width // 4) / (width // 4))
    angles = [place[:, None] * rates for place in (places // side, places % side)]
    table = torch.cat([wave(angle) for angle in angles for wave in (torch.sin, torch.cos)], 1)
    return torch.cat([torch.zeros(1, width), table])[None]


def with_fitting_positions(tensors: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """A ViT's tensors from another image size, with the square of patch positions resampled to `model`'s."""
    table, own = tensors.get("pos_embed"), getattr(model, "pos_embed", None)
    grid = getattr(getattr(model, "patch_embed", None), "grid_size", None)
    if table is None or own is None or grid is None or table.ndim != 3 or table.shape[::2] != own.shape[::2]:
        return dict(tensors)
    before = own.shape[1] - math.prod(grid)  # the class token and any registers
    patches = table.shape[1] - before
    if patches < 1 or math.isqrt(patches) ** 2 != patches:
        return dict(tensors)
    from timm.layers import resample_abs_pos_embed  # only now: other models need not wait two seconds for timm

    return {**tensors, "pos_embed": resample_abs_pos_embed(table, list(grid), num_prefix_tokens=before)}


@torch.no_grad()
def moco_v3_vit(name: str, channels: int, size: int) -> nn.Module:
    from timm.models.vision_transformer import VisionTransformer

    width, depth = VITS[name]
    stem = {"embed_layer": ConvolutionalStem} if "conv" in name else {}
    model = VisionTransformer(size, _PATCH, channels, 0, embed_dim=width, depth=depth, num_heads=12, **stem)
    model.pos_embed.requires_grad_(False).copy_(position_table(model.patch_embed.grid_size[0], width))
    nn.init.normal_(model.cls_token, std=1e-6)
    for place, layer in model.named_modules():
        if isinstance(layer, nn.Linear) or (place == "patch_embed.proj" and not stem):
            # Queries, keys and values count as three matrices, and the patches' convolution as one.
            for matrix in layer.weight.flatten(1).chunk(3 if place.endswith("qkv") else 1):
                nn.init.xavier_uniform_(matrix)
            nn.init.zeros_(layer.bias)
    return model
