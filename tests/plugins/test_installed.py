"""The wheel outside the checkout, with a plugin of all eight kinds and a second package that adds a loss."""

import csv
import os
import shutil
import sysconfig
from pathlib import Path

import pytest

from moco.runs.folder import RunFolder
from tests.helpers import ROOT, finish, start, untimed, wait_until, words

SEVEN = "model.backbone=tiny method.name=doubled method.loss=softened refresh.policy=at_random "
SEVEN += "data.name=cells augment.views=shaken eval.metrics=[margin,knn] eval.during=0 train.lr=0.003"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("wheels")
    skipped = shutil.ignore_patterns(".*", "build", "tests", "docs", "*.egg-info")
    shutil.copytree(
        ROOT,
        root / "moco",
        ignore=lambda at, names: skipped(at, names) | ({"runs", "sweeps"} if at == str(ROOT) else set()),
    )
    (root / "second").mkdir()
    shutil.copy(ROOT / "examples/decoupled.py", root / "second/moco_decoupled.py")
    (root / "second/pyproject.toml").write_text(
        '[project]\nname = "moco-decoupled"\nversion = "1"\nentry-points."moco.plugins".decoupled = "moco_decoupled"\n'
    )
    for name in ("moco", "second"):
        build = (
            f"import os, setuptools.build_meta as b; os.chdir({str(root / name)!r}); b.build_wheel('../{name}.dist')"
        )
        finish(start("-c", build))
        shutil.unpack_archive(next(root.glob(f"{name}.dist/*.whl")), root / f"{name}.site", "zip")
    return root


def python(site, *arguments, second=False):
    """-S keeps the checkout out."""
    path = [site / "moco.site", *[site / "second.site"] * second, sysconfig.get_path("purelib")]
    return start("-S", *arguments, PYTHONPATH=os.pathsep.join(map(str, path)))


def test_the_wheel_has_its_recipes_pages_and_types(site):
    assert "15 trials" in finish(python(site, "-m", "moco", "sweep", "queue_size", "--dry-run"))
    for name in ("recipes/fashion.yaml", "studies/report/page.html", "py.typed", "__init__.pyi", "runs/api.py"):
        assert (site / "moco.site/moco" / name).exists()


def test_a_plugin_is_killed_and_resumes_exactly_sweeps_on_two_processes_and_is_reported_without_it(site):
    shutil.copy(Path(__file__).with_name("all_kinds.py"), "mine.py")

    def moco(command, *layers, more=()):
        return python(
            site, "-m", "moco", command, "--plugin", "mine.py", *more, *words(SEVEN, "train.steps=12", *layers)
        )

    cut = moco("train", "out=cut train.checkpoint_every=4")
    wait_until(lambda: len(RunFolder("cut").rows()) > 6, cut)
    cut.kill()
    finish(cut, -9)
    assert "Resuming at step" in finish(moco("train", "out=cut train.checkpoint_every=4"))
    finish(moco("train", "out=whole"))
    assert untimed(RunFolder("cut").rows()) == untimed(RunFolder("whole").rows())

    given = [word.replace("'", "").replace(" ", "") for word in words(SEVEN, "train.steps=12 out=sweep")]
    finish(python(site, "-m", "moco", "sweep", "--plugin=mine.py", "--nproc=2", "tiny.width=8,4", *given))
    shared = RunFolder(next(Path("sweep").glob("tiny.width=8-*")))
    assert shared.summary()["processes"] == 2
    losses = ([row["loss"] for row in folder.rows()[1:]] for folder in (shared, RunFolder("whole")))
    assert next(losses) == pytest.approx(next(losses), rel=1e-3)
    Path("mine.py").unlink()
    assert "Highest margin: tiny.width=" in finish(python(site, "-m", "moco", "report", "sweep"))
    assert [row["tiny.width"] for row in csv.DictReader(Path("sweep/results.csv").read_text().splitlines())] == [
        "8",
        "4",
    ]


def test_a_second_package_adds_a_loss(site):
    finish(
        python(site, "-m", "moco", "train", *words("method.loss=decoupled out=run"), "decoupled.sigma=0.5", second=True)
    )
    assert "install moco_decoupled" in finish(python(site, "-m", "moco", "train", "run/config.yaml"), 1)
