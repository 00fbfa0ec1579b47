"""What `train.compile` traces must be one graph, and compute the same. Code generation is left to the benchmark."""

from functools import partial

import pytest
import torch

from moco.data.images.augment import Augmenter
from tests.data.test_augment import EVERYTHING, SEEDS, SPEC, augmented
from tests.helpers import CPU, take_steps, trainer

traced = partial(torch.compile, backend="aot_eager", fullgraph=True)


def test_a_compiled_encoder_trains_alike(monkeypatch):
    monkeypatch.setattr(torch, "compile", traced)
    plain, compiled = (trainer(f"train.compile={on} train.lr=0.003") for on in (False, True))
    for expected, row in zip(take_steps(plain, 2), take_steps(compiled, 2)):
        assert row["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    torch.testing.assert_close(*(dict(built.learner.method.named_buffers()) for built in (plain, compiled)))


def test_compiled_augmentation_gives_the_same_views():
    augmenter, images = Augmenter(EVERYTHING, SPEC, CPU), torch.randint(256, (24, 3, 20, 20), dtype=torch.uint8)
    expected = augmented(augmenter, images, SEEDS)
    augmenter.apply = traced(augmenter.apply)
    torch.testing.assert_close(augmented(augmenter, images, SEEDS), expected, atol=1e-4, rtol=0)
