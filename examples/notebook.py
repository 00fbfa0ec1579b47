# %% Your own data, backbone and augmentation, from Python. Each `# %%` is a notebook's cell.
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset
from torchvision import transforms

import moco

digits = load_digits()
images, labels = (torch.tensor(digits.images) * 15).to(torch.uint8), torch.tensor(digits.target)
train_set, validation_set = TensorDataset(images[:1400], labels[:1400]), TensorDataset(images[1400:], labels[1400:])

# %%
torch.manual_seed(0)
backbone = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
    *(nn.Conv2d(16, 64, 3, stride=2), nn.BatchNorm2d(64), nn.ReLU()),
    *(nn.AdaptiveAvgPool2d(2), nn.Flatten()),
)
views = transforms.Compose(
    [transforms.RandomResizedCrop(12, scale=(0.7, 1)), transforms.ToTensor(), transforms.Normalize([0.3], [0.35])]
)

# %% Interrupt it, and it saves. Run the cell again, and it goes on.
settings = {"train.epochs": 3, "queue.size": 512, "eval.during": 0, "out": "runs/notebook"}
run = moco.train("digits", settings, dataset=train_set, held_out=validation_set, backbone=backbone, views=views)
print(f"kNN on the {run.summary['split']} split: {run.summary['knn_untrained']:.1f} to {run.summary['knn']:.1f}")

# %%
losses = [row["loss"] for row in run.metrics() if "loss" in row]
trained = run.backbone()
features = trained(torch.zeros(1, 1, 12, 12))
