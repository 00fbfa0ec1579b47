"""A digest of an object that has no file: a notebook's function or class, a module, a transform.

It covers code, constants, attributes and tensors, and is the same in another process. A library's code counts by name.
"""

import hashlib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

_PLAIN = (bool, int, float, complex, str, bytes, type(None))


def _from_a_library(value: Any) -> bool:
    package = (getattr(value, "__module__", None) or "").partition(".")[0]
    if package == "__main__":  # the user's, even where a library's launcher has started Python
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in {*sys.stdlib_module_names, "moco"} or "site-packages" in file or "dist-packages" in file


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _contents(value: Any) -> list[Any]:
    """What stands for this object in the digest."""
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value) if isinstance(value, list | tuple) else sorted(value, key=repr)
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        held = [value.__qualname__, value.__defaults__, value.__kwdefaults__]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                held.append(cell.cell_contents)
        # Of the globals that it reads, constants and code count. Data and logs do not.
        read = [value.__globals__.get(name) for name in _names(value.__code__)]
        constants = [one for one in read if callable(one) or isinstance(one, (*_PLAIN, tuple))]
        return held if _from_a_library(value) else [*held, value.__code__, *constants]
    if inspect.isclass(value):
        own = {name: one for name, one in vars(value).items() if inspect.isfunction(one) or not name.startswith("_")}
        return [value.__qualname__] if _from_a_library(value) else [value.__qualname__, value.__bases__, own]
    if inspect.ismodule(value):
        return [value.__name__]
    if hasattr(value, "detach") and hasattr(value, "requires_grad"):
        with suppress(ValueError, RuntimeError):  # a lazy layer's has no values yet
            return [tuple(value.shape), value.requires_grad, value.detach().cpu().double().numpy()]
        return []
    if hasattr(value, "tobytes"):
        return [hashlib.sha256(value.tobytes()).digest()]
    wrapped = [getattr(value, name, None) for name in ("func", "args", "keywords", "fget", "__wrapped__")]
    attributes = getattr(value, "__dict__", None) or re.sub(r"0x[0-9a-f]+", "", repr(value))
    return [type(value), attributes, *wrapped]


def code_hash(root: Any) -> str:
    digest, waiting, seen = hashlib.sha256(), [root], dict[int, Any]()  # `seen` keeps its objects, and so their ids
    while waiting:
        value = waiting.pop()
        if isinstance(value, _PLAIN):
            digest.update(repr(value).encode())
        elif id(value) not in seen or isinstance(value, tuple):  # equal tuples are shared or not by chance
            seen[id(value)] = value
            contents = _contents(value)
            waiting += [len(contents), *contents]
    return digest.hexdigest()[:16]
