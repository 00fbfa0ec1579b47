"""`moco eval`, `export` and `embed`, and official checkpoints."""

import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

from moco import load_backbone
from moco.commands.main import main
from moco.evaluation.published_probe import published_probe
from moco.runs.opening import build_source
from moco.runs.trained import load_trained
from moco.studies.evaluate import evaluate
from tests.helpers import CPU, ROOT, assert_identical, finish, image_folder, refused, run, start, trainer

FOLDER = "data.name=folder data.root=images out=run train.steps=2"


def test_eval_gives_every_metric_and_the_picture_only_beside_them():
    summary = run("out=run eval.metrics=knn eval.during=0")
    output = finish(start(ROOT / "tools/evaluate.py", "run"))
    result = json.loads(next(Path("run").glob("eval-*.json")).read_text())
    names = "knn linear prototype recall_at_1 map_at_r nmi ari alignment uniformity effective_rank"
    assert all(name in result["scores"] and name in output for name in names.split())
    assert (
        result["scores"]["knn"] == summary["knn"] and result["scores"]["linear"] > 60 and len(result["confused"]) == 5
    )
    page = next(Path("run").glob("eval-*.html")).read_text()
    assert page.index("effective_rank") < page.index("t-SNE")


def test_eval_on_another_labelled_folder_uses_the_preprocessing_of_training(capsys):
    run("out=run")
    image_folder(Path("other"), size=(40, 50))
    assert evaluate(Path("run"), {"data.root": "other", "eval.metrics": "knn", "eval.knn_k": "3"})["knn"] > 60
    assert "no held-out split" in refused(capsys, "eval", "run", "data.root=other/train")
    assert "was trained on" in refused(capsys, "eval", "run", "data.held_out=validation", "eval.metrics=knn")
    assert "fixed by training" in refused(capsys, "eval", "run", "model.dim=3")


def test_the_published_probe_learns_and_leaves_the_backbone_alone():
    run("out=run")
    trained = load_trained(Path("run"), {})
    source, before = build_source(trained.config, CPU), deepcopy(trained.encoder.state_dict())
    held_out = source.benchmark.held_out
    predicted = published_probe(
        trained.encoder, source, trained.encoder.embed(held_out.read(np.arange(450))), "backbone", CPU
    )
    assert (predicted == held_out.labels).mean() > 0.3
    assert_identical(before, trained.encoder.state_dict())
    assert list(evaluate(Path("run"), {"eval.probe": "imagenet", "data.limit": "16"})) == ["linear"]


@pytest.mark.parametrize("model", ["resnet10t", "resnet18 model.small_stem=true", "convnet16"])
def test_an_export_with_its_preprocessing_gives_the_features_of_embed(model, capsys):
    image_folder(Path("images"))
    run(FOLDER, f"model.backbone={model}")
    assert main(["export", "run", "out.safetensors"]) == main(["embed", "run", "images/test", "out.npz"]) == 0
    backbone = load_backbone("out.safetensors")
    if model == "resnet10t":
        backbone = timm.create_model(model, num_classes=0).eval()
        backbone.load_state_dict(load_file("out.safetensors"), strict=True)
    with safe_open("out.safetensors", "pt") as file:
        spec = json.loads(file.metadata()["preprocessing"])
    embedded = np.load("out.npz")
    pixels = np.stack([np.asarray(Image.open(Path("images/test") / name)) for name in embedded["names"]])
    inputs = torch.from_numpy((pixels / 255 - spec["mean"]) / spec["std"]).float().permute(0, 3, 1, 2)
    torch.testing.assert_close(backbone(inputs).detach(), torch.from_numpy(embedded["features"]), atol=1e-4, rtol=1e-4)
    assert "exists already" in refused(capsys, "export", "run", "out.safetensors")
    assert "exists already" in refused(capsys, "embed", "run", "images", "out.npz")
    wanted = {"eval.metrics": "knn"}
    assert evaluate(Path("out.safetensors"), wanted) == evaluate(Path("run"), wanted)


def test_an_official_checkpoint_is_evaluated_and_warm_starts_or_names_what_is_missing(capsys):
    image_folder(Path("images"), each=11, size=(32, 32))
    official = torchvision.models.resnet18(num_classes=128).eval()
    state = {f"module.encoder_{side}.{k}": v + (side == "k") for side in "qk" for k, v in official.state_dict().items()}
    torch.save(
        {"epoch": 200, "arch": "resnet18", "state_dict": state | {"module.queue": torch.zeros(128, 8)}}, "moco.pth.tar"
    )
    method = trainer(FOLDER, "model.backbone=resnet18 model.weights=moco.pth.tar").learner.method
    official.fc, inputs = torch.nn.Identity(), torch.randn(2, 3, 32, 32)
    for encoder in (method.encoder, method.key_encoder.encoder):
        torch.testing.assert_close(encoder.eval().embed(inputs), official(inputs), atol=1e-4, rtol=1e-4)
    wanted = {"data.root": "images", "data.size": "32", "eval.metrics": "knn", "eval.knn_k": "3"}
    assert evaluate(Path("moco.pth.tar"), wanted)["knn"] == 100
    assert "data.root" in refused(capsys, "eval", "moco.pth.tar")

    del state["module.encoder_q.layer1.0.conv1.weight"]
    torch.save({"arch": "resnet18", "state_dict": state}, "partial.pth")
    assert "1 missing (layer1.0.conv1.weight)" in refused(capsys, "eval", "partial.pth", "data.root=images")
