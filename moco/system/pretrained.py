"""Hugging Face's loaders, which are an optional extra."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moco.errors import MocoError, first_line

log = logging.getLogger("moco")


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a model's files can be damaged in any way
        raise MocoError(f"The text model {name} could not be loaded: {first_line(error)}") from error


@contextmanager
def silenced() -> Iterator[Any]:
    """transformers, without its warnings and progress bars."""
    try:
        import transformers
    except ImportError as error:
        raise MocoError('Text needs transformers. In the checkout, run: pip install ".[text]"') from error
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


def from_pretrained(loader: str, name: str, **options: Any) -> Any:
    """`transformers.<loader>.from_pretrained`, for a name or a folder. It never runs code that a model ships."""
    with silenced() as transformers, loading(name):
        return getattr(transformers, loader).from_pretrained(name, trust_remote_code=False, **options)


def model_file(name: str, file: str) -> Path | None:
    """One file of a model's folder or repository, if it has it."""
    if Path(name).is_dir():
        return path if (path := Path(name, file)).is_file() else None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    with loading(name):
        try:
            return Path(hf_hub_download(name, file))
        except errors.LocalEntryNotFoundError as error:
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)  # a mirror's bare 404
            if status != 404 and try_to_load_from_cache(name, file) is None:  # not even known to be absent
                log.warning("The hub cannot be reached, so %s is taken to have no %s.", name, file)
            return None
        except errors.EntryNotFoundError:
            return None
