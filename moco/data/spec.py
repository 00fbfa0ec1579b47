"""What an encoder reads: a dataclass for each kind of input. A run saves them as plain dicts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal

from moco.errors import MocoError

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
SMALL = 96  # pixels a side: such images are evaluated whole, and kept on the device if they fit
Use = Literal["text", "query", "passage"]  # as in sentence-transformers' encode, encode_query and encode_document


def usual_centre_crop(size: int) -> float:
    return 1.0 if size <= SMALL else 0.875


@dataclass(frozen=True, kw_only=True)
class InputSpec:
    kind: ClassVar[str]
    settings: ClassVar[tuple[str, ...]] = ()  # the fields that `data.*` settings of the same names give
    changeable: ClassVar[tuple[str, ...]] = ()  # those of them that a trained encoder does not fix

    extra: dict[str, Any] = field(default_factory=dict)  # whatever else a user's source says of its input

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one sample."""
        return ()

    def as_dict(self) -> dict[str, Any]:
        own = {one.name: getattr(self, one.name) for one in fields(self) if one.name != "extra"}
        return {"kind": self.kind, **own, **self.extra}


@dataclass(frozen=True, kw_only=True)
class ImageSpec(InputSpec):
    kind = "image"
    settings = ("size", "mean", "std", "centre_crop", "squash", "interpolation", "range")
    changeable = ("range",)

    channels: int
    size: int
    mean: list[float] = field(default_factory=lambda: [0.0])
    std: list[float] = field(default_factory=lambda: [1.0])
    centre_crop: float = 1.0
    squash: bool = False
    interpolation: str = "bilinear"
    range: list[float] | None = None  # black and white, where images have more than 8 bits
    bits: int | None = None  # DICOM files without physical units are scaled to this depth
    decoded_side: int | None = None  # streamed 8-bit images are brought down to this short side, and stay bytes
    # "calibrated": with no-data values and every rescale. "stored": without. "pillow": its first frame, in 8 bits.
    pixels: Literal["calibrated", "stored", "pillow"] = "calibrated"
    crops: Literal["anywhere", "centre"] = "anywhere"  # where a crop lies if torchvision's attempts all fail
    rounded_centre: bool = True  # evaluation's square is rounded as in timm, and cut from resident images too
    floor_margin: bool = False  # half an odd margin around that square is rounded down, as in transformers
    bgr: bool = False  # the backbone reverses the bands; views, `mean` and `std` are RGB all the same

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels, self.size, self.size


@dataclass(frozen=True, kw_only=True)
class TextSpec(InputSpec):
    kind = "text"
    settings = changeable = ("max_tokens", "query_prefix", "passage_prefix")

    max_tokens: int = 64
    entities: bool = False  # each text marks two, whose means are its feature
    pooling: list[str] = field(default_factory=lambda: ["mean"])
    dense: list[dict[str, Any]] = field(default_factory=list)  # the layers after pooling
    query_prefix: str | None = None  # None where texts are not questions and passages
    passage_prefix: str | None = None
    prompt: str = ""  # the prefix of texts that are neither
    pools_prefix: bool = True  # whether a prefix's tokens are pooled with the text's
    limits: dict[str, int] = field(default_factory=dict)  # the most tokens that the model declares, by `Use`
    truncate_dim: int | None = None  # only so many leading features are kept
    split_special_tokens: bool = True  # "[SEP]" in a text is plain text. False leaves that to the tokeniser.

    def prefix(self, use: Use) -> str:
        return {"text": self.prompt, "query": self.query_prefix, "passage": self.passage_prefix}[use] or ""

    def limit(self, use: Use) -> int:
        return min(self.max_tokens, self.limits.get(use, self.max_tokens))


@dataclass(frozen=True, kw_only=True)
class SeriesSpec(InputSpec):
    kind = "series"
    settings = ("window",)

    channels: int
    window: int
    names: list[str] = field(default_factory=list)  # of the channels, where the files have them
    mean: list[float] = field(default_factory=lambda: [0.0])
    std: list[float] = field(default_factory=lambda: [1.0])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels, self.window


@dataclass(frozen=True, kw_only=True)
class IdSpec(InputSpec):
    kind = "id"

    names: list[str]
    width: int  # of the embedding


def spec_from(description: Mapping[str, Any]) -> InputSpec:
    kinds = {kind.kind: kind for kind in (ImageSpec, TextSpec, SeriesSpec, IdSpec)}
    given = dict(description)
    kind = kinds.get(given.pop("kind", None))
    if kind is None:
        raise MocoError(f"An input's `kind` is one of {', '.join(kinds)}, and this input is {description!r:.80}.")
    own = {one.name: given.pop(one.name) for one in fields(kind) if one.name in given and one.name != "extra"}
    try:
        return kind(**own, extra=given)
    except TypeError as error:
        raise MocoError(f"The description of the {kind.kind} input is not whole: {error}.") from error
