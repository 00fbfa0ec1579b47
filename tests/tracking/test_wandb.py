import io
import json
import os
import re
import shlex
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import wandb
from PIL import Image
from safetensors.torch import load

from moco.commands.main import main
from moco.errors import MocoError
from moco.runs import checkpoint
from moco.runs.folder import RunFolder
from moco.runs.recorder import Recorder
from tests.helpers import assert_identical, config, finish, run, start, words
from tests.tracking.wandb_server import wandb_server

# Prints what the real client made of our settings and its own. Each argument is one launch of the same run.
LAUNCHES = """
import json, logging, sys, wandb
from pathlib import Path
from moco.config import recipes
from moco.config.parse import from_words
from moco.runs.wandb_logger import WandbLogger
logging.getLogger("moco").setLevel("INFO")
logging.getLogger("moco").addHandler(logging.StreamHandler(sys.stdout))
Path("my run").mkdir(exist_ok=True)
run_id = None
for launch, text in enumerate(sys.argv[1:]):
    remote = WandbLogger(recipes.load(None, from_words(text.split())), Path("my run"), run_id)
    names = ("offline", "project", "entity", "group", "tags", "name", "job_type", "id", "dir")
    print("RUN", json.dumps(wandb.run and {name: getattr(wandb.run, name) for name in names}))
    for step in range(5):
        remote.log({"step": 5 * launch + step})
    remote.finish()
    run_id = remote.id
"""


@pytest.fixture(autouse=True)
def no_preferences(monkeypatch, tmp_path):
    for name in os.environ.keys() - {"WANDB_ERROR_REPORTING"}:
        if name.startswith("WANDB_"):
            monkeypatch.delenv(name)
    for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))


@pytest.fixture
def client(monkeypatch):
    """Stand-ins for what would reach a server, logged in."""
    mock = MagicMock()
    mock.init.return_value.id, mock.init.return_value.dir = "given-by-agent", "wandb/offline-run/files"
    for name in ("init", "login", "setup"):
        monkeypatch.setattr(wandb, name, getattr(mock, name))
    return mock


def asked(client):
    return [call.kwargs["settings"] for call in client.init.call_args_list]


def logged(client):
    return [call.args[0] for call in client.init.return_value.log.call_args_list]


def launched(*launches, **environment):
    output = finish(start("-c", LAUNCHES, *launches, **environment))
    assert "W&B failed" not in output
    return [json.loads(line) for line in re.findall(r"^RUN (.*)", output, re.M)], output


@pytest.mark.parametrize(
    ("mode", "logged_in", "expected"),
    [
        ("auto", True, "online"),
        ("auto", False, None),
        ("online", False, "offline"),
        ("offline", True, "offline"),
        ("disabled", True, None),
    ],
)
def test_the_mode_is_chosen_before_init_and_never_prompts(client, mode, logged_in, expected):
    client.login.return_value = logged_in
    run(f"wandb.mode={mode}")
    assert [settings.mode for settings in asked(client)] == [expected] * bool(expected)
    assert all(call.kwargs["prompt"] is False for call in client.login.call_args_list)


def test_rows_carry_their_step_as_a_field_and_settings_have_no_dots(client):
    run("out=run")
    remote, options = client.init.return_value, client.init.call_args.kwargs
    assert logged(client) == RunFolder("run").rows()
    assert not any(call.kwargs for call in remote.log.call_args_list)
    remote.define_metric.assert_called_once_with("*", step_metric="step")
    remote.finish.assert_called_once_with(exit_code=0)
    assert options["config"]["queue_size"] == 80 and not any("." in key for key in options["config"])


def test_a_failed_run_is_finished_and_resumed_under_the_id_that_wandb_reported(client):
    for _ in range(2):
        with pytest.raises(MocoError, match="diverged"):
            run("out=run train.lr=1e30")
    first, second = asked(client)
    assert first.run_id.isalnum() and (second.run_id, second.resume) == ("given-by-agent", "allow")
    assert checkpoint.load(Path("run/checkpoint.pt"))["tracking"]["wandb_id"] == "given-by-agent"
    assert [call.kwargs for call in client.init.return_value.finish.call_args_list] == [{"exit_code": 1}] * 2


@pytest.mark.parametrize("failing", ["login", "init", "log", "finish"])
def test_a_wandb_failure_never_ends_a_run(client, failing, caplog):
    getattr(client if failing in ("login", "init") else client.init.return_value, failing).side_effect = OSError("down")
    assert run("out=run")["steps"] == len(RunFolder("run").rows()) == 6
    assert caplog.text.count("W&B failed (down)") == 1


