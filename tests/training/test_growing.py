import pytest
import torch
import torch.nn.functional as F

from moco.errors import MocoError
from tests.helpers import assert_identical, batch_at, take_steps, trainer, untimed
from tests.recording import take_gpu_path


def test_queries_grow_by_thirds_and_keys_stay_whole():
    growing, plain = trainer("augment.grow_from=0.5"), trainer()
    for step, side in enumerate([8, 8, 12, 12, 16, 16]):
        found, whole = batch_at(growing, step), batch_at(plain, step)
        torch.testing.assert_close(found.views[0], F.interpolate(whole.views[0], side, mode="bilinear"))
        assert torch.equal(found.key_views[1], whole.key_views[1])


def test_each_size_is_replayed(monkeypatch):
    take_gpu_path(monkeypatch.setattr)
    case = "augment.grow_from=0.5 train.steps=24 staleness.every=0 queue.init=random train.batch_size=16"
    replayed, eager = (trainer(case, f"train.graph={graph}") for graph in (True, False))
    assert_identical(*(untimed(take_steps(built, 24)) for built in (replayed, eager)))
    assert replayed.learner.capture.replays >= 9


def test_a_backbone_of_one_size_is_refused():
    with pytest.raises(MocoError, match=r"Set augment\.grow_from=1"):
        trainer("augment.grow_from=0.5 model.backbone=gmlp_ti16_224 data.size=32")


def test_a_strength_scales_the_chance_of_colour_changes_and_nothing_else():
    weak, half, full, none = (
        batch_at(trainer(f"train.batch_size=128 augment.{word}"), 0).views
        for word in ("strength=1,0", "strength=1,0.5", "strength=1,1", "jitter=0")
    )
    assert torch.equal(weak[0], full[0]) and torch.equal(weak[1], none[1])
    changed = (half[1] == full[1]).flatten(1).all(1)
    assert 48 < changed.sum() < 80 and torch.allclose(half[1][~changed], none[1][~changed], atol=1e-5)
