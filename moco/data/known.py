"""What is known of the data before it is read: from a stored run, or from the starting weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from moco.config.schema import Config, Data
from moco.data.manifest import Manifest, read_manifest
from moco.data.spec import InputSpec, spec_from
from moco.errors import MocoError

Fields = dict[str, Any]  # some of an `InputSpec`'s


@dataclass(frozen=True)
class Rules:
    """How a run's data is read and divided. A run keeps those that it began with; the defaults are today's."""

    by_content: bool = True  # copies are one sample, and held-out content is left out of training
    weighs_names: bool = True  # the outermost name decides the split, and conflicts are refused
    checks_files: bool = True  # doubtful files are asked about, and DICOM is known without an ending
    whole_files: bool = True  # a file is known by all its bytes, not by 8 KB of them
    filters_first: bool = True  # `data.min_score` acts after the validation draw and before `data.limit`
    withholds_negatives: bool = True  # a held-out passage is no hard negative in training
    unseen_classes: bool = True  # held-out classes that training lacks are told from typing errors
    settings: dict[str, Any] = field(default_factory=dict)  # in place of today's defaults

    def applied(self, config: Config) -> Config:
        for key, value in self.settings.items():
            name, _, setting = key.partition(".")
            section = getattr(config, name)
            if getattr(section, setting) == type(section).model_fields[setting].default:
                config = config.model_copy(update={name: section.model_copy(update={setting: value})})
        return config


@dataclass(frozen=True)
class Known:
    """Empty for a new run."""

    inputs: Sequence[InputSpec] = ()
    rules: Rules = field(default_factory=Rules)
    fingerprint: str | None = None  # of all splits, when the run began
    training: str | None = None  # its `Source.fingerprint`
    manifest: Manifest | None = None
    trains: bool = False  # whether the data is opened for training, and so needs a train split
    from_weights: Callable[[type[InputSpec], int, Fields], Fields] = lambda kind, side, given: {}

    @classmethod
    def from_saved(cls, state: Mapping[str, Any], folder: Path | None = None) -> "Known":
        """From a checkpoint or an export's description. `folder` may hold the manifest of its run."""
        data, manifest = state["data"], read_manifest(folder) if folder else None
        if manifest and manifest.fingerprint != data["fingerprint"]:  # another run's
            manifest = None
        inputs = list(map(spec_from, state["inputs"]))
        return cls(inputs, Rules(**data["rules"]), data["fingerprint"], state.get("fingerprint"), manifest)

    def as_saved(self) -> dict[str, Any]:
        data = {"rules": asdict(self.rules), "fingerprint": self.fingerprint}
        return {"inputs": [spec.as_dict() for spec in self.inputs], "fingerprint": self.training, "data": data}

    def stored[S: InputSpec](self, kind: type[S], data: Data, side: int = 0) -> S | None:
        """A trained encoder's input, with what the user may still change of it."""
        if not self.inputs:
            return None
        spec = self.inputs[side] if side < len(self.inputs) else None
        if not isinstance(spec, kind):
            reads = " and ".join(spec.kind for spec in self.inputs)
            raise MocoError(f"The encoder reads {reads} data, which data.name={data.name} is not.")
        return replace(spec, **asked(data, kind.changeable))

    def resolve[S: InputSpec](
        self, kind: type[S], data: Data, side: int = 0, measure: Callable[[Fields], S] | None = None, **fixed: Any
    ) -> S:
        """Each field comes from the first of: the user's settings, the stored run, the starting weights, the data.

        `fixed` are the fields that the kind of data decides. `measure` adds to the others what is still unknown.
        """
        if stored := self.stored(kind, data, side):
            return stored
        given = asked(data, kind.settings) | fixed
        given = self.from_weights(kind, side, given) | given
        return measure(given) if measure else kind(**given)


def asked(data: Data, names: Sequence[str]) -> Fields:
    return {name: getattr(data, name) for name in names if getattr(data, name) is not None}
