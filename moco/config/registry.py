"""Parts by kind and name: ours and the user's. It loads no torch, since a part is imported only when it is made."""

import hashlib
import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, get_type_hints

from pydantic import BaseModel, ConfigDict, PydanticUserError, ValidationError, create_model

from moco.config.code_hash import code_hash
from moco.config.traits import Traits
from moco.errors import MocoError, suggestion

Kind = Literal["backbone", "loss", "dataset", "source", "views", "policy", "eviction", "method", "metric"]
SETTING: dict[str, str] = {  # that names a part of each kind
    "backbone": "model.backbone",
    "loss": "method.loss",
    "dataset": "data.name",
    "source": "data.name",
    "views": "augment.views",
    "policy": "refresh.policy",
    "eviction": "queue.evict",
    "method": "method.name",
    "metric": "eval.metrics",
}
PYTHON = "Python"  # the origin of a part that no file or package holds
FROM_FILE = "moco_plugin_"  # how the name begins of a module that was given as a file
_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())


def _parameters(target: Any) -> dict[str, inspect.Parameter]:
    """A constructor that passes `**options` on takes its parent's parameters too."""
    own = dict(inspect.signature(target).parameters)
    if inspect.isclass(target) and any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values()):
        parent = [base for base in target.__mro__ if "__init__" in vars(base)][1:2]
        return (_parameters(parent[0]) if parent and parent[0] is not object else {}) | own
    return own


class Options(BaseModel):
    model_config = _STRICT


@dataclass(frozen=True)
class Part:
    kind: str
    name: str
    target: Any  # a function or class, or "module:name"; None for one that a saved run names and nobody has registered
    traits: Traits
    options: type[BaseModel] = Options  # its own settings
    origin: str = ""  # the name of its file or package; empty for ours
    known_digest: str = ""  # of its file, or as a run has recorded it

    @property
    def digest(self) -> str:
        """A part without a file is hashed anew, since a notebook may have changed what it reads."""
        return self.known_digest or code_hash(self.target)

    def __str__(self) -> str:
        return f"the {self.kind} {self.name}"

    @property
    def label(self) -> str:
        return f"{self.kind}.{self.name}"

    @property
    def foreign(self) -> bool:
        return bool(self.origin)

    def load(self) -> Any:
        if self.target is None:
            raise missing([self])
        return resolve_name(self.target) if isinstance(self.target, str) else self.target

    def wants(self, given: int = 0) -> list[inspect.Parameter]:
        """Its parameters after the first `given`, settings apart."""
        parameters = list(_parameters(self.load()).values())[given:]
        return [parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]

    def arguments(self, offered: object, options: Mapping[str, Any], given: int = 0) -> dict[str, Any]:
        """Its settings, and those attributes of `offered` that it names."""
        known, found = [name for name in dir(offered) if not name.startswith("_")], {}
        for parameter in self.wants(given):
            if parameter.name in known:
                found[parameter.name] = getattr(offered, parameter.name)
            elif parameter.default is parameter.empty:
                raise MocoError(
                    f"{self} takes `{parameter.name}`, and a {self.kind} is offered only {', '.join(known)}."
                    f"{suggestion(parameter.name, known)} A setting of its own goes after a `*`."
                )
        return found | dict(self.options.model_validate(options))


_PARTS: dict[tuple[str, str], Part] = {}  # by the setting that names it, and its name


def missing(parts: list[Part]) -> MocoError:
    def advice(origin: str) -> str:
        if origin == PYTHON:
            return "register or pass it in Python, as for training; `run.backbone` takes a module as `like`"
        return f"pass --plugin {origin}" if origin.endswith(".py") else f"install {origin}, or pass --plugin {origin}"

    return MocoError("\n".join(f"This run needs {part}: {advice(part.origin)}." for part in parts))


def parts(setting: str | None = None) -> list[Part]:
    return [part for (own, _), part in _PARTS.items() if setting in (None, own)]


def find(setting: str, name: str | None) -> Part | None:
    return _PARTS.get((setting, name or ""))


def require(setting: str, name: str) -> Part:
    part = find(setting, name)
    if part:
        return part
    known = [part.name for part in parts(setting) if part.target]
    raise MocoError(
        f"{setting}={name:.80} is not known.{suggestion(name, known)} Choose from {', '.join(known)}, "
        "or pass the --plugin that registers it."
    )


