"""Arguments and error messages. Torch is imported only once the settings have been accepted, or by a plugin."""

import argparse
import io
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata

from moco.commands import ablate, embed, evaluate, export, preview, report, search, sweep, train
from moco.commands.listing import listing
from moco.config import plugins
from moco.errors import MocoError, Stopped, suggestion
from moco.system.printing import printing

COMMANDS = {
    "preview": preview,
    "train": train,
    "sweep": sweep,
    "ablate": ablate,
    "report": report,
    "eval": evaluate,
    "export": export,
    "embed": embed,
    "search": search,
}


def _plugin_option() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("moco", add_help=False, allow_abbrev=False)
    described = "a .py file or a module that registers parts; may be given more than once"
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE", help=described)
    return parser


def _parser(for_help: bool) -> argparse.ArgumentParser:
    parts = listing() if for_help else None
    style = {"parents": [_plugin_option()], "allow_abbrev": False, "formatter_class": argparse.RawTextHelpFormatter}
    parser = argparse.ArgumentParser("moco", description="Momentum contrast.", epilog=parts, **style)  # type: ignore[arg-type]
    version = next((found.version for found in metadata.distributions(name="moco")), "from a checkout")
    parser.add_argument("--version", action="version", version=f"moco {version}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary, epilog = str(module.__doc__).partition("\n")[0], parts if module in (train, sweep) else None
        module.declare(commands.add_parser(name, help=summary, description=module.__doc__, epilog=epilog, **style))  # type: ignore[arg-type]
    return parser


def _run(arguments: Sequence[str]) -> None:
    early, words = _plugin_option().parse_known_args(arguments)
    plugins.load(early.plugin)
    words = words if words and words != ["help"] else ["--help"]
    parser = _parser(for_help="--help" in words or "-h" in words)
    if words[0] not in COMMANDS and not words[0].startswith("-"):
        parser.error(f"{words[0]} is not a command.{suggestion(words[0], COMMANDS)} Choose from {', '.join(COMMANDS)}.")
    options, rest = parser.parse_known_args(words)  # `--key=value` is a setting
    if options.command is None or (rest and "settings" not in options):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.settings = [*getattr(options, "settings", ()), *rest]
    COMMANDS[options.command].run(options)


_MEMORY_ADVICE = (
    "If training had begun, set train.micro_batch, or lower queue.size or data.size. If the data was still being "
    "read, set data.stream=true for images, or choose fewer files with data.files."
)


def _fail(message: object, code: int = 1) -> int:
    print(f"moco: {message}", file=sys.stderr)
    return code


def _explain(error: Exception) -> int:
    if (foreign := plugins.passed_through_one(error)) and not isinstance(foreign, MocoError):
        traceback.print_exception(foreign)
        return _fail(error if isinstance(error, MocoError) else f"{type(error).__name__} in a plugin: {error}")
    if isinstance(error, MocoError | OSError):
        return _fail(error)
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in ("out of memory", "allocate memory")):
        return _fail(f"Out of memory. {_MEMORY_ADVICE}\n{error}")
    raise error


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        with printing():
            _run(sys.argv[1:] if arguments is None else arguments)
    except SystemExit as ended:  # argparse's, after the help or a wrong argument
        return int(ended.code or 0)
    except Stopped as stop:
        return _fail(stop, stop.exit_code)
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    except Exception as error:
        return _explain(error)
    return 0
