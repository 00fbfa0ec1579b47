"""What the product is compared with: lightly as its MoCo example uses it, or else a textbook loop."""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from moco.config.schema import Config
from moco.models.backbones import create_backbone
from moco.models.encoder import mlp
from moco.runs.opening import build_source
from moco.system.device import DTYPES, tune_process
from moco.system.private import dot_rows
from tools.benchmarks.ours import loss_problem, settings
from tools.benchmarks.race import Work

HAS_LIGHTLY = find_spec("lightly") is not None
NAME = "lightly" if HAS_LIGHTLY else "a textbook loop"


class TextbookLoss(nn.Module):
    def __init__(self, count: int, temperature: float = 0.2) -> None:
        super().__init__()
        self.queue = nn.Buffer(F.normalize(torch.randn(count, 128)))
        self.start, self.temperature = 0, temperature

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        queries, keys = F.normalize(queries), F.normalize(keys)
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.clone().T], 1)
        self.queue[self.start :][: len(keys)] = keys
        self.start = (self.start + len(keys)) % len(self.queue)
        return F.cross_entropy(logits / self.temperature, logits.new_zeros(len(logits), dtype=torch.long))


def _criterion(count: int, textbook: bool = False, temperature: float = 0.2) -> nn.Module:
    if textbook or not HAS_LIGHTLY:
        return TextbookLoss(count, temperature)
    from lightly.loss import NTXentLoss

    return NTXentLoss(temperature=temperature, memory_bank_size=(count, 128))


def _follow(query: nn.Module, key: nn.Module, m: float) -> None:
    for own, theirs in zip(key.parameters(), query.parameters()):
        own.data.lerp_(theirs.data, 1 - m)


class TwoViews(Dataset[list[Tensor]]):
    def __init__(self, pixels: Tensor, transform: Callable[[Image.Image], Tensor]) -> None:
        self.pixels, self.transform = pixels.numpy(), transform

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> list[Tensor]:
        image = Image.fromarray(self.pixels[index].transpose(1, 2, 0).squeeze())
        return [self.transform(image), self.transform(image)]


def example(
    config: Config, source: Any, workers: int, device: torch.device
) -> tuple[Callable[[float], None], nn.Module]:
    """A step at a given rate, with a recipe's encoder, views and settings; and the backbone that it trains."""
    spec, augment, method = source.inputs[0], config.augment, config.method
    batch, jitter = (
        config.train.batch_size,
        transforms.ColorJitter(augment.brightness, augment.contrast, augment.saturation, augment.hue),
    )
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(spec.size, (augment.crop, 1)),
            transforms.RandomHorizontalFlip(augment.flip),
            jitter if augment.jitter == 1 else transforms.RandomApply([jitter], augment.jitter),
            *[transforms.RandomGrayscale(augment.grey)] * bool(augment.grey),
            transforms.ToTensor(),
            transforms.Normalize(spec.mean, spec.std),
        ]
    )
    dataset = TwoViews(source.images.pixels[: source.size], transform)
    forked = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
    loader = DataLoader(
        dataset, batch, shuffle=True, drop_last=True, num_workers=workers, pin_memory=device.type == "cuda", **forked
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    head, follow = mlp([128, 256, 128]), _follow
    if HAS_LIGHTLY:
        from lightly.models.modules import MoCoProjectionHead
        from lightly.models.utils import update_momentum

        head, follow = MoCoProjectionHead(128, 256, 128), update_momentum
    backbone = create_backbone(config.model.backbone, spec, small_stem=config.model.small_stem)
    if config.model.backbone == "convnet16":
        query = nn.Sequential(*list(backbone.children())[:-1], nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    else:
        query = nn.Sequential(backbone, nn.Linear(backbone.num_features, 128))
    query.to(device, memory_format=torch.contiguous_format)
    key, criterion = (
        copy.deepcopy(query).requires_grad_(False),
        _criterion(config.queue.size, False, method.temperature).to(device),
    )
    optimizer = torch.optim.SGD(query.parameters(), momentum=0.9, weight_decay=config.train.weight_decay)

    def step(rate: float) -> None:
        first, second = next(batches)
        optimizer.param_groups[0]["lr"] = rate
        follow(query, key, m=method.momentum)
        criterion(query(first.to(device)), key(second.to(device)).detach()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, query[:-1]


def training(words: list[str], workers: int, device: torch.device) -> Work:
    config = settings(words, device)
    step, _ = example(config, build_source(config, torch.device("cpu")), workers, device)
    return partial(step, config.train.lr), config.train.batch_size


def encoder_passes(words: list[str], device: torch.device) -> Work:
    """One forward and backward and one forward of the stock backbone, at the recipe's precision and layout."""
    config = settings(words, device)
    tune_process(device, config.train.precision)
    dtype, batch = DTYPES[config.train.precision], config.train.batch_size
    model = create_backbone(config.model.backbone, {"kind": "image", "channels": 3, "size": 32}, small_stem=True).to(
        device
    )
    inputs = torch.randn(batch, 3, 32, 32, device=device).contiguous(memory_format=torch.channels_last)
    if device.type == "cuda":
        model.compile()

    def step() -> None:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            features = model(inputs)
            with torch.no_grad():
                model(inputs)
        features.float().square().mean().backward()

    return step, batch


def views(folder: str, batch: int) -> Work:
    """MoCo v2's two 224-pixel views."""
    if HAS_LIGHTLY:
        from lightly.transforms import MoCoV2Transform

        transform = MoCoV2Transform(input_size=224)
    else:
        from timm.data.transforms_factory import create_transform

        one = create_transform(
            224, True, scale=(0.2, 1), color_jitter_prob=0.8, grayscale_prob=0.2, gaussian_blur_prob=0.5
        )

        def transform(image: Image.Image) -> list[Tensor]:
            return [one(image), one(image)]

    batches = itertools.chain.from_iterable(
        itertools.repeat(DataLoader(ImageFolder(folder, transform), batch, shuffle=True))
    )
    return lambda: next(batches), batch


def loss(count: int, textbook: bool, device: torch.device) -> Work:
    (queries, keys, _), criterion = loss_problem(1, device), _criterion(count, textbook).to(device)
    return lambda: criterion(queries, keys).backward(), 1


def matmul_floor(count: int, fastest: bool, device: torch.device) -> Work:
    """The two products on one 4,096-row tile, times the number of tiles: by `@`, or by the library the loss uses."""
    queries, _, tile = (tensor.detach() for tensor in loss_problem(4096, device))

    def step() -> None:
        for _ in range(count // 4096):
            _ = dot_rows(dot_rows(queries, tile), tile.T) if fastest else (queries @ tile.T) @ tile

    return step, 1
