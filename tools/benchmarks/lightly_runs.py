"""lightly's MoCo and FastSiam, trained for a given time on one of our sources and scored by our evaluator."""

import copy
import itertools
import math
import time
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from moco.config.schema import Config
from moco.evaluation.evaluator import Evaluator
from moco.models.backbones import create_backbone, feature_width
from moco.models.encoder import Encoder, Tower
from moco.system.device import DTYPES
from moco.system.seeding import seeded

_WARM_UP = 0.05  # of the time
_LARGEST_SIDE = 2  # in views. Larger photographs are shrunk once, before the clock starts.


@dataclass(frozen=True)
class Rival:
    method: str  # "MoCo" or "FastSiam"
    batch: int = 128
    lr: float = 0.06
    weight_decay: float = 5e-4
    crop: float = 0.5
    jitter: float = 1.0  # multiplies the strength of lightly's colour jitter
    hidden: int = 512
    dim: int = 128
    temperature: float = 0.1  # this and the rest are MoCo's
    momentum: float = 0.99
    queue: int = 1024
    head_norm: bool = False


class MoCo(nn.Module):
    def __init__(self, backbone: nn.Module, width: int, rival: Rival) -> None:
        from lightly.loss import NTXentLoss
        from lightly.models.modules import MoCoProjectionHead

        super().__init__()
        head = MoCoProjectionHead(width, rival.hidden, rival.dim, batch_norm=rival.head_norm)
        self.query, self.momentum = nn.Sequential(backbone, head), rival.momentum
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.loss = NTXentLoss(rival.temperature, memory_bank_size=(rival.queue, rival.dim))

    def forward(self, views: list[Tensor]) -> Tensor:
        from lightly.models.utils import update_momentum

        update_momentum(self.query, self.key, self.momentum)
        return self.loss(self.query(views[0]).float(), self.key(views[1]).float())


class FastSiam(nn.Module):
    """Each view predicts the mean projection of the other three."""

    def __init__(self, backbone: nn.Module, width: int, rival: Rival) -> None:
        from lightly.loss import NegativeCosineSimilarity
        from lightly.models.modules import SimSiamPredictionHead, SimSiamProjectionHead

        super().__init__()
        self.project = nn.Sequential(backbone, SimSiamProjectionHead(width, rival.hidden, rival.dim))
        self.predict = SimSiamPredictionHead(rival.dim, rival.dim // 2, rival.dim)
        self.loss = NegativeCosineSimilarity()

    def forward(self, views: list[Tensor]) -> Tensor:
        projections = [self.project(view) for view in views]
        total, others = sum(one.detach().float() for one in projections), len(views) - 1
        losses = [self.loss(self.predict(one).float(), (total - one.detach()) / others) for one in projections]
        return torch.stack(losses).mean()


class Views(Dataset[list[Tensor]]):
    def __init__(self, images: list[Image.Image], spec: Any, rival: Rival) -> None:
        from lightly.transforms import FastSiamTransform, MoCoV2Transform

        self.images = images
        self.transform = (MoCoV2Transform if rival.method == "MoCo" else FastSiamTransform)(
            input_size=spec.size,
            min_scale=rival.crop,
            cj_strength=rival.jitter,
            gaussian_blur=0.0,  # as in lightly's own runs on small images
            normalize={"mean": list(spec.mean), "std": list(spec.std)},
        )

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> list[Tensor]:
        return self.transform(self.images[index])


def _shrunk(image: Image.Image, side: int) -> Image.Image:
    scale = side / min(image.size)
    return image if scale >= 1 else image.resize((round(scale * image.width), round(scale * image.height)))


def training_images(source: Any) -> list[Image.Image]:
    side = _LARGEST_SIDE * source.inputs[0].size
    return [_shrunk(source.images.image(row), side) for row in range(source.size)]


def warm_cosine(peak: float, done: float) -> float:
    """A linear warm-up and a cosine, by the share of the time that is `done`."""
    if done < _WARM_UP:
        return peak * done / _WARM_UP
    return peak * (1 + math.cos(math.pi * (done - _WARM_UP) / (1 - _WARM_UP))) / 2


def train_rival(
    config: Config, source: Any, images: list[Image.Image], rival: Rival, seconds: float, workers: int = 0
) -> tuple[float, float]:
    """The seconds of training, and kNN. It gets the data, backbone, precision and memory layout that `config` gets."""
    device, dtype = source.images.augmenter.device, DTYPES[config.train.precision]
    with seeded(config.seed):
        backbone = create_backbone(config.model.backbone, source.inputs[0], small_stem=config.model.small_stem)
        kind = MoCo if rival.method == "MoCo" else FastSiam
        model = kind(backbone, feature_width(backbone, source.inputs[0]), rival).to(device)
        learnt = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.SGD(learnt, momentum=0.9, weight_decay=rival.weight_decay, fused=True)
        forked = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
        views = Views(images, source.inputs[0], rival)
        loader = DataLoader(views, rival.batch, True, drop_last=True, num_workers=workers, **forked)
        batches, began = itertools.chain.from_iterable(itertools.repeat(loader)), time.perf_counter()
        while (spent := time.perf_counter() - began) < seconds:
            optimizer.param_groups[0]["lr"] = warm_cosine(rival.lr, spent / seconds)
            batch = [view.to(device, memory_format=torch.channels_last) for view in next(batches)]
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = model(batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    encoder = Encoder([Tower(backbone, nn.Identity())], 0, config.group_size, dtype=dtype).to(device)
    return spent, Evaluator(config, source, device)(encoder, 0)["knn"]
