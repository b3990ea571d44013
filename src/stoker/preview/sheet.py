"""Samples as one picture: a contact sheet with captions."""

import textwrap
from collections.abc import Sequence

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from stoker.preview.cells import SIDE, Sample

_GAP, _LINE, _LINE_CHARACTERS = 14, 15, 42
_MOST_LINES_A_CELL = 3
_MOST_CELLS = 40


def contact_sheet(samples: Sequence[Sample]) -> PIL.Image.Image:
    cards = [_card(sample) for sample in samples]
    across = min(len(cards), 4 if len(cards) <= 24 else 8) or 1
    lines = [cards[start : start + across] for start in range(0, len(cards), across)]
    heights = [max(card.height for card in line) + _GAP for line in lines]
    sheet = PIL.Image.new("RGB", (across * (SIDE + _GAP) + _GAP, sum(heights) + _GAP), "white")
    for number, line in enumerate(lines):
        for place, card in enumerate(line):
            sheet.paste(card, (_GAP + place * (SIDE + _GAP), _GAP + sum(heights[:number])))
    return sheet


def _card(sample: Sample) -> PIL.Image.Image:
    cells = sorted(sample.cells, key=lambda cell: cell.picture is None)
    parts = []
    for cell in cells[:_MOST_CELLS]:
        parts += [cell.picture] if cell.picture else []
        parts.append(_caption(f"{cell.name}: {cell.text}", "black", _MOST_LINES_A_CELL))
    if len(cells) > _MOST_CELLS:
        parts.append(_caption(f"and {len(cells) - _MOST_CELLS} more fields", "black", 1))
    if sample.error:
        parts.append(_caption(sample.error, "#dc2626", 12))
    else:
        parts.append(_caption(sample.record, "#6b7280", 2))
    card = PIL.Image.new("RGB", (SIDE, sum(part.height for part in parts)), "white")
    top = 0
    for part in parts:
        card.paste(part, (0, top))
        top += part.height
    return card


def _caption(text: str, colour: str, most_lines: int) -> PIL.Image.Image:
    text = " ".join(text.encode(errors="replace").decode().split())
    lines = textwrap.wrap(text, _LINE_CHARACTERS, max_lines=most_lines, placeholder=" ...")
    picture = PIL.Image.new("RGB", (SIDE, _LINE * len(lines) + 2), "white")
    draw, font = PIL.ImageDraw.Draw(picture), PIL.ImageFont.load_default(12)
    for number, line in enumerate(lines):
        draw.text((0, 1 + number * _LINE), line, colour, font)
    return picture
