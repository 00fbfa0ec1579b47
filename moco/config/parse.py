"""From YAML and `key=value` words to a checked `Config`.

Values stay text until the field that they belong to converts them: YAML's own guesses would make `1e-4` a
string, `off` a boolean and `010` eight.
"""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from moco.config import registry, rules
from moco.config.automatic import AUTO, PLAIN
from moco.config.schema import Config, Section
from moco.errors import MocoError, suggestion

Settings = dict[str, Any]  # by dotted key
MAX_FILE_BYTES = 1 << 20
_PATHS = ("out", "data.root", "data.corpus", "model.weights", "train.extend")


def _fields(section: type[Section], prefix: str = "") -> dict[str, FieldInfo]:
    found: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            found |= _fields(type(field.default), f"{name}.")
        elif not field.exclude:
            found[prefix + name] = field
    return found


FIELDS = _fields(Config)


def fields() -> dict[str, FieldInfo]:
    """Ours, and those of the registered parts."""
    own = ((part.name, part.options.model_fields) for part in registry.parts() if part.foreign)
    return FIELDS | {f"{section}.{name}": field for section, found in own for name, field in found.items()}


def _plain(key: str) -> str:
    return key.strip().lower().replace(".", "_").replace("-", "_")


class _TextLoader(yaml.BaseLoader):
    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._length = 0.0  # of the document so far, were its aliases written out
        self._lengths: dict[Any, float] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Aliases of aliases grow exponentially, so the size limit counts what they stand for."""
        event: Any = self.peek_event()
        is_alias, before = self.check_event(yaml.AliasEvent), self._length
        node: Any = super().compose_node(parent, index)
        if not is_alias:
            self._length += 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
            self._lengths[node] = self._length - before
            return node
        self._length += self._lengths.get(node, math.inf)  # not yet known for a value that holds itself
        if self._length > MAX_FILE_BYTES:
            problem = f"with *{event.anchor} written out it is over 1 MB, too large for settings. Use fewer aliases"
            raise yaml.composer.ComposerError(problem=problem, problem_mark=event.start_mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    """A file's mapping, with every scalar as text."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise MocoError(f"{path} is over 1 MB, too large for a settings file.")
    try:
        content = yaml.load(path.read_bytes(), _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise MocoError(f"{path}, line {line}: {error.problem}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise MocoError(f"{path} is not YAML in UTF-8 or UTF-16. Save it as UTF-8.") from error
    if not isinstance(content, dict):
        raise MocoError(f"{path} must hold `setting: value` lines.")
    return content


def canonical(key: str) -> str:
    """The dotted name of a setting, also from the underscore spelling of W&B agents."""
    if key in FIELDS:
        return key
    plain, known = _plain(key), {_plain(name): name for name in fields()}
    if plain in ("recipe", "variant"):
        return plain
    if plain not in known:
        inside = [name for name in known.values() if name.startswith(f"{plain}.")]
        if inside:
            raise MocoError(f"{key} is a section, not a setting. It holds {', '.join(inside)}.")
        ending = [name for name in known.values() if name.endswith(f".{plain}")]
        hint = f" Did you mean {ending[0]}?" if ending else suggestion(key, known.values())
        if "." in key and key.partition(".")[0].lower() not in _sections():
            hint += " A part's own settings are its keyword-only parameters, after a `*`, and need its --plugin."
        raise MocoError(f"{key} is not a setting.{hint}")
    return known[plain]


def _sections() -> set[str]:
    return {key.partition(".")[0] for key in fields() if "." in key}


def collect(pairs: Iterable[tuple[str, Any]]) -> Settings:
    settings: Settings = {}
    for spelling, value in pairs:
        key = canonical(spelling)
        if key in settings:
            raise MocoError(f"{key} is set twice.")
        settings[key] = value
    return settings


def flatten(tree: Mapping[str, Any]) -> Settings:
    pairs = []
    for name, value in tree.items():
        pairs += [(f"{name}.{k}", v) for k, v in value.items()] if isinstance(value, dict) else [(name, value)]
    return collect(pairs)


def _nested(section: str, text: str) -> list[tuple[str, str]]:
    """A W&B agent passes nested parameters as a Python dict. Its values become text, like those of any other word."""
    try:
        tree: Any = ast.parse(text, mode="eval").body
        return [
            (f"{section}.{ast.literal_eval(name)}", str(ast.literal_eval(value)))
            for name, value in zip(tree.keys, tree.values)
        ]
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise MocoError(f"{section}={text:.80} is not a Python dict. Write {section}.NAME=VALUE for each.") from error


def from_words(words: Iterable[str]) -> Settings:
    pairs = []
    for word in words:
        key, equals, value = word.removeprefix("--").partition("=")
        if not equals:
            raise MocoError(f"Expected key=value, got {word!r}.")
        pairs += _nested(key, value) if value.startswith("{") and key.lower() in _sections() else [(key, value)]
    return collect(pairs)


def as_words(settings: Mapping[str, Any]) -> list[str]:
    """What `from_words` reads."""

    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))

    return [f"{key}={text(value)}" for key, value in settings.items()]


