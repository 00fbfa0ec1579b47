"""The commands. Torch is imported only once the settings have been accepted."""

import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from moco.config import recipes
from moco.config.parse import from_words
from moco.config.rules import check_launch
from moco.errors import MocoError, Stopped, suggestion

USAGE = {
    "train": "[RECIPE | FILE.yaml] [key=value ...]\n      Train, or continue. With no recipe: the digits demo.",
    "sweep": "(RECIPE key=a,b,c | SWEEP.yaml | STUDY) [key=value ...]\n      Train every combination, and compare."
    "\n      --dry-run lists the trials; --reuse copies finished ones from sweeps beside this one; --jobs=N runs N at"
    "\n      once; --nproc=N gives each N processes; --trial=I runs one alone.",
    "report": "RUN_OR_SWEEP\n      Print the results, and write report.html there.",
    "eval": "RUN [key=value ...]\n      Evaluate a run, an export or an official MoCo checkpoint, also on other data.",
    "export": "RUN OUT.safetensors\n      Write the backbone for use elsewhere.",
    "embed": "RUN INPUT OUT.npz\n      Write the features and names of a folder's files or a table's rows.",
}


def _usage(*commands: str) -> str:
    lines = "\n".join(f"  moco {command} {USAGE[command]}" for command in commands or USAGE)
    shipped = f"Recipes: {', '.join(recipes.names())}\nStudies, for sweep: {', '.join(recipes.names(recipes.STUDIES))}"
    return f"Usage:\n{lines}\n\n{shipped}\nSettings: docs/settings.md"


def _split(words: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    """The leading recipe or path, if there is one, and the settings after it."""
    named = words and not words[0].startswith("-") and ("=" not in words[0] or Path(words[0]).exists())
    return (words[0], words[1:]) if named else (None, words)


def _paths(command: str, words: Sequence[str], count: int) -> list[Path]:
    if len(words) != count:
        raise MocoError(f"Usage: moco {command} {USAGE[command]}")
    return [Path(word).expanduser() for word in words]


def _train(words: Sequence[str]) -> None:
    recipe, rest = _split(words)
    config = recipes.load(recipe, overrides := from_words(rest))
    check_launch(config, int(os.environ.get("WORLD_SIZE", 1)))
    from moco.runs.train import train
    from moco.studies.sweep.agent import for_agent

    train(for_agent(config, recipe, overrides))


def _sweep(words: Sequence[str]) -> None:
    from moco.studies.sweep.command import sweep

    sweep(words)


def _report(words: Sequence[str]) -> None:
    from moco.studies.report.command import report

    report(*_paths("report", words, 1))


def _evaluate(words: Sequence[str]) -> None:
    (path,), overrides = _paths("eval", words[:1], 1), from_words(words[1:])
    from moco.studies.evaluate import evaluate

    evaluate(path, overrides)


def _export(words: Sequence[str]) -> None:
    paths = _paths("export", words, 2)
    from moco.runs.export import export

    export(*paths)


def _embed(words: Sequence[str]) -> None:
    paths, overrides = _paths("embed", words[:3], 3), from_words(words[3:])
    from moco.runs.embed import embed

    embed(paths[0], paths[1], paths[2], overrides)


COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "train": _train,
    "sweep": _sweep,
    "report": _report,
    "eval": _evaluate,
    "export": _export,
    "embed": _embed,
}


class _Printer(logging.Handler):
    """Looks up the stream for each message, so that lines appear above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if os.environ.get("RANK", "0") == "0":
            warning = record.levelno >= logging.WARNING
            print("Warning: " * warning + record.getMessage(), file=sys.stderr if warning else sys.stdout, flush=True)


def _fail(message: object, code: int = 1) -> int:
    print(f"moco: {message}", file=sys.stderr)
    return code


def main(arguments: Sequence[str] | None = None) -> int:
    command, *words = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if {"-h", "--help"} & {command, *words} or command == "help":
        print(_usage(*{command} & USAGE.keys()))
        return 0
    if command not in COMMANDS:
        return _fail(f"{command} is not a command.{suggestion(command, COMMANDS)}\n{_usage()}", 2)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    log = logging.getLogger("moco")
    log.handlers, log.propagate = [_Printer()], False
    log.setLevel(logging.INFO)
    try:
        COMMANDS[command](words)
    except Stopped as stop:
        return _fail(stop, stop.exit_code)
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    except (MocoError, OSError) as error:
        return _fail(error)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "allocate memory")):
            raise
        return _fail(f"Out of memory. Lower train.batch_size, queue.size or data.size.\n{error}")
    return 0
