import errno
import fcntl
import os
from pathlib import Path

import pytest

from moco.errors import MocoError
from moco.system.files import exclusive
from tests.helpers import finish, start

pytestmark = pytest.mark.filterwarnings("ignore:flock not supported")


def fail_flock(monkeypatch, code):
    def flock(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


def test_a_file_system_without_flock_still_has_one_writer_at_a_time(monkeypatch):
    fail_flock(monkeypatch, errno.ENOSYS)
    for _ in range(2):
        with (
            exclusive(Path("run"), 0),
            pytest.raises(MocoError, match=r"Another command is writing to run\..* remove run/\.lock"),
            exclusive(Path("run"), 0),
        ):
            pass


def test_a_file_system_that_refuses_locks_is_named(monkeypatch):
    fail_flock(monkeypatch, errno.ENOLCK)
    with pytest.raises(MocoError, match=r"Cannot lock run/\.lock: No locks available\. Choose"), exclusive(Path("run")):
        pass


def test_a_failure_under_the_lock_is_not_blamed_on_it():
    with pytest.raises(FileNotFoundError), exclusive(Path("run")):
        Path("absent").read_text()


@pytest.mark.parametrize("has_flock", [True, False])
def test_the_lock_dies_with_its_holder(monkeypatch, has_flock):
    script = "import fcntl, os, pathlib\nfrom moco.system.files import exclusive\n"
    if not has_flock:
        fail_flock(monkeypatch, errno.ENOSYS)
        script += f"def flock(*_): raise OSError({errno.ENOSYS}, '')\nfcntl.flock = flock\n"
    finish(start("-c", script + "with exclusive(pathlib.Path('run')): os._exit(9)"), 9)
    assert Path("run/.lock").exists()
    with exclusive(Path("run")):
        pass
