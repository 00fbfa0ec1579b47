"""Check that a module of the package imports only from its own layer and those above it."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = [
    "errors files formats signals private device kernels pretrained",
    "config distributed",
    "losses models memory data",
    "migrations checkpoint weights inherited start tracking",
    "methods evaluation",
    "training",
    "parts build run trained evaluate export embed sweep report",
    "cli __main__ __init__",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}


def _imports(path: Path) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, f"{'.' * node.level}{node.module}.{alias.name}") for alias in node.names)


def violations(package: Path) -> Iterator[str]:
    for path in sorted(package.rglob("*.py")):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        if own not in LEVEL:
            yield f"{path}: {own} is in no layer"
            continue
        for line, name in _imports(path):
            upwards = name.startswith("moco.") and LEVEL.get(name.split(".")[1], len(LAYERS)) > LEVEL[own]
            if upwards or name.startswith(".") or (name.startswith("torch.distributed") and own != "distributed"):
                yield f"{path}:{line}: {own} must not import {name}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).resolve().parents[1] / "moco")) or None)
