"""A part of each of the eight kinds. Those that can draw at random do, so that a resume has to seed them."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import transforms

import moco
from moco.data.draws import uniform


class Tiny(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        self.model, self.pooling = nn.Conv2d(channels, width, 3), nn.AdaptiveAvgPool2d(2)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, inputs):
        maps = self.pooling(self.norm(self.model(inputs)).relu())
        return F.dropout(maps.view(len(maps), -1), 0.1, self.training)


@moco.register("backbone", "tiny")
def tiny(channels: int, *, width: int = 8):
    return Tiny(channels, width)


@moco.register("loss", "softened")
def softened(queries, keys, candidates, temperature, *, floor: float = 1.0):
    others = (queries @ candidates.features.T / temperature).exp() * candidates.allowed
    return (others.sum(1) + floor * (1 + torch.rand(()))).log() - (queries * keys).sum(1) / temperature


@moco.register("dataset", "cells")
def cells(split: str, *, count: int = 96):
    if split == "test":
        return None
    draws = np.random.default_rng(len(split))
    pixels = draws.integers(0, 100, (count, 12, 12, 3), dtype=np.uint8)
    pixels[np.arange(count), :, :, np.arange(count) % 3] += 150
    return [(image, "rgb"[index % 3]) for index, image in enumerate(pixels)]


@moco.register("views", "shaken")
def shaken(size, *, degrees: float = 10):
    def darken(image):
        return image * random.uniform(0.8, 1) * np.random.uniform(0.9, 1)

    steps = [transforms.RandomRotation(degrees), transforms.RandomResizedCrop(size), transforms.ToTensor(), darken]
    return transforms.Compose([*steps, transforms.Normalize([0.5] * 3, [0.25] * 3)])


@moco.register("policy", "at_random")
class AtRandom(moco.Policy):
    def __init__(self, budget, *, halved: bool = False):
        self.budget = budget // (1 + halved)

    def refresh(self, bucket, present):
        slots = bucket.first_groups(np.random.permutation(bucket.written), self.budget // bucket.group_size)
        return bucket.refresh(slots, present.encode, present.step)


@moco.register("method", "doubled")
class Doubled(moco.MoCo):
    def __init__(self, encoder, contrast, loss, key_encoder, store, *, factor: float = 2):
        super().__init__(encoder, contrast, loss, key_encoder, store)
        self.factor = factor

    def forward(self, batch):
        outcome = super().forward(batch)
        return moco.Outcome(self.factor * outcome.loss, outcome.metrics, outcome.stored)


@moco.register("source", "stripes")
class Stripes(moco.Source):
    def __init__(self, device, *, count: int = 64):
        self.size, self.device, self.fingerprint = count, device, str(count)
        self.inputs = [{"kind": "image", "channels": 1, "size": 8}]

    def views(self, ids, seeds):
        angles = (ids[:, None] / 9 * np.arange(64) + 6 * uniform(row, 1) for row in seeds.values())
        return [torch.tensor(np.sin(a), dtype=torch.float32, device=self.device).view(-1, 1, 8, 8) for a in angles]


@moco.register("metric", "margin")
def margin(features, labels, *, scale: float = 1):
    cosines, same = F.normalize(features) @ F.normalize(features).T, torch.from_numpy(labels[:, None] == labels)
    return scale * (cosines[same].mean() - cosines[~same].mean())
