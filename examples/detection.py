"""An exported ResNet as the backbone of torchvision's detection and segmentation models.

python examples/detection.py encoder.safetensors
"""

import sys

import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.models.segmentation.fcn import FCN, FCNHead

import moco

STAGES = ("layer1", "layer2", "layer3", "layer4")


def _widths(backbone: nn.Module) -> list[int]:
    if not hasattr(backbone, "layer4"):
        sys.exit("This example needs the export of a ResNet.")
    return [stage["num_chs"] for stage in backbone.feature_info if stage["module"] in STAGES]


def detector(path: str, classes: int, **options: object) -> FasterRCNN:
    """It takes images from 0 to 1, and normalises them as pretraining did. Class 0 is the background."""
    backbone = moco.load_backbone(path)
    levels = {stage: str(level) for level, stage in enumerate(STAGES)}
    pyramid = BackboneWithFPN(backbone, levels, _widths(backbone), out_channels=256)
    mean, std = backbone.preprocessing["mean"], backbone.preprocessing["std"]
    return FasterRCNN(pyramid, classes, image_mean=mean, image_std=std, **options).train()


def segmenter(path: str, classes: int) -> FCN:
    """It takes images that you have normalised by the `preprocessing` of `moco.load_backbone(path)`."""
    backbone = moco.load_backbone(path)
    return FCN(create_feature_extractor(backbone, {"layer4": "out"}), FCNHead(_widths(backbone)[-1], classes)).train()


if __name__ == "__main__":
    images = torch.rand(2, moco.load_backbone(sys.argv[1]).preprocessing["channels"], 96, 96)
    targets = [{"boxes": torch.tensor([[8.0, 8, 64, 64]]), "labels": torch.tensor([1])}] * 2
    losses = detector(sys.argv[1], classes=2, min_size=96, max_size=96)(list(images), targets)
    print("Detection losses:", {name: round(loss.item(), 3) for name, loss in losses.items()})
    print("Segmentation logits:", tuple(segmenter(sys.argv[1], classes=2)(images)["out"].shape))
