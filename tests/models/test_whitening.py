from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.decomposition import TruncatedSVD
from torch import nn

from moco.errors import MocoError
from moco.models.whitening import whiten
from moco.runs import checkpoint
from tests.helpers import config, run, take_steps, trainer


@pytest.mark.parametrize(("filters", "components"), [(8, 4), (64, 18)])
def test_the_filters_are_the_leading_components_with_both_signs(filters, components):
    images = torch.randn(50, 2, 9, 9).cumsum(2).cumsum(3) * torch.tensor([1.0, 0.3])[:, None, None]
    layer = nn.Conv2d(2, filters, 3).to(memory_format=torch.channels_last)
    before = layer.weight.detach().clone()
    whiten(layer, images)
    patches = images.unfold(2, 3, 2).unfold(3, 3, 2).permute(0, 2, 3, 1, 4, 5).reshape(-1, 18).double().numpy()
    expected, found = TruncatedSVD(4, algorithm="arpack").fit(patches).components_, layer.weight.detach().flatten(1)
    np.testing.assert_allclose(np.abs(expected @ found[:4].numpy().T), np.eye(4), atol=1e-4)
    assert found[:components].equal(-found[components : 2 * components])
    assert layer.weight[2 * components :].equal(before[2 * components :])


def test_both_encoders_keep_it_through_training_and_an_extension():
    built = trainer("model.whiten=true train.optimizer=muon")
    first = built.learner.method.encoder.tower(0).backbone[0].weight.clone()
    take_steps(built, 3)
    assert all(encoder.tower(0).backbone[0].weight.equal(first) for encoder in built.learner.encoders)
    run("model.whiten=true out=run")
    run("model.whiten=true train.extend=run train.steps=9 out=more")
    assert checkpoint.load(Path("more/checkpoint.pt"))["method"]["encoder.towers.0.backbone.0.weight"].equal(first)


def test_it_needs_batchnorm_and_never_replaces_trained_weights():
    with pytest.raises(MocoError, match=r"model.whiten needs"):
        trainer("model.whiten=true model.backbone=test_vit")
    with pytest.raises(MocoError, match="would replace the first layer"):
        config("model.whiten=true model.backbone=resnet18 model.pretrained=true")
