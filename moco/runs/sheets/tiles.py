"""From an encoder's inputs back to something that a person can look at."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from moco.config.schema import Config
from moco.data.source import PADDING
from moco.data.spec import IdSpec, ImageSpec, InputSpec
from moco.runs.sheets.sheet import THUMBNAIL, Tile
from moco.runs.start import backbone_name
from moco.system.pretrained import from_pretrained

_TRACES = 8  # channels of a series
_TRACE_WIDTH, _FINER = 280, 3  # pixels; lines are drawn larger and then reduced, which smooths them


class Shown(NamedTuple):
    """One input, without a batch axis."""

    values: Tensor
    view: int
    note: str = ""


def _encoded(picture: Image.Image, kind: str) -> str:
    picture.save(file := io.BytesIO(), kind, quality=85)
    return base64.b64encode(file.getvalue()).decode()


def denormalised(values: np.ndarray, spec: ImageSpec) -> np.ndarray:
    """(C, H, W), from 0 for black to 1 for white."""
    mean, std = (np.reshape(each, (-1, 1, 1)) for each in (spec.mean, spec.std))
    return values * std + mean


def _picture(values: np.ndarray, spec: ImageSpec) -> str:
    """Of many bands, the first three; of two, the first."""
    bands = (255 * denormalised(values, spec)).round().clip(0, 255).astype(np.uint8)
    picture = Image.fromarray(bands[:3].transpose(1, 2, 0) if len(bands) > 2 else bands[0])
    picture.thumbnail((THUMBNAIL, THUMBNAIL))
    return _encoded(picture, "PNG" if picture.width <= THUMBNAIL // 2 else "JPEG")


def _traces(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> str:
    """A lane for each channel, from its `low` to its `high`."""
    values = values[:_TRACES]
    width, lane = _FINER * _TRACE_WIDTH, _FINER * max(24, 84 // len(values))
    picture = Image.new("L", (width, lane * len(values)), 246)
    for index, trace in enumerate(values):
        level = (high[index] - trace) / (high[index] - low[index] or 1)
        points = np.stack([np.linspace(0, width, len(trace)), lane * (index + 0.05 + 0.9 * level)], 1)
        ImageDraw.Draw(picture).line(points.ravel().tolist(), 30, _FINER)
    return _encoded(picture.reduce(_FINER), "PNG")


@dataclass
class Tiler:
    config: Config
    inputs: Sequence[InputSpec]

    @cached_property
    def _tokenizer(self) -> Any:
        return from_pretrained("AutoTokenizer", backbone_name(self.config, self.inputs, len(self.inputs) - 1))

    def spec(self, view: int) -> InputSpec:
        return self.inputs[-1 if view else 0]

    def _text(self, tokens: np.ndarray) -> str:
        """What the model reads: cut, perhaps in lower case, and with its mark for unknown words."""
        tokenizer = self._tokenizer
        hidden = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
        return str(
            tokenizer.decode([token for token, role in tokens.tolist() if role != PADDING and token not in hidden])
        )

    def row(self, shown: Sequence[Shown]) -> list[Tile]:
        """The series of one row share a scale."""
        arrays = [one.values.detach().cpu().numpy() for one in shown]
        tiles = []
        for values, (_, view, note) in zip(arrays, shown):
            spec = self.spec(view)
            if isinstance(spec, ImageSpec):
                tiles.append(Tile(picture=_picture(values, spec), note=note))
            elif spec.kind == "series":
                together = np.hstack([other for other, one in zip(arrays, shown) if self.spec(one.view) is spec])
                tiles.append(Tile(picture=_traces(values, together.min(1), together.max(1)), note=note))
            elif isinstance(spec, IdSpec):
                tiles.append(Tile(text=f"{'item' if view else 'user'} {spec.names[values]}", note=note))
            else:
                tiles.append(Tile(text=self._text(values), note=note))
        return tiles
