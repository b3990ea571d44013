"""Decides whether a CSV row holds column names or data, by comparing it with the rows below."""

from __future__ import annotations

import re
from itertools import pairwise
from typing import Literal

import numpy as np

from stoker.formats.text.inference import FAMILIES, NUMBERS, CellClass, Survey

_DIGITS = re.compile(r"\d+")
# A cell that ends in "?" is a column name if at least this many values below it have no "?".
_MIN_ANSWERS = 16
_MIN_SERIES = 5  # This many evenly spaced numbers are names, unless a row below is a series too.
_NUMBERS_FAMILY = FAMILIES.index(NUMBERS)
_NAME = re.compile(r"[^\W\d]\w*")
# Patterns that values often match and column names rarely do.
_VALUE_PATTERNS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r".*[.!?。\uff01\uff1f][\"')”]*|(\S+\s+){5}.*|.{60,}",  # A sentence.
        r"\S*\.(?i:jpe?g|png|gif|tiff?|bmp|webp|wav|flac|mp[34]|ogg|avi|npy|txt|json|dcm)",
        r"\w+://\S+|[\w.+-]+@[\w.-]+|([\w.-]*/){2}\S*",  # A URL, an email address or a path.
        r"[0-9a-fA-F-]{16,}",  # A hash or a UUID.
    )
]


def classify_row(
    first: list[bytes], below: list[list[bytes]], first_survey: Survey, below_survey: Survey
) -> Literal["names", "data", "unknown"]:
    """Classifies the row `first`.

    `first_survey` is the survey of that row alone, and `below_survey` is that of the rows `below`.
    """
    width = len(first_survey.table)
    cells = [field.decode(errors="replace").strip() for field in first[:width]]
    rows = [row for row in below if len(row) >= width and row[:width] != first[:width]]

    def column(i: int) -> list[str]:
        return [row[i].decode(errors="replace").strip() for row in rows]

    families, below_families = _families(first_survey), _families(below_survey)
    # "inf" and "nan" parse as numbers, but may be column names, so they count as text.
    families[
        [i for i in np.flatnonzero(families == _NUMBERS_FAMILY) if not _DIGITS.search(cells[i])]
    ] = -1
    is_filled = first_survey.counts[:, CellClass.INTEGER :].any(axis=1)
    mismatched_columns = np.flatnonzero(
        is_filled & (below_families >= 0) & (families != below_families)
    ).tolist()
    # A word above a typed column is a name, unless it is a missing-value marker: punctuation such
    # as "?", or a word that appears again further down.
    may_recur = (first_survey.counts * below_survey.counts).sum(axis=1)
    name_columns = [
        i
        for i in mismatched_columns
        if any(map(str.isalnum, cells[i])) and not (may_recur[i] and cells[i] in column(i))
    ]
    value_columns = np.flatnonzero(
        (families == _NUMBERS_FAMILY) | ((families >= 0) & (families == below_families))
    ).tolist()
    if name_columns:
        # The row is still data if most of its cells have their column's type, unless those cells
        # form a series such as 400, 401, 402. An integer above floats does not count as a match.
        is_float = (
            below_survey.counts[:, CellClass.FLOAT] > below_survey.counts[:, CellClass.INTEGER]
        )
        is_integer = first_survey.counts[:, CellClass.INTEGER] > 0
        fits_column = (families >= 0) & (families == below_families) & ~(is_float & is_integer)
        is_series = _is_monotonic([cells[i] for i in value_columns]) and not any(
            value_columns[0] < i < value_columns[-1] for i in name_columns
        )
        return "data" if fits_column.sum() > len(name_columns) and not is_series else "names"
    word_columns = np.flatnonzero(is_filled & (families < 0)).tolist()
    similarities = {_similarity(cells[i], column(i)) for i in word_columns}
    if 1 in similarities and -1 not in similarities:
        return "data"
    if not value_columns:
        return "unknown"
    numbers = [cells[i] for i in value_columns]
    if len(numbers) > 1 and _is_monotonic(numbers) and all(map(_is_year, numbers)):
        return "names"
    if _is_series(numbers):
        texts = ([row[i].decode(errors="replace") for i in value_columns] for row in rows)
        if not any(map(_is_series, texts)):
            return "names"
    # pandas calls columns 0, 1, 2 and so on, but a row of data may hold those numbers too.
    counts_from_zero = numbers == [str(number) for number in range(len(numbers))]
    every_cell_recurs = all(cells[i] in column(i) for i in range(width))
    return (
        "unknown"
        if counts_from_zero and not every_cell_recurs and (len(numbers) > 1 or not word_columns)
        else "data"
    )


def _families(survey: Survey) -> np.typing.NDArray[np.int64]:
    """Returns each column's index in `FAMILIES`, or -1 if no family has over 2/3 of its values."""
    counts = np.stack([survey.counts[:, family].sum(axis=1) for family in FAMILIES], axis=1)
    is_dominant = 3 * counts.max(axis=1) > 2 * survey.counts[:, CellClass.INTEGER :].sum(axis=1)
    return np.where(is_dominant, counts.argmax(axis=1), -1)


def _similarity(cell: str, column: list[str]) -> int:
    """Returns 1 if the cell resembles the column's values, -1 if it looks like a name, else 0."""
    is_question = cell.endswith("?") and len(column) >= _MIN_ANSWERS
    if is_question and not any("?" in value for value in column):
        return -1  # Forms and surveys name each column after its question.
    for pattern in _VALUE_PATTERNS:
        if 2 * sum(bool(pattern.fullmatch(value)) for value in column) > len(column):
            if pattern.fullmatch(cell):
                return 1
            if _NAME.fullmatch(cell):
                return -1
    # Ids such as user_17 differ only in their digits.
    masked = _DIGITS.sub("0", cell)
    similar_count = sum(_DIGITS.sub("0", value) == masked for value in column)
    return int(
        similar_count > 1
        and ("0" not in masked or 2 * similar_count > len(column) or cell in column)
    )


def _is_year(cell: str) -> bool:
    return len(cell) == 4 and cell.isdecimal() and 1000 < int(cell) < 2200


def _is_series(cells: list[str]) -> bool:
    """Returns whether the cells are several evenly spaced numbers, such as 400, 402, 404."""
    try:
        steps = {round(b - a, 9) for a, b in pairwise(map(float, cells))}
    except ValueError:
        return False
    return len(cells) >= _MIN_SERIES and len(steps) == 1 and steps != {0}


def _is_monotonic(cells: list[str]) -> bool:
    """Returns whether the cells are numbers that strictly rise or strictly fall."""
    try:
        directions = {(a < b) - (a > b) for a, b in pairwise(map(float, cells))}
    except ValueError:
        return False
    return directions in ({1}, {-1})
