"""All of MoCo (He et al., 2020) in plain PyTorch, on scikit-learn's digits. It imports nothing from this package.

A test gives it the trainer's views and weights, and finds the trainer's losses.

    python examples/plain_moco.py
"""

import copy

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier
from torch import nn


def make_encoder(dim=128):
    layers = []
    for before, after, stride in ((1, 16, 1), (16, 32, 2), (32, 64, 2), (64, 128, 2)):
        layers += [nn.Conv2d(before, after, 3, stride, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    backbone = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    head = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, dim))
    return nn.Sequential(backbone, head)


class MoCo(nn.Module):
    def __init__(self, encoder, dim=128, queue_size=256, momentum=0.99, temperature=0.2, bn_group=32):
        super().__init__()
        self.query_encoder, self.key_encoder = encoder, copy.deepcopy(encoder).requires_grad_(False)
        self.momentum, self.temperature, self.bn_group = momentum, temperature, bn_group
        self.register_buffer("queue", F.normalize(torch.randn(queue_size, dim)))  # (K, D), oldest first

    def encode(self, encoder, images):
        """Each group has BatchNorm statistics of its own, as each GPU has in the paper."""
        return F.normalize(torch.cat([encoder(group) for group in images.split(self.bn_group)]))

    def forward(self, query_images, key_images, shuffle):
        queries = self.encode(self.query_encoder, query_images)  # (B, D)
        with torch.no_grad():
            for key_weight, query_weight in zip(self.key_encoder.parameters(), self.query_encoder.parameters()):
                key_weight.lerp_(query_weight, 1 - self.momentum)
            # Shuffled BatchNorm: statistics shared with its query would give a key away.
            keys = self.encode(self.key_encoder, key_images[shuffle])[shuffle.argsort()]  # (B, D)

        positive = (queries * keys).sum(1, keepdim=True)  # (B, 1)
        negative = queries @ self.queue.T  # (B, K)
        logits = torch.cat([positive, negative], 1) / self.temperature
        loss = F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))  # the positive is class 0

        self.queue = torch.cat([self.queue, keys])[len(keys) :]  # enqueue these keys, and dequeue the oldest
        return loss


def augment(images):
    """A random crop, enlarged to the same size, at a random contrast."""
    count = len(images)
    side = torch.empty(count, 1, 1).uniform_(0.75, 1)
    centre = (1 - side) * torch.empty(count, 2, 1).uniform_(-1, 1)
    grid = F.affine_grid(torch.cat([side * torch.eye(2), centre], 2), images.shape, align_corners=False)
    return F.grid_sample(images, grid, align_corners=False) * torch.empty(count, 1, 1, 1).uniform_(0.6, 1.4)


@torch.no_grad()
def knn_accuracy(backbone, images, labels, train=1400):
    features = F.normalize(backbone.eval()(images))
    backbone.train()
    return 100 * KNeighborsClassifier(20).fit(features[:train], labels[:train]).score(features[train:], labels[train:])


def main(epochs=30, batch_size=128, train=1400):
    torch.manual_seed(0)
    digits = load_digits()
    images = F.interpolate(torch.tensor(digits.images / 16).float()[:, None], 16, mode="bilinear")
    model = MoCo(make_encoder())
    optimizer = torch.optim.SGD(model.query_encoder.parameters(), lr=0.06, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    print(f"untrained  kNN {knn_accuracy(model.query_encoder[0], images, digits.target, train):.1f}%")
    for epoch in range(1, epochs + 1):
        for ids in torch.randperm(train)[: train - train % batch_size].split(batch_size):
            loss = model(augment(images[ids]), augment(images[ids]), torch.randperm(batch_size))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
        if epoch % 5 == 0 or epoch == epochs:
            accuracy = knn_accuracy(model.query_encoder[0], images, digits.target, train)
            print(f"epoch {epoch:3}  kNN {accuracy:.1f}%  loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
