"""Detects the dialect, the header and the number of columns of a CSV dataset."""

from __future__ import annotations

from dataclasses import dataclass, replace

from stoker.errors import DataError, OptionError
from stoker.formats.text import header as headers
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.line_ends import with_line_ends
from stoker.storage.files import Files

_HEAD_BYTES = 1 << 20


@dataclass(frozen=True)
class Layout:
    """The options that decide which lines are rows.

    Column types are left out, so that changing them needs no new index.
    """

    header: int | None
    guess_header: bool  # Whether to detect the header row.
    guess_delimiter: bool
    guess_trim: bool
    guess_quote: bool
    newline: str | None
    names: list[str] | None
    skip_rows: int
    skip_footer: int | None  # None means that a row of totals is detected automatically.
    single_header: bool
    repeated_header: str


class Start:
    """What `head`, the beginning of the first file that has rows, shows about all the files."""

    def __init__(self, files: Files, dialect: Dialect, layout: Layout) -> None:
        self.layout, self.header, head_size = layout, layout.header, _HEAD_BYTES
        for number in range(len(files)):
            self.first_file, label = number, files.label(number)
            head = files.read_head(number, head_size)
            dialect = with_line_ends(dialect, head, layout.newline)
            if headers.Sample.of(head, dialect, label, 0, 1).rows:
                break
        else:
            raise DataError(f"{files.label(0)} is empty: it has neither a header nor rows.")
        start, allow_title = self.header or 0, layout.guess_header and layout.names is None
        if layout.guess_delimiter:
            delimiter = headers.choose_delimiter(head, dialect, label, self.header, allow_title)
            dialect = replace(dialect, delimiter=delimiter)
        if layout.newline is None and b"\r" in head:
            first_rows = headers.Sample.of(head, dialect, label, start, 1).rows
            dialect = replace(dialect, width=len(first_rows[-1]) if first_rows else 0)
        # Read until the head has three rows. The last may be incomplete, which leaves two.
        while len(head) == head_size:
            if len(headers.Sample.of(head, dialect, label, start, 3).rows) >= 3:
                break
            head = files.read_head(number, head_size := 4 * head_size)
            dialect = with_line_ends(dialect, head, layout.newline)
        if layout.guess_trim:
            dialect = replace(
                dialect, trim=headers.is_spaced(head, dialect, label, start, allow_title)
            )
        sample = headers.Sample.of(head, dialect, label, start)
        if not sample.rows:
            raise DataError(f"{label} has no row {self.header} to take the names from.")
        self.head, first = head, self._detect_header(sample)
        self.first_row = sample.rows[first]
        self.width = self._detect_width(sample.rows[first:], label)
        self.dialect = replace(dialect, width=self.width)
        # Commas and semicolons are so common in text that files with those delimiters always use
        # quoting. With other delimiters, quotes may be ordinary text.
        self.may_be_unquoted = (
            layout.guess_quote
            and dialect.quote is not None
            and dialect.delimiter not in (",", ";")
            and not (allow_title and self.first_row and sample.texts[first].startswith(b'"'))
        )

    def _detect_header(self, sample: headers.Sample) -> int:
        """Sets `self.header`, and returns the number of the sample's first row below any title."""
        if not self.layout.guess_header:
            return 0
        if self.layout.names is None:
            self.header = sample.find_header()
            return self.header
        names = [name.encode() for name in self.layout.names]
        for row in (0, sample.title_rows()):
            if [name.strip() for name in sample.rows[row]] == names:
                self.header = row
                return row
        return 0

    def _detect_width(self, rows: list[list[bytes]], label: str) -> int:
        """Returns the number of columns, given the first rows below any title."""
        names, width = self.layout.names, headers.width_of(rows[0], rows[1:])
        if width > headers.MAX_COLUMNS:
            raise DataError(f"{label} exceeds the limit of {headers.MAX_COLUMNS:,} columns.")
        if names is None:
            return headers.usual_width(rows) if self.header is None else width
        if not any(headers.filled_width(row) <= len(names) <= len(row) for row in rows):
            raise OptionError(f"names has {len(names)} names, but {label} has {width} columns.")
        return len(names)
