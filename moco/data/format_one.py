"""Runs of format 1 split by row, and read some files in another way. They keep both."""

from typing import Any

from moco.config.schema import Config

STAMP = "data_fingerprint"  # in the description of a later run's first input
_DATA = {
    "train_names": ["train"],
    "test_names": ["test"],
    "split_by": "name",
    "numbered_header": False,
    "decimal": "point",
    "empty_rows": "skip",
    "ids": "text",
}
_IMAGES = ["jpg", "jpeg", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif", "ppm", "pgm"]


def splits_by_content(like: dict[str, Any] | None) -> bool:
    return like is None or STAMP in like


def as_trained(config: Config, like: dict[str, Any] | None) -> Config:
    """The settings under which today's readers give what that run read. Those that the user has changed stay."""
    if like is None or splits_by_content(like):
        return config
    then: dict[str, Any] = _DATA | ({"suffixes": _IMAGES} if like["kind"] == "image" else {})
    fields = type(config.data).model_fields
    data = {name: value for name, value in then.items() if getattr(config.data, name) == fields[name].default}
    pairs = config.data_part.traits.scored_pairs and not config.columns.order
    columns = config.columns.model_copy(update={"order": ["text", "second", "score"]}) if pairs else config.columns
    return config.model_copy(update={"data": config.data.model_copy(update=data), "columns": columns})
