"""Those images with such sentences, beside torchvision, transformers and a DataLoader."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from tools.benchmarks.commands import images, plain, text

SMALL, UNIT, EMBEDDED, METRICS = 192, "images", "train", "recall_at_10"
SETTINGS = "clip model.backbone=convnet16 model.pretrained=false model.text_backbone={data}/model data.size=48"


def make(data: Path, count: int) -> None:
    images.make(data, count)
    text.make_model(data / "model")
    paths = [path.relative_to(data) for path in sorted(data.glob("*/*/*.jpg"))]
    captions = [" ".join(words.split()[:22]) for words in text.sentences(len(paths), np.random.default_rng(0))]
    text.write(data / "captions.csv", image=paths, caption=captions, split=[path.parts[0] for path in paths])


class _Captioned(Dataset[tuple[Tensor, str]]):
    def __init__(self, data: Path, split: str, transform: Any) -> None:
        rows = zip(*text.read(data / "captions.csv").values())
        self.rows, self.transform = [(data / path, words) for path, words, own in rows if own == split], transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, str]:
        path, caption = self.rows[index]
        return self.transform(Image.open(path).convert("RGB")), caption


class _Words(nn.Module):
    def __init__(self, data: Path) -> None:
        from transformers import AutoModel, AutoTokenizer

        super().__init__()
        self.model, self.split = (loader.from_pretrained(data / "model") for loader in (AutoModel, AutoTokenizer))

    def forward(self, captions: tuple[str, ...]) -> Tensor:
        tokens = self.split(list(captions), padding=True, truncation=True, max_length=24, return_tensors="pt")
        present = tokens["attention_mask"][..., None]
        return (self.model(**tokens).last_hidden_state * present).sum(1) / present.sum(1)


def _tower(backbone: nn.Module, width: int, state: dict[str, Any] | None = None, side: int = 0) -> nn.Module:
    head = nn.Sequential(nn.Linear(width, 128))
    if state:
        plain.loaded(backbone, state, f"{side}.backbone"), plain.loaded(head, state, f"{side}.head")
    return nn.Sequential(backbone, head)


def train(data: Path, out: Path) -> None:
    towers = nn.ModuleList([_tower(plain.convnet(3, 2), 128), _tower(_Words(data), text.WIDTH)]).train()
    towers.log_temperature = nn.Parameter(torch.tensor(math.log(0.07)))

    def loss(pixels: Tensor, captions: tuple[str, ...]) -> Tensor:
        seen, said, temperature = towers[0](pixels), towers[1](captions), towers.log_temperature.exp()
        return (plain.picked(seen, said, temperature) + plain.picked(said, seen, temperature)) / 2

    cropped = transforms.Compose([transforms.RandomResizedCrop(48, (0.8, 1)), *images.NORMALISED])
    optimizer = torch.optim.AdamW(towers.parameters(), 3e-4, weight_decay=0.1, fused=True)
    plain.epoch(_Captioned(data, "train", cropped), loss, towers, optimizer, out)


@torch.inference_mode()
def evaluate(data: Path, run: Path) -> dict[str, float]:
    state = plain.saved(run)
    towers = _tower(plain.convnet(3, 2), 128, state), _tower(_Words(data), text.WIDTH, state, 1)
    batches = torch.utils.data.DataLoader(_Captioned(data, "test", images.CENTRE), plain.ENCODED_AT_ONCE)
    encoded = [[tower(inputs) for tower, inputs in zip(towers, batch)] for batch in batches]
    seen, said = (F.normalize(torch.cat(parts)) for parts in zip(*encoded))
    similarity, own = seen @ said.T, [{row} for row in range(len(seen))]
    return {
        "recall_at_10": plain.recall_at_10(similarity, own),
        "reverse_recall_at_10": plain.recall_at_10(similarity.T, own),
    }


def embed(data: Path, run: Path, out: Path) -> None:
    tower, folder = _tower(plain.convnet(3, 2), 128, plain.saved(run)), ImageFolder(data / "train", images.CENTRE)
    np.savez(out, features=plain.features(tower, folder)[0], names=[path for path, _ in folder.samples])
