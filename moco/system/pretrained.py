"""Hugging Face's loaders, which are an optional extra."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from moco.errors import MocoError, first_line

log = logging.getLogger("moco")


@contextmanager
def loading(name: str, kind: str = "text") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a model's files can be damaged in any way
        raise MocoError(f"The {kind} model {name} could not be loaded: {first_line(error)}") from error


@contextmanager
def silenced(user: str = "Text") -> Iterator[Any]:
    """transformers, without its warnings and progress bars."""
    try:
        import transformers
    except ImportError as error:
        raise MocoError(f'{user} needs transformers. In the checkout, run: pip install ".[text]"') from error
    talk = transformers.logging
    verbosity, bars = talk.get_verbosity(), talk.is_progress_bar_enabled()
    talk.set_verbosity_error()
    talk.disable_progress_bar()
    try:
        yield transformers
    finally:
        talk.set_verbosity(verbosity)
        if bars:
            talk.enable_progress_bar()


def from_pretrained(loader: str, name: str, kind: str = "text", **options: Any) -> Any:
    """`transformers.<loader>.from_pretrained`, for a name or a folder. It never runs code that a model ships."""
    with silenced("Text" if kind == "text" else name) as transformers, loading(name, kind):
        return getattr(transformers, loader).from_pretrained(name, trust_remote_code=False, **options)


def whole_model(
    loader: str, name: str, settings: Any, pretrained: bool, kind: str = "text", optional: str = "pooler."
) -> Any:
    """In float32. Published weights must cover every tensor, except those whose names begin with `optional`."""
    import transformers

    if not pretrained:
        with loading(name, kind):
            return getattr(transformers, loader).from_config(settings, trust_remote_code=False, dtype=torch.float32)
    model, found = from_pretrained(
        loader, name, kind, config=settings, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
    )
    unloaded = [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]
    unloaded = sorted(key for key in unloaded if not key.startswith(optional))
    if unloaded:
        others = sorted(found["unexpected_keys"])
        hint = f" It has {len(others)} others ({', '.join(others[:4])})." if others else ""
        raise MocoError(
            f"The {kind} model {name} has no fitting weights for {len(unloaded)} tensors ({', '.join(unloaded[:4])}), "
            f"which would start at random.{hint}"
        )
    return model


def model_json(name: str, file: str, kind: str = "text") -> Any:
    """One of a model's files of settings, or None if it has no such file."""
    path = model_file(name, file, kind)
    try:
        return json.loads(path.read_bytes()) if path else None
    except (OSError, ValueError) as error:
        raise MocoError(f"The {kind} model {name} could not be loaded: {file} is damaged ({error}).") from error


def model_file(name: str, file: str, kind: str = "text") -> Path | None:
    """One file of a model's folder or repository, if it has it."""
    if Path(name).is_dir():
        return path if (path := Path(name, file)).is_file() else None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    with loading(name, kind):
        try:
            return Path(hf_hub_download(name, file))
        except errors.LocalEntryNotFoundError as error:
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)  # a mirror's bare 404
            if status != 404 and try_to_load_from_cache(name, file) is None:  # not even known to be absent
                log.warning("The hub cannot be reached, so %s is taken to have no %s.", name, file)
            return None
        except errors.EntryNotFoundError:
            return None
