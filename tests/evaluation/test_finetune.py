import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import moco
from moco.commands.main import main
from moco.errors import MocoError
from moco.evaluation import finetune
from moco.runs import checkpoint
from moco.studies.evaluate import evaluate
from tests.helpers import ROOT, assert_identical, config, image_folder, run, untimed

NAMES = [name + arm for name in finetune.SHARES for arm in ("", "_scratch")]


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr(finetune, "_LEAST_STEPS", 12)


def test_more_labels_score_higher_and_the_run_is_left_as_it_was(monkeypatch):
    monkeypatch.setattr(finetune, "_LEAST_STEPS", 40)
    run("data.limit=600 train.steps=20 out=run")
    scores = evaluate(Path("run"), {"eval.metrics": "finetune"})
    assert set(NAMES) <= scores.keys()
    for arm in ("", "_scratch"):
        assert scores[f"finetune{arm}"] > 85 and scores[f"finetune{arm}"] > scores[f"finetune_1_percent{arm}"] + 15
    assert not set(NAMES) & evaluate(Path("run"), {}).keys()


def test_the_control_knows_nothing_of_the_run_and_training_nothing_of_the_metric():
    scored = "eval.metrics=finetune eval.finetune_epochs=1 eval.during=0"
    short, longer = run(scored, "out=short"), run(scored, "train.steps=12")
    assert all(short[f"{name}_scratch"] == longer[f"{name}_scratch"] for name in finetune.SHARES)
    run("out=unscored")
    assert_identical(
        *(untimed(checkpoint.load(Path(name, "checkpoint.pt"))["method"]) for name in ("short", "unscored"))
    )


def test_a_given_backbone_starts_its_control_from_random_weights(monkeypatch):
    given, controls = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 8)), []
    untrained = finetune.FineTuning.untrained
    monkeypatch.setattr(finetune.FineTuning, "untrained", lambda self: controls.append(untrained(self)) or controls[-1])
    torch.nn.init.constant_(given[1].weight, 0.5)
    settings = {"eval.metrics": ["finetune"], "eval.during": 0, "train.steps": 1, "data.limit": 128}
    moco.train("digits", settings, backbone=given)
    assert len(controls) == 1 and controls[0][1].weight.abs().max() < 0.1


def test_its_views_are_shifts_and_flips():
    images = torch.rand(40, 2, 16, 16)
    padded = F.pad(images, (2, 2, 2, 2), mode="replicate").unfold(2, 16, 1).unfold(3, 16, 1)  # (N, C, 5, 5, 16, 16)
    for flip, expected in ((0, padded), (1, padded.flip(-1))):
        found = (finetune._augmented(images, flip)[:, :, None, None] == expected).all(-1).all(-1).all(1).flatten(1)
        assert (found.sum(1) == 1).all() and found.any(0).sum() > 12


def test_it_is_for_images(data):
    with pytest.raises(MocoError, match="series data has no finetune"):
        config(f"data.name=series data.root={data} model.backbone=convnet1d eval.metrics=finetune")


@pytest.mark.parametrize("stem", [False, True])
def test_an_export_is_the_backbone_of_torchvisions_detector_and_segmenter(stem):
    from examples.detection import detector, segmenter

    image_folder(Path("images"))
    run(f"data.name=folder data.root=images model.backbone=resnet18 model.small_stem={stem} train.steps=1 out=run")
    main(["export", "run", "encoder.safetensors"])
    backbone, images = moco.load_backbone("encoder.safetensors"), torch.rand(2, 3, 32, 32)
    boxes, masks = detector("encoder.safetensors", 3, min_size=32, max_size=32), segmenter("encoder.safetensors", 3)
    expected = backbone.forward_features(images)
    torch.testing.assert_close(boxes.eval().backbone.body(images)["3"], expected)
    torch.testing.assert_close(masks.eval().backbone(images)["out"], expected)
    assert boxes.transform.image_mean == backbone.preprocessing["mean"]
    targets = [{"boxes": torch.tensor([[4.0, 4, 28, 28]]), "labels": torch.tensor([1])}] * 2
    boxes.train().roi_heads.fg_bg_sampler.batch_size_per_image = 8
    sum(boxes(list(images), targets).values()).backward()
    F.cross_entropy(masks.train()(images)["out"], torch.ones(2, 32, 32, dtype=torch.int64)).backward()
    assert boxes.backbone.body.conv1.weight.grad.any() and masks.backbone.conv1.weight.grad.any()
    if not stem:
        command = [sys.executable, ROOT / "examples/detection.py", "encoder.safetensors"]
        assert "(2, 2, 96, 96)" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
