"""JPEGs of 128×96 pixels in class folders, beside torchvision, a DataLoader and scikit-learn."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

from tools.benchmarks.commands import plain

SMALL, UNIT, EMBEDDED, METRICS = 192, "images", "train", "knn,linear"
SETTINGS = "folder model.backbone=convnet16 data.size=48 queue.size=128 train.batch_size=64"
NORMALISED = [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
CENTRE = transforms.Compose([transforms.Resize(48), transforms.CenterCrop(48), *NORMALISED])


def make(data: Path, count: int) -> None:
    random = np.random.default_rng(0)
    patterns = random.integers(0, 40, (8, 6, 8, 3), dtype=np.uint8)
    for split, size in (("train", count), ("test", count // 4)):
        for index in range(size):
            coarse = Image.fromarray(patterns[index % 8] + random.integers(0, 200, (6, 8, 3), dtype=np.uint8))
            smooth = np.asarray(coarse.resize((128, 96), Image.Resampling.BILINEAR))
            path = data / f"{split}/{index % 8}/{index:05}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(smooth + random.integers(0, 12, (96, 128, 1), dtype=np.uint8)).save(path, quality=90)


class _Pairs(ImageFolder):
    def __getitem__(self, index: int) -> Any:
        image = self.loader(self.samples[index][0])
        return self.transform(image), self.transform(image)


def train(data: Path, out: Path) -> None:
    steps = [
        transforms.RandomResizedCrop(48, (0.2, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
        transforms.RandomGrayscale(0.2),
    ]
    pairs = _Pairs(data / "train", transforms.Compose(steps + NORMALISED))
    plain.train_moco(plain.convnet(3, 2), pairs, 512, 128, out)


def evaluate(data: Path, run: Path) -> dict[str, float]:
    model = plain.loaded(plain.convnet(3, 2), plain.saved(run))
    return plain.accuracies(model, *(ImageFolder(data / split, CENTRE) for split in ("train", "test")))


def embed(data: Path, run: Path, out: Path) -> None:
    model, folder = plain.loaded(plain.convnet(3, 2), plain.saved(run)), ImageFolder(data / "train", CENTRE)
    np.savez(out, features=plain.features(model, folder)[0], names=[path for path, _ in folder.samples])
