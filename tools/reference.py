"""Write the manual's generated pages: the settings from the schema, and the Python API from the source."""

import ast
import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from moco.config import registry
from moco.config.automatic import PLAIN
from moco.config.parse import FIELDS

ROOT = Path(__file__).resolve().parents[1]
SETTINGS = """# Settings

<!-- Written by tools/reference.py from moco/config/schema.py. -->

Give settings as `key=value` after a recipe, or in a YAML file that names its base with `recipe: fashion`. The
command line wins over the file, the file over its base, and what is left unset has the default below, which is the
digits demo's. `--key=value` and `queue_size` for `queue.size` are accepted too. Write a list as `[knn,linear]` and
no value as `null`. Paths are relative to the working directory. A file may be up to 1 MB.
"""
API = """# Python API

<!-- Written by tools/reference.py from the source. -->

Every name that `import moco` gives. [Python and plugins](python.md) shows them in use.
Members that neither page names are internal.
"""
_TOPICS = {"runs": "Runs", "losses": "Losses", "memory": "Stores and staleness"}  # by folder
_OTHERS = "For your own parts"
# What users may rely on. A class that is not here and has no `__init__` is made from its fields.
_MEMBERS = {
    "Run": "summary settings metrics backbone",
    "Candidates": "features ids labels ages queries allowed weights",
    "Entries": "",
    "Queue": "negatives ids written add",
    "FeatureBucket": "entries labels ages add lookup first_groups refresh",
    "Policy": "refresh state_dict load_state_dict",
    "Source": "size inputs fingerprint labels benchmark views",
    "Batch": "step ids tags mine views",
    "Method": "views key_views forward after_step encode in_batch plan",
    "MocoError": "",
}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def _allowed(schema: dict[str, Any]) -> Iterator[str]:
    for inner in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from _allowed(inner)
    if "const" in schema:  # `auto` beside a boolean
        yield from (f"`{value}`" for value in (schema["const"], "true", "false"))
    yield from (f"`{value}`" for value in schema.get("enum", ()))
    yield from (f"{sign} {schema[name]:,}" for name, sign in _BOUNDS.items() if schema.get(name, 2**31) < 2**31)


def _row(key: str, field: FieldInfo) -> str:
    allowed = ", ".join(_allowed(TypeAdapter(field.rebuild_annotation()).json_schema()))
    if key != "model.backbone" and (named := registry.parts(key)):
        allowed = (
            ", ".join(f"`{part.name}`" for part in named if not part.foreign)
            + ", or [your own](python.md#your-own-parts)"
        )
    if key in PLAIN:
        allowed = ", ".join(filter(None, [allowed, "[`auto`](training.md#the-default-recipe)"]))
    default = json.dumps(field.default).replace('"', "")
    return f"| `{key}` | `{default}` | {allowed} | {field.description} |"


def settings_page() -> str:
    parts = [SETTINGS]
    for section, fields in groupby(FIELDS.items(), lambda item: item[0].rpartition(".")[0]):
        header = f"## {section or 'General'}\n\n| Setting | Default | Allowed | Meaning |\n| --- | --- | --- | --- |\n"
        parts.append(header + "".join(_row(key, field) + "\n" for key, field in fields))
    return "\n".join(parts)


def _signature(name: str, function: ast.FunctionDef) -> str:
    """Without annotations, which an editor shows."""
    arguments = function.args
    arguments.args = [argument for argument in arguments.args if argument.arg != "self"]
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    is_property = any("property" in ast.unparse(decorator) for decorator in function.decorator_list)
    return name if is_property else f"{name}({ast.unparse(arguments)})"


def _entry(node: ast.FunctionDef | ast.ClassDef, file: Path) -> str:
    members: dict[str, str] = {}
    if isinstance(node, ast.FunctionDef):
        title = _signature(node.name, node)
    else:
        fields = [ast.unparse(member.target) for member in node.body if isinstance(member, ast.AnnAssign)]
        methods = {member.name: member for member in node.body if isinstance(member, ast.FunctionDef)}
        members = dict(zip(fields, fields)) | {name: _signature(name, method) for name, method in methods.items()}
        if "__init__" in methods:
            title = _signature(node.name, methods["__init__"])
        else:
            title = node.name if node.name in _MEMBERS else f"{node.name}({', '.join(fields)})"
    listed = ", ".join(f"`{members[name]}`" for name in _MEMBERS.get(node.name, "").split())
    paragraphs = [f"**[`{title}`](../{file.relative_to(ROOT)})**", ast.get_docstring(node), listed and f"Has {listed}."]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def api_page() -> str:
    topics: dict[str, list[str]] = {topic: [] for topic in (*_TOPICS.values(), _OTHERS)}
    for line in ast.parse((ROOT / "moco/__init__.pyi").read_text()).body:
        assert isinstance(line, ast.ImportFrom) and line.module
        file = ROOT / "moco" / f"{line.module.replace('.', '/')}.py"
        nodes = (node for node in ast.parse(file.read_text()).body if isinstance(node, ast.FunctionDef | ast.ClassDef))
        node = {node.name: node for node in nodes}[line.names[0].name]
        topics[_TOPICS.get(line.module.partition(".")[0], _OTHERS)].append(_entry(node, file))
    return "\n".join([API, *("\n".join([f"## {topic}\n", *entries]) for topic, entries in topics.items())])


PAGES = {ROOT / "docs/settings.md": settings_page, ROOT / "docs/api.md": api_page}

if __name__ == "__main__":
    for path, page in PAGES.items():
        path.write_text(page())
