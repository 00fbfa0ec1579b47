"""Settings: schema, parsing, recipes. Free of torch."""

from moco.config import shipped  # noqa: F401
