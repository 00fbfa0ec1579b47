"""The end of the help: recipes, studies, parts, and the settings of foreign parts."""

import textwrap

from moco.config import recipes, registry


def listing() -> str:
    named = {"Recipes": recipes.names(), "Studies, for sweep": recipes.names(recipes.STUDIES)}
    named |= {key: [part.name for part in registry.parts(key)] for key in dict.fromkeys(registry.SETTING.values())}
    lines = [
        textwrap.fill(f"{title}: {', '.join(names)}", 100, subsequent_indent="  ") for title, names in named.items()
    ]
    for part in registry.parts():
        for name, field in part.options.model_fields.items():
            default = "" if field.is_required() else field.default
            kind = getattr(field.annotation, "__name__", field.annotation)
            lines.append(f"{part.name}.{name}={default} ({kind}), a setting of {part}")
    return "\n".join([*lines, "Every other setting: docs/settings.md"]).replace("%", "%%")
