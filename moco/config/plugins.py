"""Importing the user's parts: from installed packages, and from files or modules that a command line names."""

import sys
import traceback
from collections.abc import Iterable
from functools import cache
from importlib import import_module, metadata, util
from pathlib import Path
from types import ModuleType

from moco.config.registry import FROM_FILE, digest
from moco.errors import MocoError

_LOADED: dict[str, ModuleType] = {}  # by the name or path that would load each in another process
_SOURCES: dict[str, bytes] = {}  # of the files, as they were loaded
_PACKAGES: set[str] = set()  # the top-level module of every plugin, also of one that failed to load


@cache
def _load_installed() -> None:
    for entry in metadata.entry_points(group="moco.plugins"):
        _PACKAGES.add(entry.module.partition(".")[0])
        try:
            entry.load()
        except Exception as error:
            package = entry.dist.name if entry.dist else entry.module
            raise MocoError(
                f"The installed plugin {package} cannot be loaded ({error}). Fix it, or uninstall it."
            ) from error


def _load_file(path: Path) -> None:
    if not path.is_file():
        raise MocoError(f"--plugin {path}: there is no such file.")
    source = path.read_bytes()
    if source == _SOURCES.get(str(path)) and str(path) in _LOADED:
        return
    try:
        code = compile(source, path, "exec")  # cached bytecode could miss an edit
    except SyntaxError as error:
        raise MocoError(f"--plugin {path}, line {error.lineno}: {error.msg}.") from error
    # Under a name of its own, since a file called random.py must not stand in for the library's.
    module = ModuleType(f"{FROM_FILE}{digest(bytes(path))}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    _PACKAGES.add(module.__name__)
    sys.path.append(str(path.parent))  # for the files beside it
    exec(code, vars(module))
    _LOADED[str(path)], _SOURCES[str(path)] = module, source


def load(plugins: str | Path | Iterable[str | Path] = ()) -> None:
    """Each is a module's name, or a .py file, which is run again if it has changed."""
    _load_installed()
    for plugin in map(str, [plugins] if isinstance(plugins, str | Path) else plugins):
        package = plugin.partition(".")[0]
        if plugin.endswith(".py"):
            _load_file(Path(plugin).expanduser().resolve())
        elif all(map(str.isidentifier, plugin.split("."))) and util.find_spec(package):
            _PACKAGES.add(package)
            _LOADED[plugin] = import_module(plugin)
        else:
            raise MocoError(f"--plugin {plugin} is neither a .py file nor a module that Python can import.")


def arguments() -> list[str]:
    """For another process to load the same."""
    return [f"--plugin={name}" for name in _LOADED]


def passed_through_one(error: BaseException | None) -> BaseException | None:
    """The error, or the nearest cause of it, whose traceback has a line of a plugin."""
    while error is not None:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(module.partition(".")[0] in _PACKAGES for module in modules):
            return error
        error = error.__cause__
    return None
