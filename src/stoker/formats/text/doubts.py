"""What a user should be told on opening a CSV file, since it may not read as they expect."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from stoker.formats.text.cells import Fault, explain
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.indexed import RowSource
from stoker.formats.text.inference import Class, Survey, Verdict
from stoker.formats.text.rows import Chunk

_OTHER_DATE = re.compile(
    r"(\d\d?[-./ ](\d\d?|[A-Za-z]{3,9})[-./ ]|[A-Za-z]{3,9} \d\d?,? )\d{4}\b.*"
    r"|\d\d?/\d\d?/\d\d|\d{4}[-/]\d\d?[-/]\d\d?"
)
_WITH_UNIT = re.compile(r"-?[$€£¥] ?-?[\d.,]+|-?[\d.,]+(\s?[%$€£¥]|\s[A-Za-zµ°]{1,3})")
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_SUSPICIONS = {
    "header": "repeats the header, as in files that were joined. Leave such rows out with filter",
    "joined": (
        "starts a quoted field that takes in whole rows below it. Pass quote=None if quotes mean "
        "nothing in this file"
    ),
}


def suspect_rows(
    chunk: Chunk, header: bytes, dialect: Dialect, width: int
) -> Iterator[tuple[str, int]]:
    """The first row, if any, for each of `_SUSPICIONS`."""
    rows = chunk.rows
    alike = np.flatnonzero(rows.lengths == len(header))
    for at, byte in enumerate(header):
        if not len(alike := alike[rows.data[rows.starts[alike] + at] == byte]):
            break
    yield from (("header", row) for row in alike[:1].tolist())
    # Prose has commas and semicolons, so its lines would often look like rows.
    if width > 1 and dialect.delimiter in ("\t", "|"):
        mark = dialect.delimiter.encode()
        for row in np.flatnonzero(np.diff(chunk.lines, append=0) != 1).tolist():
            lines = rows[row].splitlines()
            if len(lines) > 1 and all(line.count(mark) == width - 1 for line in lines):
                yield "joined", row
                break


@dataclass(frozen=True)
class Doubts:
    source: RowSource
    dialect: Dialect
    survey: Survey
    cell: Callable[[int, int], str]  # By row and column.

    def about_rows(self) -> Iterator[str]:
        source = self.source
        if bare := source.index.meta["bare"]:
            yield (
                f"Left out {bare:,} row(s) of {source.files.label(0)} that hold nothing but "
                "delimiters. Pass skip_blank_lines=False to read them as nulls."
            )
        for kind, row in source.index.meta["suspects"].items():
            yield f"{source.describe(row)} {_SUSPICIONS[kind]}."
        if len(source) > 1 and _TOTAL.fullmatch(self.cell(len(source) - 1, 0)):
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
            if row >= 0 and (reason := self._reason(name, verdict, row, self.cell(row, column))):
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
