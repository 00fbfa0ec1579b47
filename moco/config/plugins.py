"""Importing the user's parts: from installed packages, and from files or modules that a command line names."""

import sys
import traceback
from collections.abc import Iterable
from functools import cache
from importlib import import_module, metadata, util
from pathlib import Path
from types import ModuleType

from moco.config.registry import FROM_FILE
from moco.errors import MocoError

_LOADED: dict[str, ModuleType] = {}  # by what another process has to be told
_FAILED: set[str] = set()


@cache
def _installed() -> list[str]:
    """The top-level package of each."""
    entries = metadata.entry_points(group="moco.plugins")
    for entry in entries:
        entry.load()
    return [entry.module.partition(".")[0] for entry in entries]


def _from_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise MocoError(f"--plugin {path}: there is no such file.")
    # Under a name of its own, since a file called random.py must not stand in for the library's.
    spec = util.spec_from_file_location(f"{FROM_FILE}{len(_LOADED)}_{path.stem}", path)
    assert spec and spec.loader
    module = _LOADED[str(path)] = sys.modules[spec.name] = util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for the files beside it
    try:
        code = compile(path.read_bytes(), path, "exec")  # cached bytecode could miss an edit
    except SyntaxError as error:
        raise MocoError(f"--plugin {path}, line {error.lineno}: {error.msg}.") from error
    try:
        exec(code, vars(module))
    except BaseException:
        _FAILED.add(spec.name)
        del _LOADED[str(path)]  # a notebook may try again
        raise
    return module


def load(plugins: Iterable[str | Path] = ()) -> None:
    """Each is a .py file or a module's name, and is imported once."""
    _installed()
    for plugin in map(str, plugins):
        if plugin.endswith(".py"):
            if str(path := Path(plugin).expanduser().resolve()) not in _LOADED:
                _from_file(path)
        elif all(map(str.isidentifier, plugin.split("."))) and util.find_spec(plugin.partition(".")[0]):
            _LOADED[plugin] = import_module(plugin)
        else:
            raise MocoError(f"--plugin {plugin} is neither a .py file nor a module that Python can import.")


def arguments() -> list[str]:
    """For another process to load the same."""
    return [f"--plugin={name}" for name in _LOADED]


def passed_through_one(error: BaseException | None) -> BaseException | None:
    """The error, or the nearest cause of it, whose traceback has a line of a plugin."""
    packages = {*_installed(), *_FAILED, *(module.__name__.partition(".")[0] for module in _LOADED.values())}
    while error is not None:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(module.partition(".")[0] in packages for module in modules):
            return error
        error = error.__cause__
    return None
