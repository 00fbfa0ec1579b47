"""Hugging Face's loaders, which are an optional extra."""

from typing import Any

from moco.errors import MocoError


def from_pretrained(loader: str, name: str, **options: Any) -> Any:
    """`transformers.<loader>.from_pretrained`, for a name or a folder. It never runs code that a model ships."""
    try:
        import transformers
    except ImportError as error:
        raise MocoError('Text needs transformers. In the checkout, run: pip install ".[text]"') from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, loader).from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise MocoError(f"The text model {name} could not be loaded: {str(error).splitlines()[0]}") from error
