"""`moco.train` and `moco.open_run`."""

import logging
import random
import runpy
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import moco
from moco.commands.main import main
from moco.config.code_hash import code_hash
from moco.training.step import Learner
from tests.helpers import ROOT, assert_identical, finish, image_folder, settings, start, untimed

SCORED = "eval.metrics=knn eval.during=0"


def network():
    return nn.Sequential(
        nn.LazyConv2d(4, 3), nn.BatchNorm2d(4, track_running_stats=False), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )


def folders(size=(16, 16), **options):
    root = image_folder(Path("images"), size=size)
    return {"dataset": ImageFolder(root / "train", **options), "held_out": ImageFolder(root / "test", **options)}


def test_the_notebook_example_runs_twice(capsys):
    first, second = (runpy.run_path(str(ROOT / "examples/notebook.py")) for _ in range(2))
    assert "finished already" in capsys.readouterr().out and first["run"].summary == second["run"].summary
    assert first["features"].shape == (1, 256) and first["trained"].preprocessing["mean"] == [0.3]
    assert not first["trained"][0].weight.equal(first["backbone"][0].weight)
    assert main(["report", "runs/notebook"]) == 0
    reopened = moco.open_run("runs/notebook")
    with pytest.raises(moco.MocoError, match="the backbone given"):
        reopened.backbone()
    assert_identical(reopened.backbone(like=first["backbone"]).state_dict(), first["trained"].state_dict())


def process_state():
    loggers = [(log.level, list(log.handlers), log.propagate) for log in map(logging.getLogger, ("", "moco"))]
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    switches = torch.is_grad_enabled(), torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision()
    return [loggers, generators, switches, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)]


def test_an_interrupt_saves_and_raises_and_the_process_is_left_as_found(monkeypatch):
    given = {**folders(), "backbone": network(), "views": transforms.RandomResizedCrop(10)}
    step = Learner.step

    def interrupted(self, plan):
        if plan.step == 2:
            signal.raise_signal(signal.SIGINT)
        return step(self, plan)

    with torch.no_grad():
        before = process_state()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="saved at step 3"):
            patch.setattr(Learner, "step", interrupted)
            moco.train(None, settings(SCORED), **given)
        cut, whole = (
            moco.train(None, settings(SCORED), **given),
            moco.train(None, settings(SCORED, "out=whole"), **given),
        )
        assert cut.backbone().preprocessing["size"] == 10
        assert_identical(before, process_state())
    assert untimed(cut.metrics()) == untimed(whole.metrics()) and len(list(Path("runs").iterdir())) == 1


def test_it_raises_and_works_from_any_thread():
    with pytest.raises(moco.MocoError, match=r"Did you mean queue\.size"):
        moco.train("digits", {"queue.sise": 4})
    with pytest.raises(moco.MocoError, match="not a run folder"):
        moco.open_run(".")
    with ThreadPoolExecutor() as pool:
        assert pool.submit(moco.train, "digits", settings() | {"out": Path("run")}).result().summary["steps"] == 6


def test_another_backbone_is_another_run():
    first, second = (nn.Sequential(nn.Flatten(), nn.Linear(256, 8)) for _ in range(2))
    assert len({moco.train(None, settings(), backbone=one).path for one in (first, second, deepcopy(first))}) == 2
    moco.train(None, settings("out=run"), backbone=first)
    with pytest.raises(moco.MocoError, match="another version of the backbone given"):
        moco.train(None, settings("out=run"), backbone=second)


class Hub(list):
    """Rows as Hugging Face's data sets give them."""

    features = {"label": type("ClassLabel", (), {"names": ["blue", "green", "red"]})}


FORMS = {
    "ImageFolder": lambda image, label: (image, label),
    "ToTensor": lambda image, label: (transforms.ToTensor()(image), torch.tensor(label)),
    "bytes": lambda image, label: [v2.ToImage()(image), np.int64(label)],
    "array": lambda image, label: (np.asarray(image), label),
    "hub": lambda image, label: {"img": image, "label": label},
}


