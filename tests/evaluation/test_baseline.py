"""`moco eval BACKBONE_NAME`."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from sklearn.neighbors import KNeighborsClassifier
from torchvision.datasets import ImageFolder

from moco.commands.main import main
from moco.runs.folder import RunFolder
from tests.fixtures import recipe_words
from tests.helpers import image_folder, refused, run
from tests.models.test_image_weights import PUBLISHED, publish

BASELINE = ["eval", "local-dir:tiny", "data.root=images", "eval.metrics=knn", "train.precision=fp32"]


@pytest.fixture
def stock():
    """The published model, beside images that it cannot all get right."""
    image_folder(Path("images"), size=(32, 32))
    for index in range(3):
        Path(f"images/test/red/{index}.png").rename(f"images/test/blue/red{index}.png")
    return publish(crop_pct=1.0)


def test_the_score_is_timms_own_and_where_a_run_starts(stock):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(stock))
    train, test = (ImageFolder(f"images/{split}", transform) for split in ("train", "test"))
    with torch.no_grad():
        gallery, queries = (stock(torch.stack([image for image, _ in split])) for split in (train, test))
    theirs = KNeighborsClassifier(20, weights=lambda distance: np.exp((1 - distance) / 0.1), metric="cosine")
    expected = 100 * theirs.fit(gallery, train.targets).score(queries, test.targets)

    assert main(BASELINE) == 0
    (folder,) = Path("runs").iterdir()
    summary = RunFolder(folder).summary()
    assert summary["knn"] == pytest.approx(expected) and expected < 100
    assert (summary["steps"], summary["split"]) == (0, "test")
    assert run(PUBLISHED, "eval.metrics=knn out=run")["knn_untrained"] == summary["knn"]

    for command in (f"report {folder}", f"embed {folder} images/test out.npz", f"export {folder} out.safetensors"):
        assert main(command.split()) == 0
    np.testing.assert_allclose(np.load("out.npz")["features"], queries, atol=1e-4)
    assert main(["eval", str(folder), "data.held_out=validation", "eval.metrics=knn"]) == 0  # it was trained on none


def test_a_baseline_replaces_nothing(stock, capsys):
    assert main([*BASELINE, "out=kept"]) == 0
    written = {path: path.stat().st_mtime_ns for path in Path("kept").glob("[!.]*")}
    assert main([*BASELINE, "out=kept"]) == 0
    assert "other settings" in refused(capsys, *BASELINE, "eval.knn_k=3", "out=kept")
    Path("images/test/blue/red0.png").unlink()
    assert "has since changed" in refused(capsys, *BASELINE, "out=kept")
    assert written == {path: path.stat().st_mtime_ns for path in written}


def test_a_text_model_is_scored_on_a_recipes_data(data):
    assert (
        main(["eval", f"{data}/bert", "recipe=sbert", f"data.root={data}/pairs", "train.precision=fp32", "out=a"]) == 0
    )
    assert RunFolder("a").summary()["spearman"] == run(recipe_words("sbert", data), "out=b")["spearman_untrained"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mistyped", "There is no run at mistyped"),
        ("images/mistyped data.root=images", "images/mistyped does not exist"),
        ("mistyped.pth data.root=images", "mistyped.pth does not exist"),
        ("resnet81 data.root=images", "Did you mean resnet"),
        ("convnet16 data.root=images", "no published weights"),
        ("resnet18 data.root=gone", "does not exist"),
        ("resnet18 data.root=images train.epochs=3", "train.epochs would be ignored"),
        ("resnet18 data.root=images recipe=clip", "two towers"),
    ],
)
def test_a_wrong_name_is_refused_and_leaves_no_folder(capsys, words, message):
    image_folder(Path("images"), each=1)
    assert message in refused(capsys, "eval", *words.split()) and not Path("runs").exists()
