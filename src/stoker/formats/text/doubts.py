"""What a user should be told on opening a CSV file, since it may not read as they expect."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Ints, take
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
# In one chunk: the rows whose lines have their delimiters counted, and their cells surveyed.
_MOST_TALL, _MOST_JOINED = 256, 4
_SUSPICIONS = {
    "header": "repeats the header, as in files that were joined. Leave such rows out with filter",
    "joined": (
        "starts a quoted field that takes in what look like whole rows below it. If the quote is "
        "a stray one, pass quoted_newlines=False, or quote=None if quotes mean nothing in this file"
    ),
}


def suspect_rows(
    chunk: Chunk, header: bytes, dialect: Dialect, survey: Survey
) -> Iterator[tuple[str, int]]:
    """The first row, if any, for each of `_SUSPICIONS`. The survey is of this chunk."""
    rows = chunk.rows
    alike = np.flatnonzero(rows.lengths == len(header))
    for at, byte in enumerate(header):
        if not len(alike := alike[rows.data[rows.starts[alike] + at] == byte]):
            break
    yield from (("header", row) for row in alike[:1].tolist())
    if (width := len(survey.table)) > 1:
        spanning = _tallest(chunk)
        joined = spanning[_native.joined_rows(take(rows, spanning), dialect, width)]
        for row in joined[:_MOST_JOINED].tolist():
            if _lines_fit(rows[row], dialect, survey):
                yield "joined", row
                break


def _tallest(chunk: Chunk) -> Ints:
    """The rows that may span lines; where that is common, those with most, and the last."""
    heights = np.diff(chunk.lines)
    tall = np.flatnonzero(heights > 1)
    if len(tall) > _MOST_TALL:
        tall = np.sort(tall[np.argpartition(-heights[tall], _MOST_TALL)[:_MOST_TALL]])
    return np.append(tall, len(heights))[: len(chunk.lines)]


def _lines_fit(row: bytes, dialect: Dialect, survey: Survey) -> bool:
    """Whether most later lines of a row have no text where most rows have numbers or the like."""
    lines = row.replace((dialect.quote or "").encode(), b"").splitlines()[1:]
    own = Survey.of(Blobs.of(lines), replace(dialect, quote=None), len(survey.table))
    typed = survey.counts[:, Class.INTEGER : Class.TEXT].sum(1) > survey.counts[:, Class.TEXT]
    return not (typed & (2 * own.counts[:, Class.TEXT] > own.counts.sum(1))).any()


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
