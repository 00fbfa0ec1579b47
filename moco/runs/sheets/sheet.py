"""A grid of thumbnails and texts, as plain data and as one picture. Free of torch."""

import base64
import io
import math
import textwrap
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from pydantic import BaseModel

THUMBNAIL = 160  # pixels a side
_TEXT_WIDTH, _LINE, _MOST_LINES, _GAP, _PAGE_WIDTH = 320, 16, 8, 8, 1400


class Tile(BaseModel):
    picture: str = ""  # a PNG or JPEG file, in base64
    text: str = ""  # in place of one
    note: str = ""  # under either


class Sheet(BaseModel):
    caption: str
    columns: list[str]
    rows: list[list[Tile]]


def _opened(tile: Tile) -> Image.Image:
    picture = Image.open(io.BytesIO(base64.b64decode(tile.picture))).convert("RGB")
    return picture.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.NEAREST) if picture.width < THUMBNAIL else picture


def _lines(text: str, font: ImageFont.FreeTypeFont, width: int, most: int) -> list[str]:
    for characters in range(width // 6, 2, -2):
        lines = textwrap.wrap(text, characters, max_lines=most, placeholder=" …")
        if all(font.getlength(line) <= width for line in lines):
            break
    return lines


def _cell(tile: Tile, font: ImageFont.FreeTypeFont) -> Image.Image:
    picture = _opened(tile) if tile.picture else Image.new("RGB", (_TEXT_WIDTH if len(tile.text) > 20 else 160, 0))
    text, note = _lines(tile.text, font, picture.width, _MOST_LINES), _lines(tile.note, font, picture.width, 2)
    cell = Image.new("RGB", (picture.width, picture.height + _LINE * len(text + note)), "white")
    cell.paste(picture)
    for index, line in enumerate(text + note):
        ImageDraw.Draw(cell).text(
            (0, picture.height + _LINE * index), line, "black" if index < len(text) else "#555", font
        )
    return cell


def drawn(sheet: Sheet) -> Image.Image:
    """Narrow rows stand two or more abreast."""
    from matplotlib import get_data_path

    font = ImageFont.truetype(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 12)
    rows = [[_cell(tile, font) for tile in row] for row in sheet.rows]
    lefts = [2 * _GAP]
    for column in range(len(sheet.columns)):
        lefts.append(lefts[-1] + _GAP + max((row[column].width for row in rows if column < len(row)), default=0))
    abreast = max(1, _PAGE_WIDTH // lefts[-1])
    width, bands = abreast * lefts[-1] + _GAP, math.ceil(len(rows) / abreast)
    caption = _lines(sheet.caption, font, width - 4 * _GAP, 4)
    tops = [_LINE * (len(caption) + 2) + _GAP]
    for band in range(bands):
        tops.append(tops[-1] + 2 * _GAP + max(cell.height for row in rows[band * abreast :][:abreast] for cell in row))
    image = Image.new("RGB", (width, tops[-1]), "white")
    pen = ImageDraw.Draw(image)
    pen.text((lefts[0], _GAP), "\n".join(caption), "black", font)
    for index, row in enumerate(rows):
        band, place = divmod(index, abreast)
        pen.line((0, tops[band] - _GAP, width, tops[band] - _GAP), "#ddd")
        if place:
            pen.line(
                (place * lefts[-1] + _GAP // 2, tops[band] - _GAP, place * lefts[-1] + _GAP // 2, tops[-1]), "#888"
            )
        for left, title, cell in zip(lefts, sheet.columns, row):
            image.paste(cell, (place * lefts[-1] + left, tops[band]))
            if not band:
                pen.text((place * lefts[-1] + left, tops[0] - _LINE - _GAP), title, "#0072b2", font)
    return image