def expand_variant(settings: Mapping[str, Any]) -> Settings:
    """`variant` is several `key=value` words in one value, so that a grid can vary them together."""
    rest = dict(settings)
    words = str(rest.pop("variant", "")).split()
    return rest | from_words(words)


def _convert(key: str, value: Any) -> Any:
    """Spellings that pydantic does not take: nulls, lists in one word, 1e4 as a count, letter case."""
    if not isinstance(value, str):
        return value
    annotation, text = (FIELDS.get(key) or fields()[key]).annotation, value.strip()
    options = get_args(annotation)
    if type(None) in options and text.lower() in ("", "~", "null", "none"):
        return None
    if {list, tuple} & {get_origin(kind) or kind for kind in (annotation, *options)}:
        return [item.strip(" '\"") for item in text.strip("[]()").split(",") if item.strip()]
    if text.lower() in options or registry.find(key, text.lower()):
        return text.lower()
    if key in _PATHS:
        return str(Path(value).expanduser().absolute())
    if "int" in str(annotation) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d+", text):
        return float(text)
    return value


def _explain(problem: Mapping[str, Any], section: tuple[str, ...]) -> str:
    """One of pydantic's errors, as a line that names the setting."""
    key = ".".join(map(str, [*section, *problem["loc"]][:2]))
    if problem["type"] != "missing":
        return f"{key}={problem['input']!s:.80}: {problem['msg']}."
    if len(problem["loc"]) > 1:
        return f"{key}={problem['input']!s:.80}: Too few values."
    return f"{key}: {problem['msg']}."


def _checked[Model: BaseModel](model: type[Model], values: Mapping[str, Any], *section: str) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise MocoError("\n".join(_explain(problem, section) for problem in error.errors())) from error


def converted(key: str, value: Any) -> Any:
    """One of our settings on its own, as `validate` takes it."""
    section, _, name = key.partition(".")
    return getattr(getattr(_checked(Config, {section: {name: _convert(key, value)}}), section), name)


def undecided(settings: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(key for key in PLAIN if str(settings.get(key)).strip().lower() == AUTO)


def validate(settings: Mapping[str, Any]) -> Config:
    """The parts in use get all their settings. Those of other parts are dropped."""
    tree: dict[str, Any] = {"undecided": undecided(settings)}
    for key, value in (dict(settings) | {key: PLAIN[key] for key in tree["undecided"]}).items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = _convert(key, value)
    config = _checked(Config, {name: value for name, value in tree.items() if name in Config.model_fields})
    unused = rules.unused(config).keys() & settings.keys()
    if unused:
        return validate({key: value for key, value in settings.items() if key not in unused})
    own = {
        part.name: _checked(part.options, tree.get(part.name, {}), part.name).model_dump(mode="json")
        for part in config.foreign_parts
        if part.options.model_fields
    }
    config = config.model_copy(update=own)
    rules.check(config)
    return config


def as_saved(config: Config, digests: Mapping[str, str] | None = None) -> dict[str, Any]:
    """With a record of each foreign part. `digests` replace those of the parts as they are now."""
    records = {part.label: registry.record(part) for part in config.foreign_parts}
    for label, digest in (digests or {}).items():
        records[label]["digest"] = digest
    return config.model_dump() | ({"parts": records} if records else {})


def _renamed(tree: dict[str, Any], setting: str, name: str) -> dict[str, Any]:
    """With `my_` before the name of a part, where `setting` chooses it and over its own settings."""
    section, _, field = setting.partition(".")
    value = tree[section][field]
    chosen = [f"my_{one}" if one == name else one for one in value] if isinstance(value, list) else f"my_{name}"
    renamed = {f"my_{key}" if key == name else key: own for key, own in tree.items()}
    return renamed | {section: tree[section] | {field: chosen}}


def from_saved(tree: Mapping[str, Any]) -> Settings:
    """Parts that it names need not be registered until they are made."""
    rest = dict(tree)
    try:
        for label, record in dict(rest.pop("parts", {})).items():
            kind, _, name = label.partition(".")
            ours = registry.find(registry.SETTING[kind], name)
            if ours and not ours.foreign:  # a later release has taken its name, and must not stand in for it
                rest, name = _renamed(rest, registry.SETTING[kind], name), f"my_{name}"
            registry.expect(kind, name, record)
    except (KeyError, TypeError, ValueError) as error:
        raise MocoError("`parts` is a run's own record of its plugins, and this one is damaged.") from error
    return flatten(rest)


def settings_of(config: Config) -> Settings:
    return flatten(config.model_dump()) | dict.fromkeys(config.undecided, AUTO)


def amend(config: Config, changes: Mapping[str, Any]) -> Config:
    return validate(settings_of(config) | dict(changes))
