"""Write docs/settings.md from the schema."""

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

PAGE = Path(__file__).resolve().parents[1] / "docs/settings.md"
INTRODUCTION = """# Settings

<!-- Written by tools/settings_doc.py from moco/config/schema.py. -->

Give settings as `key=value` after a recipe, or in a YAML file that names its base with `recipe: fashion`. The
command line wins over the file, the file over its base, and what is left unset has the default below, which is the
digits demo's. `--key=value` and `queue_size` for `queue.size` are accepted too. Write a list as `[knn,linear]` and
no value as `null`. Paths are relative to the working directory. A file may be up to 1 MB.
"""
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
        allowed = ", ".join(f"`{part.name}`" for part in named if not part.foreign) + ", or [your own](extending.md)"
    if key in PLAIN:
        allowed = ", ".join(filter(None, [allowed, "[`auto`](budget.md#the-rules)"]))
    default = json.dumps(field.default).replace('"', "")
    return f"| `{key}` | `{default}` | {allowed} | {field.description} |"


def page() -> str:
    parts = [INTRODUCTION]
    for section, fields in groupby(FIELDS.items(), lambda item: item[0].rpartition(".")[0]):
        header = f"## {section or 'General'}\n\n| Setting | Default | Allowed | Meaning |\n| --- | --- | --- | --- |\n"
        parts.append(header + "".join(_row(key, field) + "\n" for key, field in fields))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
