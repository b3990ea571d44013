"""Draws samples as one image: a grid of thumbnails with captions."""

import textwrap
from collections.abc import Sequence

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from stoker.preview.cells import THUMBNAIL_SIZE, Sample

_GAP, _LINE_HEIGHT, _LINE_CHARACTERS = 14, 15, 42
_MAX_LINES_PER_CELL = 3
_MAX_CELLS = 40


def contact_sheet(samples: Sequence[Sample]) -> PIL.Image.Image:
    cards = [_card(sample) for sample in samples]
    columns = min(len(cards), 4 if len(cards) <= 24 else 8) or 1
    grid_rows = [cards[start : start + columns] for start in range(0, len(cards), columns)]
    heights = [max(card.height for card in grid_row) + _GAP for grid_row in grid_rows]
    sheet = PIL.Image.new(
        "RGB", (columns * (THUMBNAIL_SIZE + _GAP) + _GAP, sum(heights) + _GAP), "white"
    )
    for number, grid_row in enumerate(grid_rows):
        for column, card in enumerate(grid_row):
            sheet.paste(
                card, (_GAP + column * (THUMBNAIL_SIZE + _GAP), _GAP + sum(heights[:number]))
            )
    return sheet


def _card(sample: Sample) -> PIL.Image.Image:
    cells = sorted(sample.cells, key=lambda cell: cell.thumbnail is None)
    parts = []
    for cell in cells[:_MAX_CELLS]:
        parts += [cell.thumbnail] if cell.thumbnail else []
        parts.append(_caption(f"{cell.name}: {cell.text}", "black", _MAX_LINES_PER_CELL))
    if len(cells) > _MAX_CELLS:
        parts.append(_caption(f"and {len(cells) - _MAX_CELLS} more fields", "black", 1))
    if sample.error:
        parts.append(_caption(sample.error, "#dc2626", 12))
    else:
        parts.append(_caption(sample.record, "#6b7280", 2))
    card = PIL.Image.new("RGB", (THUMBNAIL_SIZE, sum(part.height for part in parts)), "white")
    top = 0
    for part in parts:
        card.paste(part, (0, top))
        top += part.height
    return card


def _caption(text: str, colour: str, max_lines: int) -> PIL.Image.Image:
    text = " ".join(text.encode(errors="replace").decode().split())
    lines = textwrap.wrap(text, _LINE_CHARACTERS, max_lines=max_lines, placeholder=" ...")
    image = PIL.Image.new("RGB", (THUMBNAIL_SIZE, _LINE_HEIGHT * len(lines) + 2), "white")
    draw, font = PIL.ImageDraw.Draw(image), PIL.ImageFont.load_default(12)
    for number, line in enumerate(lines):
        draw.text((0, 1 + number * _LINE_HEIGHT), line, colour, font)
    return image
