"""Checkpoints: atomic, versioned, and read without running code from them."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moco.errors import MocoError
from moco.runs.migrations import upgraded
from moco.system.files import atomic
from moco.system.formats import FORMAT, check_format


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def is_finite(state: Any) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in _tensors(state) if tensor.is_floating_point())


def save(path: Path, state: dict[str, Any], copies: Sequence[Path] = ()) -> None:
    """The copies come first: a run that is killed before it has written `path` writes them again."""
    content = io.BytesIO()  # torch's own writer reports a full disk as an assertion
    torch.save({"format": FORMAT, **state}, content)
    for each in (*copies, path):
        with atomic(each) as file:
            file.write(content.getbuffer())


def read_tensors(path: Path) -> dict[str, Any]:
    """Any file from `torch.save` that holds only tensors and plain values."""
    if not path.is_file():
        raise MocoError(f"{path} does not exist.")
    try:
        if zipfile.is_zipfile(path):  # torch does not look at the checksums
            with zipfile.ZipFile(path) as archive:
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(damaged)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive can fail in any way
        raise MocoError(
            f"{path} is damaged, is no checkpoint, or holds objects that would run code on loading."
        ) from error
    if not isinstance(state, dict):
        raise MocoError(f"{path} is not a checkpoint.")
    return state


def load(path: Path) -> dict[str, Any]:
    return current(read_tensors(path), path)


def current(state: dict[str, Any], path: Path) -> dict[str, Any]:
    """A checkpoint of any format, in the present one."""
    check_format(state, path)
    return upgraded(state)
