"""A model's forward pass with each BatchNorm, shortcut and ReLU as one operator. The model itself is left as it is."""

from typing import Any

from torch import Tensor, nn

from moco.models.batchnorm import GroupedBatchNorm
from moco.system.private import has_hooks


def _timm_name(module: nn.Module) -> str:
    """Without importing timm, which is slow."""
    return type(module).__name__ if type(module).__module__ == "timm.models.resnet" else ""


def _fuses(norm: Any, activation: Any) -> bool:
    kinds = type(norm) is GroupedBatchNorm and type(activation) is nn.ReLU
    return kinds and not (norm.activates or has_hooks(norm) or has_hooks(activation))


def _chain(layers: list[Any], x: Tensor) -> Tensor:
    index = 0
    while index < len(layers):
        paired = index + 1 < len(layers) and _fuses(layers[index], layers[index + 1])
        x = layers[index](x, relu=True) if paired else fused(layers[index], x)
        index += 2 if paired else 1
    return x


def _block(block: Any, x: Tensor, depth: int) -> Tensor:
    *first, norm, activation = (
        getattr(block, f"{name}{number}") for number in range(1, depth + 1) for name in ("conv", "bn", "act")
    )
    extras = block.se, block.drop_path, block.drop_block, block.aa
    if not (_fuses(norm, activation) and all(extra is None or type(extra) is nn.Identity for extra in extras)):
        return block(x)
    inner = _chain(first, x)
    return norm(inner, shortcut=x if block.downsample is None else block.downsample(x), relu=True)


def fused(module: Any, x: Tensor) -> Tensor:
    """`module(x)`. It sees into `nn.Sequential` and timm's ResNets."""
    name = _timm_name(module)
    if has_hooks(module):
        return module(x)
    if type(module) is nn.Sequential:
        return _chain(list(module), x)
    if name in ("BasicBlock", "Bottleneck"):
        return _block(module, x, 2 if name == "BasicBlock" else 3)
    if name == "ResNet" and not module.grad_checkpointing:
        stages = [module.layer1, module.layer2, module.layer3, module.layer4]
        return module.forward_head(_chain([module.conv1, module.bn1, module.act1, module.maxpool, *stages], x))
    return module(x)


def already_fused(module: nn.Module) -> bool:
    """Whether a compiler would find little left to fuse."""
    return _timm_name(module) == "ResNet" or type(module) is nn.Sequential
