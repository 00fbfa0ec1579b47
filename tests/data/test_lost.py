"""A run goes on after a file is lost, with the samples that it began with."""

from pathlib import Path

import pytest

from moco.commands.main import main
from moco.runs.folder import RunFolder
from moco.studies.evaluate import evaluate
from tests.helpers import image_folder, refused, trainer, words

LAYER = "data.name=folder data.root=images data.stream=true train.batch_size=8 train.checkpoint_every=1 out=run"
SKIP = "data.bad_files=skip"


def last_file(*layers):
    built = trainer(*layers)
    return Path(built.learner.planner.source.images.files.sample(built.order.ids(4)[0]).name)


@pytest.fixture
def stop(monkeypatch, capsys):
    """Trains until a file is missed, which goes as the first step is recorded."""

    def until_missed(path, *layers):
        append = RunFolder.append
        with monkeypatch.context() as patch:
            patch.setattr(RunFolder, "append", lambda *given: (path.unlink(missing_ok=True), append(*given)))
            assert f"{path} cannot be read" in refused(capsys, "train", *words(*layers))
        assert RunFolder("run").checkpoint.exists()

    image_folder(Path("images"))
    return until_missed


@pytest.mark.parametrize("split", ["test", "validation"])
def test_the_advised_setting_goes_on_from_the_checkpoint(stop, split, capsys):
    layers = LAYER, f"data.held_out={split}"
    stop(lost := last_file(*layers), *layers)
    assert "1 removed" in refused(capsys, "train", *words(*layers))
    assert main(["train", *words(*layers, SKIP)]) == 0
    output = capsys.readouterr()
    assert "Resuming at step" in output.out and str(lost) in output.err and "stands in" in output.err
    assert RunFolder("run").summary()["steps"] == 6 and main(["train", *words(*layers, SKIP)]) == 0
    assert evaluate(Path("run"), {"eval.metrics": "knn", "eval.knn_k": "3"})["knn"] == 100


def test_files_that_were_skipped_at_the_start_stay_out_when_another_is_lost():
    image_folder(Path("images"))
    Path("images/train/red/1.png").write_bytes(b"")
    assert main(["train", *words(LAYER, SKIP)]) == 0
    RunFolder("run").summary_file.unlink()
    Path("images/train/red/2.png").write_bytes(b"")
    Path("images/train/blue/2.png").unlink()
    assert main(["train", *words(LAYER, SKIP)]) == 0


@pytest.mark.parametrize("pattern", ["test/red/0.png", "train/*/1?.png"])
def test_a_held_out_file_or_many_files_are_still_changed_data(stop, pattern, capsys):
    stop(last_file(LAYER), LAYER)
    for path in list(Path("images").glob(pattern)):
        path.unlink()
    assert "The data has changed" in refused(capsys, "train", *words(LAYER, SKIP))
