"""Detects whether the quotes in a CSV file enclose fields or are ordinary text."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from stoker import _native
from stoker.columns import Blobs, take
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.inference import CellClass, Survey
from stoker.formats.text.rows import Chunk, Quotes

# At most this many rows in each MiB of a chunk have their lines surveyed separately.
_MAX_SURVEYED_ROWS = 16


@dataclass
class QuoteStats:
    """Statistics about the quotes in all files.

    A multi-line row is "joined" if each of its lines looks like a complete row, which suggests that
    a stray quote has merged several rows.
    """

    quotes: Quotes = field(default_factory=Quotes)
    multiline: int = 0
    joined: int = 0
    first_joined: int = -1
    # Whether the later lines of a joined row have numbers, booleans or dates in typed columns.
    joined_values: bool = False

    def add(self, chunk: Chunk, first_row: int, dialect: Dialect, survey: Survey) -> None:
        """Adds a chunk to the statistics. `survey` is the survey of that chunk."""
        if any(chunk.quotes):
            self.quotes = Quotes(*map(sum, zip(self.quotes, chunk.quotes, strict=True)))
        if not chunk.quotes.fields or not len(chunk.rows):
            return
        multiline_rows = np.flatnonzero(np.diff(chunk.lines) > 1)
        if b"\n" in chunk.rows[len(chunk.rows) - 1].rstrip().replace(b"\r", b"\n"):
            multiline_rows = np.append(multiline_rows, len(chunk.rows) - 1)
        self.multiline += len(multiline_rows)
        if len(survey.table) < 2:
            return
        candidates = multiline_rows[
            _native.joined_rows(take(chunk.rows, multiline_rows), dialect, len(survey.table))
        ]
        is_typed = (
            survey.counts[:, CellClass.INTEGER : CellClass.TEXT].sum(1)
            > survey.counts[:, CellClass.TEXT]
        )
        for row in candidates[: _MAX_SURVEYED_ROWS * max(len(chunk.rows.data) >> 20, 1)].tolist():
            later_lines = (
                chunk.rows[row].replace((dialect.quote or "").encode(), b"").splitlines()[1:]
            )
            line_survey = Survey.of(
                Blobs.of(later_lines), replace(dialect, quote=None), len(survey.table)
            )
            value_counts = line_survey.counts[is_typed, CellClass.INTEGER : CellClass.TEXT].sum(1)
            if not is_typed.any() or (
                value_counts.any()
                and (value_counts >= line_survey.counts[is_typed, CellClass.TEXT]).all()
            ):
                self.joined += 1
                self.joined_values |= bool(value_counts.any())
                self.first_joined = first_row + row if self.joined == 1 else self.first_joined

    def merge(self, later: QuoteStats, first_row: int) -> None:
        """Merges in the statistics of later rows, the first of which is row `first_row`."""
        self.quotes = Quotes(*map(sum, zip(self.quotes, later.quotes, strict=True)))
        if later.joined and not self.joined:
            self.first_joined = first_row + later.first_joined
        self.multiline += later.multiline
        self.joined += later.joined
        self.joined_values |= later.joined_values

    def stray_row(self) -> int:
        """Returns the first row that a stray quote seems to have merged with others, or -1.

        In a file with many multi-line cells, a few look like rows by chance. Joined rows that hold
        only text therefore count only if they are more than a tenth of the multi-line rows.
        """
        return self.first_joined if self.joined_values or 10 * self.joined > self.multiline else -1

    def is_text(self, rows: int) -> bool:
        """Returns whether the quotes are text, because far too many break CSV's rules."""
        quotes = self.quotes
        invalid = quotes.inner + quotes.broken
        # Quotes are taken as text if invalid uses outnumber escaped quotes by over four to one. The
        # exception is a file that has a quoted field for most rows, and few invalid uses.
        mostly_quoted = quotes.fields > 4 * invalid and 2 * quotes.fields > rows
        affects_parsing = quotes.fields + quotes.broken > 0
        return affects_parsing and invalid > 4 * quotes.escaped and not mostly_quoted
