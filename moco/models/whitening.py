"""A first convolution that is computed from the data instead of learnt, as in airbench (Jordan, 2024)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moco.errors import MocoError

_MOST_PATCHES = 1 << 16


def first_convolution(backbone: nn.Module) -> nn.Conv2d:
    """It must have BatchNorm after it, which gives each component unit variance and so completes the whitening."""
    layers = [layer for layer in backbone.modules() if list(layer.parameters(recurse=False))]
    if len(layers) < 2 or not isinstance(layers[0], nn.Conv2d) or layers[0].groups > 1:
        raise MocoError("model.whiten needs a backbone that starts with a convolution. Set model.whiten=false.")
    if not hasattr(layers[1], "running_mean"):
        raise MocoError("model.whiten needs BatchNorm after the first convolution. Set model.whiten=false.")
    return layers[0]


@torch.no_grad()
def whiten(convolution: nn.Conv2d, images: Tensor) -> None:
    """The filters become the leading principal components of the images' patches, each with both signs.

    With both, a ReLU loses nothing. Filters beyond twice the values of a patch stay random.
    """
    patches = F.unfold(images.float().cpu(), convolution.kernel_size, convolution.dilation, stride=2)
    patches = patches.movedim(1, 2).flatten(0, 1)  # (patches, C × height × width)
    patches = patches[:: 1 + len(patches) // _MOST_PATCHES].double()
    components = torch.linalg.eigh(patches.T @ patches).eigenvectors.T.flip(0)[: convolution.out_channels // 2]
    largest = components.gather(1, components.abs().argmax(1, keepdim=True))
    components = components * largest.sign()  # a solver may give either sign
    filters = torch.cat([components, -components])
    convolution.weight[: len(filters)] = filters.view(-1, *convolution.weight.shape[1:]).to(convolution.weight)
