"""Whether a CSV row holds the names of the columns or data, judged by the rows below it."""

from __future__ import annotations

import re
from itertools import pairwise
from typing import Literal

import numpy as np

from stoker.formats.text.inference import FAMILIES, Class, Survey

_DIGITS = re.compile(r"\d+")
_NAME = re.compile(r"[^\W\d]\w*")
# Shapes of text that values often have and names do not.
_SHAPES = [
    re.compile(shape, re.DOTALL)
    for shape in (
        r".*[.!?。\uff01\uff1f][\"')”]*|(\S+\s+){5}.*|.{60,}",  # A sentence.
        r"\S*\.(?i:jpe?g|png|gif|tiff?|bmp|webp|wav|flac|mp[34]|ogg|avi|npy|txt|json|dcm)",
        r"\w+://\S+|[\w.+-]+@[\w.-]+|([\w.-]*/){2}\S*",  # An address or a path.
        r"[0-9a-fA-F-]{16,}",
    )
]


def judge(
    first: list[bytes], below: list[list[bytes]], own: Survey, others: Survey
) -> Literal["names", "data", "unknown"]:
    """`own` is the survey of the first row, and `others` that of the rows below."""
    width = len(own.table)
    cells = [field.decode(errors="replace").strip() for field in first[:width]]
    rows = [row for row in below if len(row) >= width and row[:width] != first[:width]]

    def column(place: int) -> list[str]:
        return [row[place].decode(errors="replace").strip() for row in rows]

    kinds, usual = _families(own), _families(others)
    # A column may be called "inf" or "nan".
    kinds[[place for place in np.flatnonzero(kinds == 0) if not _DIGITS.search(cells[place])]] = -1
    filled = own.counts[:, Class.INTEGER :].any(axis=1)
    odd = np.flatnonzero(filled & (usual >= 0) & (kinds != usual)).tolist()
    # Neither "?" nor a word that stands for no value further down is a name.
    may_recur = (own.counts * others.counts).sum(axis=1)
    names = [
        place
        for place in odd
        if any(map(str.isalnum, cells[place]))
        and not (may_recur[place] and cells[place] in column(place))
    ]
    values = np.flatnonzero((kinds == 0) | ((kinds > 0) & (kinds == usual))).tolist()
    if names:
        fractions = others.counts[:, Class.FLOAT] > others.counts[:, Class.INTEGER]
        alike = (kinds >= 0) & (kinds == usual) & ~(fractions & (own.counts[:, Class.INTEGER] > 0))
        is_series = _is_monotonic([cells[place] for place in values]) and not any(
            values[0] < place < values[-1] for place in names
        )
        return "data" if alike.sum() > len(names) and not is_series else "names"
    words = np.flatnonzero(filled & (kinds < 0)).tolist()
    likeness = {_likeness(cells[place], column(place)) for place in words}
    if 1 in likeness and -1 not in likeness:
        return "data"
    if not values:
        return "unknown"
    numbers = [cells[place] for place in values]
    if len(numbers) > 1 and _is_monotonic(numbers) and all(map(_is_year, numbers)):
        return "names"
    # pandas calls columns 0, 1, 2 and so on, but a row of labels may start like that too.
    counts_up = numbers == [str(number) for number in range(len(numbers))]
    recurs = all(cells[place] in column(place) for place in range(width))
    return "unknown" if counts_up and not recurs and (len(numbers) > 1 or not words) else "data"


def _families(survey: Survey) -> np.typing.NDArray[np.int64]:
    """For each column, the place in `FAMILIES` of over two thirds of its values, or -1."""
    counts = np.stack([survey.counts[:, kinds].sum(axis=1) for kinds in FAMILIES], axis=1)
    most = 3 * counts.max(axis=1) > 2 * survey.counts[:, Class.INTEGER :].sum(axis=1)
    return np.where(most, counts.argmax(axis=1), -1)


def _likeness(cell: str, column: list[str]) -> int:
    """1 if the text is like the column's values, -1 if it is a mere word above such, else 0."""
    for shape in _SHAPES:
        if 2 * sum(bool(shape.fullmatch(value)) for value in column) > len(column):
            if shape.fullmatch(cell):
                return 1
            if _NAME.fullmatch(cell):
                return -1
    # Ids such as user_17 differ only in their digits.
    stem = _DIGITS.sub("0", cell)
    same = sum(_DIGITS.sub("0", value) == stem for value in column)
    return int(same > 1 and ("0" not in stem or 2 * same > len(column) or cell in column))


def _is_year(cell: str) -> bool:
    return len(cell) == 4 and cell.isdecimal() and 1000 < int(cell) < 2200


def _is_monotonic(cells: list[str]) -> bool:
    try:
        steps = {(a < b) - (a > b) for a, b in pairwise(map(float, cells))}
    except ValueError:
        return False
    return steps in ({1}, {-1})
