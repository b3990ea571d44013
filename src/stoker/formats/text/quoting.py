"""Whether the quotes of a CSV file enclose fields, or are part of its text."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from stoker import _native
from stoker.columns import Blobs, take
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.inference import Class, Survey
from stoker.formats.text.rows import Chunk, Quotes

# In one chunk, the most rows whose lines are surveyed one by one.
_MOST_JOINED = 16


@dataclass
class Quoting:
    """What the quotes of all files show. Rows are "joined" if each line looks like a whole row."""

    quotes: Quotes = field(default_factory=Quotes)
    multiline: int = 0
    joined: int = 0
    first_joined: int = -1
    joined_values: bool = False  # Whether such lines have numbers or the like in the right places.

    def add(self, chunk: Chunk, first_row: int, dialect: Dialect, survey: Survey) -> None:
        """`survey` is of this chunk."""
        if any(chunk.quotes):
            self.quotes = Quotes(*map(sum, zip(self.quotes, chunk.quotes, strict=True)))
        if not chunk.quotes.fields or not len(chunk.rows):
            return
        tall = np.flatnonzero(np.diff(chunk.lines) > 1)
        if b"\n" in chunk.rows[len(chunk.rows) - 1].rstrip().replace(b"\r", b"\n"):
            tall = np.append(tall, len(chunk.rows) - 1)
        self.multiline += len(tall)
        if len(survey.table) < 2:
            return
        alike = tall[_native.joined_rows(take(chunk.rows, tall), dialect, len(survey.table))]
        typed = survey.counts[:, Class.INTEGER : Class.TEXT].sum(1) > survey.counts[:, Class.TEXT]
        for row in alike[:_MOST_JOINED].tolist():
            texts = chunk.rows[row].replace((dialect.quote or "").encode(), b"").splitlines()[1:]
            lines = Survey.of(Blobs.of(texts), replace(dialect, quote=None), len(survey.table))
            values = lines.counts[typed, Class.INTEGER : Class.TEXT].sum(1)
            if not typed.any() or (
                values.any() and (values >= lines.counts[typed, Class.TEXT]).all()
            ):
                self.joined += 1
                self.joined_values |= bool(values.any())
                self.first_joined = first_row + row if self.joined == 1 else self.first_joined

    def stray_row(self) -> int:
        """The first row that a stray quote seems to have joined with others, or -1.

        Among many cells of several lines, the odd one looks like rows of text by chance.
        """
        return self.first_joined if self.joined_values or 10 * self.joined > self.multiline else -1

    def is_text(self, rows: int) -> bool:
        """Whether the quotes that no CSV writer makes far outnumber those that only one would."""
        quotes = self.quotes
        against = quotes.inner + quotes.broken
        mostly_quoted = quotes.fields > 4 * against and 2 * quotes.fields > rows
        matters = quotes.fields + quotes.broken > 0
        return matters and against > 4 * quotes.escaped and not mostly_quoted
