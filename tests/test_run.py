import errno
import io
import logging
import os
import pickle
import shutil
import signal
from pathlib import Path

import pytest
import torch

from moco.commands.main import main
from moco.errors import MocoError, Stopped
from moco.evaluation import material
from moco.runs import checkpoint
from moco.runs.folder import RunFolder
from moco.runs.progress import Display
from moco.system.files import exclusive
from tests.helpers import ROOT, finish, image_folder, refused, run, start, take_steps, trainer, wait_until, words
from tests.methods.test_resume import assert_same_run

LONG = "train.steps=60 train.checkpoint_every=7 eval.metrics=knn eval.during=1 refresh.policy=transport"


def test_the_demo_learns(capsys):
    assert main(["train", "out=demo"]) == 0
    folder = RunFolder("demo")
    summary, rows = folder.summary(), folder.rows()
    assert summary["knn"] > summary["knn_untrained"] + 2 and summary["loss"] < summary["chance"] - 1
    assert {"steps", "samples_per_second", "age", "drift", "torch_version", "device", "commit"} <= summary.keys()
    assert {"pair_accuracy", "spread", "queue_fill", "data_wait", "samples_per_second"} <= rows[1].keys()
    assert sum("knn" in row for row in rows) == 6 and folder.config().train.precision != "auto"
    output = capsys.readouterr()
    assert "global batch 128 (128 on each of 1" in output.out and "groups of 32" in output.out and not output.err


def test_a_run_survives_ctrl_c_sigterm_and_a_kill_with_no_row_lost_or_doubled():
    run(LONG, "out=whole")
    folder = RunFolder("cut")
    for number, rows, code in ((signal.SIGINT, 5, 130), (signal.SIGTERM, 15, 143), (signal.SIGKILL, 33, -9)):
        process = start(ROOT / "tools/train.py", *words(LONG, "out=cut"))
        wait_until(lambda rows=rows: len(folder.rows()) >= rows, process)
        process.send_signal(number)
        output = finish(process, code)
        if number != signal.SIGKILL:
            assert f"saved at step {checkpoint.load(folder.checkpoint)['step']}" in output and "Traceback" not in output
    with folder.metrics_file.open("a") as file:
        file.write('{"step": 99, "lo')
    run(LONG, "out=cut")
    assert_same_run("whole", "cut")


def test_a_signal_cuts_an_evaluation_short_and_the_rerun_repeats_it(monkeypatch):
    run("eval.metrics=knn eval.during=0 out=whole")
    encode, calls = material.encode_items, []

    def interrupted(*arguments, **options):
        calls.append(1)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGTERM)
        return encode(*arguments, **options)

    monkeypatch.setattr(material, "encode_items", interrupted)
    with pytest.raises(Stopped, match="step 6"):
        run("eval.metrics=knn eval.during=0 out=cut")
    run("eval.metrics=knn eval.during=0 out=cut")
    assert_same_run("whole", "cut")


def test_a_finished_run_is_left_alone_even_after_a_move_and_other_settings_are_refused(capsys):
    run("out=first")
    shutil.move("first", "moved")
    files = {path: path.read_bytes() for path in Path("moved").iterdir()}
    assert main(["train", "moved/config.yaml", "train.log_every=5"]) == 0
    assert "finished already" in capsys.readouterr().out
    assert "queue.size (80 there, 9 here)" in refused(capsys, "train", *words("out=moved queue.size=9"))
    assert files == {path: path.read_bytes() for path in Path("moved").iterdir()} and not Path("first").exists()


def test_someone_elses_files_are_not_overwritten(capsys):
    Path("theirs").mkdir()
    Path("theirs/checkpoint.pt").write_text("precious")
    assert "Choose another `out`" in refused(capsys, "train", *words("out=theirs"))
    assert Path("theirs/checkpoint.pt").read_text() == "precious"


def test_a_users_own_config_in_the_run_folder_is_kept():
    mine = "# my notes\ntrain: {steps: 1}\neval: {metrics: []}\nout: .\n"
    Path("config.yaml").write_text(mine)
    assert main(["train", "config.yaml"]) == 0 and Path("config.given.yaml").read_text() == mine


def test_two_commands_cannot_write_one_folder(capsys):
    with exclusive(Path("busy")):
        assert "Another command is writing" in refused(capsys, "train", *words("out=busy"))


def test_changed_data_is_refused_on_resume(capsys):
    layers = ("data.name=folder data.root=images out=run",)
    image_folder(Path("images"))
    run(*layers)
    Path("run/summary.json").unlink()
    Path("images/train/red/0.png").unlink()
    assert "1 removed (train/red/0.png)" in refused(capsys, "train", *words(*layers))


def test_a_full_disk_stops_the_run_and_leaves_the_last_checkpoint(capsys, monkeypatch):
    class Full(io.FileIO):
        def write(self, content):
            super().write(content[:100])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    opened = Path.open

    def filling(path, *arguments, **options):
        full = path.name == ".checkpoint.pt.partial" and len(RunFolder("run").rows()) > 2
        return Full(path, "w") if full else opened(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", filling)
        assert "No space left on device" in refused(capsys, "train", *words("out=run train.checkpoint_every=2"))
    assert checkpoint.load(Path("run/checkpoint.pt"))["step"] == 2 and not list(Path("run").glob("*.partial"))
    assert run("out=run")["steps"] == 6


def test_divergence_stops_the_run_before_the_queue_or_the_checkpoint_is_spoilt(capsys):
    assert "diverged at step" in refused(capsys, "train", *words("out=run train.lr=1e30 train.checkpoint_every=1"))
    assert checkpoint.is_finite(checkpoint.load(Path("run/checkpoint.pt")))
    built = trainer("train.lr=1e30")
    with pytest.raises(MocoError, match="the loss is not finite"):
        take_steps(built, 6)
    assert built.learner.method.store.bucket.features.isfinite().all()


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_loading_runs_no_code_and_refuses_damage_and_later_formats():
    torch.save({"format": 1, "method": Payload()}, "trap.pt")
    Path("pickle.pt").write_bytes(pickle.dumps(Payload(), 2))
    Path("cut.pt").write_bytes(Path("trap.pt").read_bytes()[:50])
    torch.save({"format": 99}, "later.pt")
    for name, message in (("trap", "run code"), ("pickle", "run code"), ("cut", "damaged"), ("later", "format 99")):
        with pytest.raises(MocoError, match=message):
            checkpoint.load(Path(f"{name}.pt"))
    assert not Path("ran").exists()


def test_collapse_is_warned_of_once_and_a_rising_loss_is_not(caplog):
    display = Display(0, 100)
    with caplog.at_level(logging.WARNING):
        for step in range(1, 9):
            display.show({"step": step, "loss": step, "spread": 0.5})
        assert not caplog.text
        for step in range(9, 19):
            display.show({"step": step, "loss": 5.0, "spread": 1e-4})
    assert caplog.text.count("collapsed") == 1


def test_a_terminal_gets_a_bar_with_the_time_left(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    run()
    output = capsys.readouterr().out
    assert "━" in output and "left" in output and "chance" in output
