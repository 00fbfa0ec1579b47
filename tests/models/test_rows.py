import torch
from torch import nn

from moco.models.backbones import convnet, convnet1d


def test_the_series_network_is_torchs_one_dimensional_one():
    ours, plain = convnet1d(3).double(), convnet(3, nn.Conv1d, nn.BatchNorm1d, 7).double()
    plain.load_state_dict(ours.state_dict())
    windows, found = torch.randn(4, 3, 37, dtype=torch.float64), []
    for model in (ours, plain):
        features = model(windows)
        found.append(
            (features, torch.autograd.grad(features.square().sum(), [*model.parameters()]), model.state_dict())
        )
    torch.testing.assert_close(*found)
