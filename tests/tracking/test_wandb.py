import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from moco import checkpoint
from moco.errors import MocoError
from moco.tracking.folder import RunFolder
from tests.helpers import finish, run, start, words


@pytest.fixture
def client(monkeypatch):
    """A stand-in for the wandb module, logged in."""
    mock = MagicMock()
    mock.init.return_value.id, mock.init.return_value.dir = "given-by-agent", "wandb/offline-run/files"
    monkeypatch.setitem(sys.modules, "wandb", mock)
    monkeypatch.delenv("WANDB_MODE")
    return mock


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
    assert [call.kwargs["mode"] for call in client.init.call_args_list] == [expected] * bool(expected)
    assert all(call.kwargs["prompt"] is False for call in client.login.call_args_list)


def test_rows_carry_their_step_as_a_field_and_settings_have_no_dots(client):
    run("out=run")
    remote, options = client.init.return_value, client.init.call_args.kwargs
    assert [call.args[0] for call in remote.log.call_args_list] == RunFolder("run").rows()
    assert not any(call.kwargs for call in remote.log.call_args_list)
    remote.define_metric.assert_called_once_with("*", step_metric="step")
    remote.finish.assert_called_once_with(exit_code=0)
    assert options["config"]["queue_size"] == 80 and not any("." in key for key in options["config"])


def test_a_failed_run_is_finished_and_resumed_under_the_id_that_wandb_reported(client):
    for _ in range(2):
        with pytest.raises(MocoError, match="diverged"):
            run("out=run train.lr=1e30")
    first, second = (call.kwargs for call in client.init.call_args_list)
    assert first["id"].isalnum() and (second["id"], second["resume"]) == ("given-by-agent", "allow")
    assert checkpoint.load(Path("run/checkpoint.pt"))["tracking"]["wandb_id"] == "given-by-agent"
    assert [call.kwargs for call in client.init.return_value.finish.call_args_list] == [{"exit_code": 1}] * 2


@pytest.mark.parametrize("failing", ["login", "init", "log", "finish"])
def test_a_wandb_failure_never_ends_a_run(client, failing, caplog):
    getattr(client if failing in ("login", "init") else client.init.return_value, failing).side_effect = OSError("down")
    assert run("out=run")["steps"] == len(RunFolder("run").rows()) == 6
    assert caplog.text.count("W&B failed (down)") == 1


def test_the_real_client_offline(tmp_path):
    home = {name: str(tmp_path) for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")}
    output = finish(start("-m", "moco", "train", *words("out=run wandb.mode=offline"), **home))
    (log,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert f"wandb sync {log.parent.absolute()}" in output and "W&B failed" not in output
    assert b"gradient_cosine" in log.read_bytes() and b"queue_size" in log.read_bytes()
