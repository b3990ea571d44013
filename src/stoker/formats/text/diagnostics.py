"""What a user is told on opening a CSV file: its bad cells, and why a column is text."""

from __future__ import annotations

import re
from collections.abc import Callable

from stoker.formats.text.cells import Fault, explain
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.inference import Class, Survey, Verdict

_WITH_UNIT = re.compile(r"-?[$€£¥] ?-?[\d.,]+|-?[\d.,]+(\s?[%$€£¥]|\s[A-Za-zµ°]{1,3})")


def doubt_about(
    column: int,
    dtype: str,
    verdict: Verdict,
    survey: Survey,
    dialect: Dialect,
    locate: Callable[[int, int], tuple[str, str, str]],
) -> str | None:
    """A warning about a column whose type was inferred. `locate` is as in `Notations`."""
    count = survey.count(column, verdict.misfits)
    if not count and dtype != "string":
        return None
    if (row := survey.first(column, verdict.misfits or verdict.family or [Class.TEXT])) < 0:
        return None
    where, cell, name = locate(row, column)
    if dtype != "string":
        reason = explain(Fault(row, 0, "Syntax", cell), dialect, 0, name, dtype, is_first=row == 0)
        reason += f". The column has {count:,} such bad row(s)"
    elif verdict.doubt:
        reason = f"the column is read as text, since {verdict.doubt}. Pass types= to settle it"
    elif count:
        reason = (
            f"{count:,} cell(s) such as {cell!r} make the column text, though most are not. Pass "
            "types= to settle it, or missing= if they stand for no value"
        )
    elif _WITH_UNIT.fullmatch(cell):
        reason = (
            f"the column is read as text, since {cell!r} has a unit. Pass "
            f'types={{"{name}": "string"}} to say so, and decode it with a function if need be'
        )
    else:
        return None
    return f"{where}, field {name!r}: {reason}."
