"""What a user should be told on opening a CSV file, since it may not read as they expect."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from stoker.formats.text.cells import Fault, explain
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.indexed import RowSource
from stoker.formats.text.inference import Class, Survey, Verdict

_OTHER_DATE = re.compile(
    r"(\d\d?[-./ ](\d\d?|[A-Za-z]{3,9})[-./ ]|[A-Za-z]{3,9} \d\d?,? )\d{4}\b.*"
    r"|\d\d?/\d\d?/\d\d|\d{4}[-/]\d\d?[-/]\d\d?"
)
_WITH_UNIT = re.compile(r"-?[$€£¥] ?-?[\d.,]+|-?[\d.,]+(\s?[%$€£¥]|\s[A-Za-zµ°]{1,3})")
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


@dataclass(frozen=True)
class Doubts:
    source: RowSource
    dialect: Dialect
    survey: Survey

    def about_rows(self) -> Iterator[str]:
        source = self.source
        if bare := source.index.meta["bare"]:
            yield (
                f"Left out {bare:,} row(s) of {source.files.label(0)} that hold nothing but "
                "delimiters. Pass skip_blank_lines=False to read them as nulls."
            )
        if len(source) > 1 and _TOTAL.fullmatch(self._cell(len(source) - 1, 0)):
            yield (
                f"{source.describe(len(source) - 1)} looks like a row of totals. Leave it out "
                "with select(slice(0, -1)) if it is one."
            )

    def about_columns(self, inferred: Mapping[str, tuple[int, Verdict]]) -> Iterator[str]:
        for name, (column, verdict) in inferred.items():
            if verdict.doubt:
                yield (
                    f"{self.source.files.label(0)}, field {name!r} is read as {verdict.dtype}: "
                    f"{verdict.doubt}. Pass types= to settle it."
                )
            row = verdict.first_misfit
            if row < 0 and verdict.dtype == "string":
                row = self.survey.first(column, [Class.TEXT])
            if row >= 0 and (reason := self._reason(name, verdict, row, self._cell(row, column))):
                yield f"{self.source.describe(row)}, field {name!r}: {reason}."

    def _reason(self, name: str, verdict: Verdict, row: int, cell: str) -> str | None:
        if verdict.dtype != "string":
            reason = explain(Fault(row, 0, "Syntax", cell), self.dialect, 0, name, verdict.dtype)
            below = " If this row belongs to the header, pass skip_rows=1." * (row == 0)
            return f"{reason}.{below} The column has {verdict.misfits:,} such bad row(s)"
        if verdict.misfits:
            return (
                f"{verdict.misfits:,} cell(s) such as {cell!r} make the column text, though most "
                "are not. Pass types= to settle it, or missing= if they stand for no value"
            )
        if _OTHER_DATE.fullmatch(cell) or _WITH_UNIT.fullmatch(cell):
            return (
                f"the column is read as text, since {cell!r} is neither a plain number nor a "
                f'date such as 2024-01-31. Pass types={{"{name}": "string"}} to say so, and '
                "decode it with a function if need be"
            )
        return None

    def _cell(self, row: int, column: int) -> str:
        fields = self.dialect.fields(self.source.read_rows(np.array([row]))[0])
        return fields[column][:60].decode(errors="replace").strip() if fields else ""