def _options(name: str, target: Any) -> type[BaseModel]:
    own = [p for p in _parameters(target).values() if p.kind is p.KEYWORD_ONLY]
    fields: dict[str, Any] = {}
    for parameter in own:
        default = ... if parameter.default is parameter.empty else parameter.default
        hint = type(default) if parameter.annotation is parameter.empty else parameter.annotation
        if isinstance(hint, str):
            hint = get_type_hints(target.__init__ if inspect.isclass(target) else target)[parameter.name]
        try:
            json.dumps(None if default is ... else default)
            create_model(name, __base__=Options, value=(hint, default)).model_json_schema()
        except (TypeError, PydanticUserError) as error:
            raise MocoError(
                f"{name}.{parameter.name} would be a setting, since it is keyword-only. Annotate it as a number, a "
                "string, a boolean or a list of them, and give it such a default."
            ) from error
        fields[parameter.name] = hint, default
    return create_model(name, __base__=Options, **fields)


def _origin(target: Any) -> tuple[str, str]:
    """What to ask for where it is missing, and a digest of its file."""
    module = inspect.getmodule(target)
    file = getattr(module, "__file__", None)
    if module is None or file is None or module.__name__ == "__main__":
        return PYTHON, ""
    package = module.__name__.partition(".")[0]
    return Path(file).name if package.startswith(FROM_FILE) else package, digest(Path(file).read_bytes())


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _implied_traits(kind: str, target: Any) -> dict[str, Any]:
    """The traits that its parameters show."""
    names = _parameters(target)
    tempered = {"tempered": "temperature" in names and names["temperature"].kind is not inspect.Parameter.KEYWORD_ONLY}
    return {
        "dataset": {"input": "image", "root": "needed" if "root" in names else "refused"},
        "loss": tempered,
        "method": {"loss": "info_nce" if "loss" in names else None, "stores": "store" in names, **tempered},
        "policy": {"budget": 256 if "budget" in names else None},
    }.get(kind, {})  # type: ignore[return-value]


def describe(kind: str, name: str, target: Any, traits: Mapping[str, Any]) -> Part:
    if kind not in SETTING:
        raise MocoError(f"{kind} is no kind of part.{suggestion(kind, SETTING)} The kinds: {', '.join(SETTING)}.")
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise MocoError(f"The {kind} {name!r} needs a name of small letters, digits, - and _.")
    if kind in ("loss", "eviction", "metric") and inspect.isclass(target):
        raise MocoError(f"The {kind} {name} must be a function. Anything that is learnt belongs in a method.")
    lazy = isinstance(target, str)
    try:
        checked = Traits(**({} if lazy else _implied_traits(kind, target)) | dict(traits))
    except ValidationError as error:
        problem = error.errors()[0]
        trait = str(problem["loc"][0])
        raise MocoError(
            f"The {kind} {name}: {trait}: {problem['msg']}.{suggestion(trait, Traits.model_fields)}"
        ) from error
    if lazy:
        return Part(kind, name, target, checked)
    return Part(kind, name, target, checked, _options(name, target), *_origin(target))


def register[T](kind: Kind, name: str, **traits: Any) -> Callable[[T], T]:
    """A decorator that enters a function or class under `name`. Its keyword-only parameters become settings."""

    def add(target: T) -> T:
        from moco.config.schema import Config

        part = describe(kind, name, target, traits)
        earlier = find(SETTING[kind], name)
        # The same origin may register it again, as a notebook's cell does.
        if earlier and earlier.target and earlier.origin != part.origin:
            raise MocoError(f"{earlier} is registered already, by {earlier.origin or 'moco'}. Choose another name.")
        taken = [
            other.name for other in parts() if other.target and other.options.model_fields and other is not earlier
        ]
        if part.options.model_fields and name in (*Config.model_fields, "parts", "format", "recipe", *taken):
            raise MocoError(f"The settings of {part} would share the name {name} with others. Choose another name.")
        _PARTS[SETTING[kind], name] = part
        return target

    return add


@contextmanager
def lent(given: list[Part]) -> Iterator[None]:
    """Register these parts until the block ends."""
    keys = [(SETTING[part.kind], part.name) for part in given]
    _PARTS.update(zip(keys, given))
    try:
        yield
    finally:
        for key in keys:
            _PARTS.pop(key, None)


def record(part: Part) -> dict[str, Any]:
    """What a run saves of a foreign part. None of it is ever imported."""
    traits = part.traits.model_dump(mode="json", exclude_defaults=True)
    return {"origin": part.origin, "digest": part.digest, "traits": traits, "settings": list(part.options.model_fields)}


def expect(kind: str, name: str, saved: Mapping[str, Any]) -> None:
    """Let a recorded part stand in by name, so that its run can be read without it."""
    known = find(SETTING[kind], name)
    if known is None or known.target is None:
        fields: dict[str, Any] = dict.fromkeys(saved["settings"], (Any, None))
        options, traits = create_model(name, __base__=Options, **fields), Traits(**saved["traits"])
        _PARTS[SETTING[kind], name] = Part(kind, name, None, traits, options, saved["origin"], saved["digest"])
