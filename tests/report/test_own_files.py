"""We replace or delete only what we wrote."""

import errno
import shutil
from pathlib import Path

import pytest

from moco.commands.main import main
from moco.errors import MocoError
from moco.runs.folder import RunFolder
from moco.system.files import OwnFiles, atomic, require_new
from moco.system.formats import write_json
from tests.helpers import refused, run, words
from tests.report.test_comparison import make_run


@pytest.mark.parametrize("name", ["results.csv", "results.tex", "report.html"])
@pytest.mark.parametrize("command", ["sweep seed=0,1 out=here", "ablate out=here", "report run out=here", "report run"])
def test_a_users_file_stops_the_command_before_any_work(capsys, command, name):
    make_run("run", 60)
    folder = Path("here" if "here" in command else "run")
    folder.mkdir(exist_ok=True)
    (folder / name).write_text("mine")
    before = set(folder.iterdir())
    assert f"{name} is in the way" in refused(capsys, *command.split())
    assert (folder / name).read_text() == "mine" and set(folder.iterdir()) == before


def test_a_file_is_ours_until_it_is_edited_and_a_link_never_is():
    files = OwnFiles(Path(), lambda name, content: content.startswith(b"earlier"))
    Path("a").write_text("earlier")
    files.write("a", b"earlier, first")
    files.write("a", b"earlier, second")
    Path("a").write_text("earlier, with my notes")
    Path("link").symlink_to("nowhere")
    for name in ("a", "link"):
        files.remove(name)
        with pytest.raises(MocoError, match="in the way"):
            files.write(name, b"third")
    with pytest.raises(MocoError, match="exists already"):
        require_new(Path("link"))
    assert Path("a").read_text() == "earlier, with my notes" and Path("link").is_symlink()


def test_an_earlier_releases_report_is_replaced_and_only_its_own_figures_removed():
    make_run("run", 60)
    earlier = {
        "report.html": '<!doctype html><html lang="en"><title>run</title><style>body { font: 15px/1.5 system-ui',
        "results.csv": "steps,knn,status,folder\r\n6,60,finished,run\r\n",
        "figures/harm.pdf": "ours",
        "figures/learning.pdf": "ours",
        "figures/mine.pdf": "mine",
    }
    Path("run/figures").mkdir()
    for name, text in earlier.items():
        Path("run", name).write_bytes(text.encode())
    write_json(Path("run/.report.json"), {"figures": ["harm.pdf", "learning.pdf", "../config.yaml"]})
    assert main(["report", "run", "--no-neighbours"]) == 0
    unchanged = [
        name
        for name, text in earlier.items()
        if Path("run", name).exists() and Path("run", name).read_bytes() == text.encode()
    ]
    assert unchanged == ["figures/mine.pdf"] and not Path("run/figures/harm.pdf").exists()
    assert Path("run/config.yaml").exists()


def test_training_replaces_no_file_that_lies_in_its_way(capsys):
    run("train.steps=1 out=first")
    for name, settings in {
        "trained_on.npz": "train.extend=first train.steps=2",
        "details.json": "",
        "best.pt": "eval.metrics=knn data.held_out=validation train.keep=best",
    }.items():
        for with_recipe in (False, True):
            shutil.rmtree("here", ignore_errors=True)
            Path("here").mkdir()
            Path("here", name).write_text("mine")
            if with_recipe:
                shutil.copy("first/config.yaml", "here")
            assert f"{name} exists" in refused(capsys, "train", *words(settings, "out=here"))
            assert Path("here", name).read_text() == "mine"


def test_a_users_recipe_outlives_several_failed_starts():
    Path("config.yaml").write_text("# mine")
    for device in ("cuda", "cpu", "auto"):
        RunFolder(".").write_config({"train": {"device": device}})
    assert Path("config.given.yaml").read_text() == "# mine"


def test_a_read_only_disk_gets_a_sentence(monkeypatch):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    with monkeypatch.context() as patch, pytest.raises(MocoError, match="Cannot write a: Read-only file system"):
        patch.setattr(Path, "open", read_only)
        patch.setattr(Path, "unlink", read_only)
        with atomic(Path("a")):
            pass


def test_eval_on_a_read_only_run_prints_its_scores_and_says_that_they_are_not_saved(capsys, monkeypatch):
    run("train.steps=1 out=run")
    open_file = Path.open

    def read_only(path, mode="r", *arguments, **options):
        if path.parent.name == "run" and "r" not in mode:
            raise OSError(errno.EROFS, "Read-only file system")
        return open_file(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", read_only)
    assert main(["eval", "run", "eval.metrics=knn"]) == 0
    output = capsys.readouterr()
    assert "knn" in output.out and "The scores were not saved. Cannot write run/eval-" in output.err
    assert "Read-only file system. Choose another `out`" in refused(capsys, "report", "run")
