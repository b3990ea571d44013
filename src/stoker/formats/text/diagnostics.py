"""Warnings about inferred CSV types: a column has bad cells, or is unexpectedly text."""

from __future__ import annotations

import re
from collections.abc import Callable

from stoker.formats.text.cells import CellError, explain
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.inference import CellClass, InferredType, Survey

_WITH_UNIT = re.compile(r"-?[$€£¥] ?-?[\d.,]+|-?[\d.,]+(\s?[%$€£¥]|\s[A-Za-zµ°]{1,3})")


def type_warning(
    column: int,
    dtype: str,
    inferred: InferredType,
    survey: Survey,
    dialect: Dialect,
    locate: Callable[[int, int], tuple[str, str, str]],
) -> str | None:
    """Returns a warning about a column whose type was inferred, or None if it needs none.

    `locate(row, column)` returns a cell's location, its text and the name of its column.
    """
    mismatch_count = survey.count(column, inferred.mismatches)
    if not mismatch_count and dtype != "string":
        return None
    if (
        row := survey.first(column, inferred.mismatches or inferred.family or [CellClass.TEXT])
    ) < 0:
        return None
    location, cell, name = locate(row, column)
    if dtype != "string":
        reason = explain(
            CellError(row, 0, "Syntax", cell), dialect, 0, name, dtype, is_first=row == 0
        )
        reason += f". The column has {mismatch_count:,} such bad row(s)"
    elif inferred.text_reason:
        reason = f"the column is read as text, since {inferred.text_reason}. Pass types= to choose"
    elif mismatch_count:
        reason = (
            f"{mismatch_count:,} cell(s) such as {cell!r} make the column text, unlike the "
            "others. Pass types= to choose its type, or missing= if they stand for no value"
        )
    elif _WITH_UNIT.fullmatch(cell):
        reason = (
            f"the column is read as text, since {cell!r} has a unit. Pass "
            f'types={{"{name}": "string"}} to confirm that, and decode it with a function if needed'
        )
    else:
        return None
    return f"{location}, field {name!r}: {reason}."