def test_the_real_client_offline():
    output = finish(start("-m", "moco", "train", *words("out=run wandb.mode=offline")))
    (log,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert f"wandb sync {log.parent.absolute()}" in output and "W&B failed" not in output
    assert b"gradient_cosine" in log.read_bytes() and b"queue_size" in log.read_bytes()


def test_the_pieces_of_a_continued_offline_run_add_up_on_the_server():
    _, output = launched("wandb.mode=offline", "wandb.mode=offline")
    commands = [shlex.split(line) for line in re.findall(r"To upload this W&B log: (.*)", output)]
    with wandb_server() as (address, history):
        for command in commands:
            finish(start("-m", *command, WANDB_BASE_URL=address, WANDB_API_KEY="0" * 40))
    rows = {offset: json.loads(line) for offset, line in history.items()}
    assert [(offset, row["_step"], row["step"]) for offset, row in rows.items()] == [(n, n, n) for n in range(10)]


def test_wandb_offline_and_wandb_disabled_are_obeyed():
    finish(start("-m", "wandb", "offline"))
    (found,), _ = launched("")
    assert (found["offline"], found["project"], found["name"], found["job_type"]) == (True, "moco", "my run", "train")
    assert Path(found["dir"]).is_relative_to(Path("my run").absolute())
    finish(start("-m", "wandb", "disabled"))
    (silent, insisted), _ = launched("", "wandb.mode=offline")
    assert silent is None and insisted["offline"]


def test_wandbs_variables_win_over_our_defaults_and_lose_to_our_settings(tmp_path):
    theirs = {"MODE": "offline", "ENTITY": "e", "RUN_GROUP": "g", "TAGS": "a,b", "NAME": "n", "JOB_TYPE": "j"}
    theirs |= {"PROJECT": "p", "RUN_ID": "i", "DIR": tmp_path / "elsewhere"}
    ours = "wandb.project=mine wandb.entity=me wandb.group=us wandb.tags=c"
    (first, second), _ = launched("", ours, **{f"WANDB_{name}": str(value) for name, value in theirs.items()})
    names = ("entity", "group", "tags", "name", "job_type", "id")
    assert [first[name] for name in ("project", *names)] == ["p", "e", "g", ["a", "b"], "n", "j", "i"]
    assert [second[name] for name in ("project", *names)] == ["mine", "me", "us", ["c"], "n", "j", "i"]
    assert Path(first["dir"]).is_relative_to(tmp_path / "elsewhere")


def test_the_setting_online_wins_over_a_preference_for_offline():
    with wandb_server() as (address, history):
        server = {"WANDB_BASE_URL": address, "WANDB_API_KEY": "0" * 40}
        (found,), _ = launched("wandb.mode=online", WANDB_MODE="offline", **server)
    assert not found["offline"] and len(history) == 5


def test_an_agent_is_told_the_rows_and_summary_of_a_finished_folder(client, monkeypatch):
    trial = "out=run eval.metrics=knn eval.during=0"
    summary = run(trial, "wandb.mode=disabled data.held_out=validation")
    run(trial, "data.held_out=validation")
    client.init.assert_not_called()
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    assert main(["train", *words(trial)]) == 0
    assert logged(client) == RunFolder("run").rows() and logged(client)[-1]["knn"] == summary["knn"]
    client.init.return_value.summary.update.assert_called_once_with(summary)
    client.init.return_value.finish.assert_called_once_with(exit_code=0)


@pytest.mark.parametrize(("saved_id", "repeated"), [("given-by-agent", []), ("earlier", [{"step": 1}])])
def test_only_a_new_wandb_run_is_sent_the_rows_from_before_a_resume(client, saved_id, repeated):
    folder = RunFolder(".")
    folder.append({"step": 1})
    saved = {"metrics_bytes": folder.sync_metrics(), "wandb_id": saved_id}
    folder.append({"step": 2})
    Recorder(config(), folder, 1, 6, saved, None).close(None)
    assert logged(client) == repeated


def test_by_default_neither_samples_nor_weights_leave_the_machine(client):
    run("out=run")
    assert logged(client) == RunFolder("run").rows()
    client.init.return_value.log_artifact.assert_not_called()


def test_an_upload_that_fails_costs_no_metrics(client, caplog, monkeypatch):
    monkeypatch.setattr(wandb, "Image", MagicMock(side_effect=OSError("full")))
    summary = run("out=run wandb.upload=views,neighbours")
    assert logged(client) == RunFolder("run").rows() and "did not get the views (full)" in caplog.text
    client.init.return_value.summary.update.assert_called_once_with(summary)


def test_the_server_gets_the_views_the_neighbours_and_the_export_and_training_is_the_same():
    with wandb_server(uploads := {}) as (address, history):
        asked = words("out=run wandb.mode=online wandb.upload=views,neighbours,export")
        output = finish(start("-m", "moco", "train", *asked, WANDB_BASE_URL=address, WANDB_API_KEY="0" * 40))
    assert "Warning" not in output and "committed" in uploads
    rows = [json.loads(line) for line in history.values()]
    for name in ("views", "neighbours"):
        (path,) = [row[name]["path"] for row in rows if name in row]
        assert Image.open(io.BytesIO(uploads[path])).width > 900
    run("out=plain wandb.mode=disabled")
    assert main(["export", "plain", "plain.safetensors"]) == 0
    assert_identical(load(uploads["artifact/backbone.safetensors"]), load(Path("plain.safetensors").read_bytes()))