@pytest.mark.parametrize("size", [(16, 16), (16, 24)], ids=["resident", "streamed"])
def test_a_data_set_in_any_form_trains_as_its_folder_does(size):
    sets = folders(size)
    expected = moco.train(None, settings(SCORED, "data.name=folder data.root=images out=folder"))
    for name, form in FORMS.items():
        given = {key: Hub(form(*item) for item in dataset) for key, dataset in sets.items()}
        found = moco.train(None, settings(SCORED, f"out={name}"), **given)
        assert untimed(found.metrics()) == untimed(expected.metrics()), name
    assert found.summary["split"] == "validation"


def test_held_out_content_is_not_trained_on_and_changed_items_are_refused(capsys):
    sets = {key: list(dataset) for key, dataset in folders().items()}
    sets["dataset"].append(sets["held_out"][0])
    moco.train(None, settings(SCORED, "out=run"), **sets)
    assert "Left out 1 of 49" in capsys.readouterr().err
    sets["dataset"][3] = Image.new("RGB", (16, 16)), 0
    with pytest.raises(moco.MocoError, match=r"1 altered \(train item 3\)"):
        moco.train(None, settings(SCORED, "out=run"), **sets)


@pytest.mark.parametrize(
    "views",
    [
        v2.Compose(
            [v2.ToImage(), v2.RandomResizedCrop(12), v2.ColorJitter(0.4), v2.ToDtype(torch.float32, scale=True)]
        ),
        (transforms.RandAugment(), transforms.RandomHorizontalFlip()),
        lambda image: [image, image.rotate(random.uniform(0, 90))],
    ],
    ids=["v2", "pair", "list"],
)
def test_any_transform_is_replayed_exactly(views):
    image_folder(Path("images"))
    folder = "data.name=folder data.root=images data.stream=true method.momentum=1"
    summary = moco.train(None, settings(folder, SCORED), views=views).summary
    assert summary["drift_worst"] < 1e-9 and summary["knn"] > 90


def test_the_exports_are_listed_for_editors():
    assert {"train", "open_run", "register", "Policy", "info_nce"} <= set(dir(moco))
    assert all(getattr(moco, name) for name in moco.__all__)


def in_a_cell(source, name):
    exec(f"import torch\nfrom torchvision.transforms import Lambda\n{source}", cell := {"__name__": "__main__"})
    return code_hash(cell[name])


@pytest.mark.parametrize(
    "source",
    [
        "class T:\n    def __init__(self, angle): self.angle = angle\nx = T({})",
        "class x(torch.nn.Module):\n    def forward(self, inputs): return inputs * {}",
        "GAP = {}\ndef helper(): return GAP\ndef x(): return [helper() for _ in 'a']",
        "x = Lambda((lambda angle: lambda image: image.rotate(angle))({}))",
        "torch.manual_seed(0)\nx = torch.nn.Linear(2, 2)\nx.bias.requires_grad_(bool({}))",
        "torch.manual_seed({})\nx = torch.nn.Linear(2, 2)",
    ],
)
def test_objects_that_print_alike_are_told_apart(source):
    assert in_a_cell(source.format(0), "x") == in_a_cell(source.format(0), "x") != in_a_cell(source.format(1), "x")


def test_an_object_is_the_same_in_another_process():
    script = "import timm, torch; from torchvision.transforms import v2; from moco.config.code_hash import code_hash; "
    script += "torch.manual_seed(0); "
    script += "print(code_hash([timm.create_model('test_resnet'), v2.RandAugment(), lambda: {'a', 'b'}]))"
    first, second = (start("-c", script, PYTHONHASHSEED=seed) for seed in "12")
    assert finish(first) == finish(second)


def test_a_held_out_folder_that_lacks_a_class_is_matched_by_name():
    root = image_folder(Path("images"))
    shutil.rmtree(root / "test/blue")
    sets = {"dataset": ImageFolder(root / "train"), "held_out": ImageFolder(root / "test")}
    assert moco.train(None, settings(SCORED), **sets).summary["knn"] == 100


def test_normalising_unscaled_pixels_is_refused():
    views = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([0.5], [0.2])])
    with pytest.raises(moco.MocoError, match="scale=True"):
        moco.train(None, settings(), views=views)
