"""Builds the index of CSV files in one pass, which finds the rows and surveys their cells.

Columns are numbered as in the first file, but other files may order them differently.
`meta["orders"]` lists the distinct orders, each as the position of every column. The index array
`order` gives, for each file, the number of its entry in that list.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from stoker import _native
from stoker.columns import Blobs, groups
from stoker.errors import DataError, OptionError
from stoker.formats.text import footer
from stoker.formats.text import header as headers
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.indexed import index_rows
from stoker.formats.text.inference import Survey
from stoker.formats.text.line_ends import KEPT_CRS, read_file_rows, with_line_ends
from stoker.formats.text.quoting import QuoteStats
from stoker.formats.text.rows import Chunk, Read, RowTooLongError
from stoker.storage.files import Files
from stoker.storage.index import Index, IndexWriter, open_index

_INDEX_VERSION = 6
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


def open_csv_index(files: Files, dialect: Dialect, layout: Layout) -> tuple[Index, list[str]]:
    """Returns the index, and the `Source.corrections` that are not stored in it.

    Files whose quotes turn out to be ordinary text need a second pass and a second index.
    """

    def index_with(dialect: Dialect) -> Index:
        options = {"dialect": asdict(dialect), "layout": asdict(layout)}
        return open_index("csv", _INDEX_VERSION, files, _build, options)

    index = index_with(dialect)
    if index.meta["quotes_are_text"]:
        delimiter = index.meta["dialect"]["delimiter"]
        unquoted = index_with(replace(dialect, delimiter=delimiter, quote=None))
        if unquoted.meta["misshapen"] <= index.meta.get("misshapen", np.inf):
            rows_differ = "count" in index.meta and index.meta["count"] != unquoted.meta["count"]
            return unquoted, ["its quotes are part of the text, and join no lines"] * rows_differ
    return index, []


def _build(
    files: Files, writer: IndexWriter, dialect: dict[str, Any], layout: dict[str, Any]
) -> dict[str, Any]:
    reader = _RowReader(files, Dialect(**dialect), Layout(**layout))
    needs_second_pass = {"dialect": asdict(reader.dialect), "quotes_are_text": True}
    if reader.may_be_unquoted and not reader.first_row:
        return needs_second_pass
    survey, quoting = Survey.of(Blobs.of([]), reader.dialect, reader.width), QuoteStats()
    count = empty_rows = 0
    first_cells: dict[str, str] = {}
    try:
        for first_row, chunk in index_rows(files, writer, reader.chunks):
            chunk_survey = Survey.of(chunk.rows, reader.dialect, reader.width)
            in_column_order = Survey(chunk_survey.table[reader.order])
            if files.expanded is not None:
                first_cells |= _first_cells(reader, chunk, first_row, survey, in_column_order)
            survey.add(in_column_order, first_row)
            quoting.add(chunk, first_row, reader.dialect, chunk_survey)
            count, empty_rows = first_row + len(chunk.rows), empty_rows + chunk.empty_rows
            if chunk.kept_crs:
                reader.corrections.add(KEPT_CRS)
    except RowTooLongError:
        # An unclosed quote may be the cause. If not, the second pass reports the error.
        if reader.may_be_unquoted:
            return needs_second_pass
        raise
    writer.append("survey", survey.table.reshape(-1))
    writer.append("order", reader.file_orders)
    return {
        "dialect": asdict(reader.dialect),
        "width": reader.width,
        "names": reader.names or [],
        "count": count,
        "bare": empty_rows,  # The rows that hold only delimiters.
        # The survey skips rows that have broken quotes or the wrong number of fields.
        "misshapen": count - int(survey.counts[:1].sum()),
        "quotes_are_text": reader.may_be_unquoted and quoting.is_text(count),
        "stray_row": quoting.stray_row(),
        "corrections": sorted(reader.corrections),
        "orders": list(reader.orders),
        "first_cells": first_cells,
    }


def _first_cells(
    reader: _RowReader, chunk: Chunk, first_row: int, earlier: Survey, survey: Survey
) -> dict[str, str]:
    """Returns the chunk's cells that are the first of their class, by "ROW COLUMN".

    Opening a dataset inspects these cells, and must not expand a compressed file to do so.
    """
    columns, classes = np.nonzero((earlier.counts == 0) & (survey.counts > 0))
    cells = {}
    for row, indices in groups(survey.firsts[columns, classes]):
        fields = reader.dialect.fields(chunk.rows[row]) or []
        for column in columns[indices].tolist():
            cells[f"{first_row + row} {column}"] = cell_start(fields, reader.order[column])
    return cells


def cell_start(fields: list[bytes], position: int) -> str:
    """Returns the start of a row's cell, for messages."""
    return fields[position][:60].decode(errors="replace").strip() if position < len(fields) else ""


class _RowReader:
    """Reads the data rows of each file.

    The dialect, the header and the number of columns are detected from the beginning of the first
    file that has rows.
    """

    def __init__(self, files: Files, dialect: Dialect, layout: Layout) -> None:
        self.files, self.layout, self.header = files, layout, layout.header
        self.names: list[str] | None = None
        self.header_text = b""  # The text of the most recent header row.
        self.corrections: set[str] = set()
        for number in range(len(files)):
            self.first_file, label = number, files.label(number)
            head = files.read_head(number, _HEAD_BYTES)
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
        while len(head) < files.size(number):
            if len(headers.Sample.of(head, dialect, label, start, 3).rows) >= 3:
                break
            head = files.read_head(number, 4 * len(head))
            dialect = with_line_ends(dialect, head, layout.newline)
        if layout.guess_trim:
            dialect = replace(
                dialect, trim=headers.is_spaced(head, dialect, label, start, allow_title)
            )
        sample = headers.Sample.of(head, dialect, label, start)
        if not sample.rows:
            raise DataError(f"{label} has no row {self.header} to take the names from.")
        first = self._detect_header(sample)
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
        self.order = np.arange(self.width)  # The column order of the current file.
        self.orders, self.order_number = {tuple(range(self.width)): 0}, 0
        self.file_orders = np.zeros(len(files), np.int64)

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

    def chunks(self, number: int, read: Read) -> Iterator[Chunk]:
        """Yields the data rows of a file, without its header and footer."""
        footer_rows = self.layout.skip_footer
        chunks = self._below_header(number, read)
        if footer_rows is not None:
            return footer.without_last(chunks, footer_rows)
        return footer.without_totals(chunks, self.dialect, partial(self._is_totals, number))

    def _below_header(self, number: int, read: Read) -> Iterator[Chunk]:
        """Yields the rows below a file's header, and records the order of its columns."""
        label, rows_to_skip, header = self.files.label(number), None, None
        for chunk in read_file_rows(read, self.dialect, label, self.layout.newline):
            if rows_to_skip is None and len(chunk.rows):
                rows_to_skip = int(headers.declared_delimiter(chunk.rows[0]) is not None)
                if number == self.first_file or not self.layout.single_header:
                    header = None if self.header is None else self._header_row(chunk, rows_to_skip)
                    if header is not None:
                        rows_to_skip = header + 1
                    rows_to_skip += self.layout.skip_rows
            if header is not None and 0 <= header < len(chunk.rows):
                text = chunk.rows[header].rstrip(b"\r\n")
                if text != self.header_text or self.names is None:
                    order = self._order_of(text, f"{label}, line {chunk.lines[header]}")
                    self.header_text, self.order = text, np.array(order, np.int64)
                    self.order_number = self.orders.setdefault(order, len(self.orders))
                self.file_orders[number] = self.order_number
            data_rows = chunk.select(slice(rows_to_skip, None)) if rows_to_skip else chunk
            yield self._without_repeats(data_rows, label)
            header = None if header is None else header - len(chunk.rows)
            rows_to_skip = rows_to_skip and max(rows_to_skip - len(chunk.rows), 0)

    def _header_row(self, chunk: Chunk, start: int) -> int:
        """Finds the header in a file's first chunk.

        Its position can differ between files, because a title may be longer, shorter or absent.
        """
        if self.layout.guess_header and self.names is not None:
            for row in range(start, len(chunk.rows)):
                if (text := chunk.rows[row].rstrip(b"\r\n")) == self.header_text:
                    return row
                names = sorted(name.encode() for name in self.names)
                fields = self.dialect.fields(text) or []
                filled = headers.filled_width(fields)
                if sorted(name.strip() for name in fields[:filled]) == names:
                    return row
                is_table_row = filled >= self.width and not text.startswith((b"#", b'"#'))
                if is_table_row or row > headers.MAX_COMMENTS:
                    break
        return start + (self.header or 0)

    def _without_repeats(self, chunk: Chunk, label: str) -> Chunk:
        """Drops rows that repeat the header, which occur in concatenated files."""
        rows, choice = chunk.rows, self.layout.repeated_header
        if choice == "keep" or not self.header_text:
            return chunk
        repeats = _native.repeated_rows(rows.data, rows.starts, rows.lengths, self.header_text)
        if not repeats:
            return chunk
        header = self.header_text.decode()
        if choice == "infer" and (self.width == 1 or not any(map(str.isalpha, header))):
            raise DataError(
                f"{label}, line {chunk.lines[repeats[0]]}: {header[:60]!r} repeats the header, and "
                'could be data too. Pass repeated_header="skip" to leave such rows out, or "keep".'
            )
        self.corrections.add("rows that repeat the header are left out")
        return chunk.select(np.delete(np.arange(len(rows)), repeats))

    def _is_totals(self, number: int, last: Chunk) -> bool:
        """Returns whether a last row with a label such as "Total" is the sum of the rows above.

        Raises `DataError` if the row could be either totals or data.
        """
        with self.files.open(number) as file:
            chunks = self._below_header(number, file.read)
            row_kind = footer.classify_last_row(chunks, last.rows[0], self.dialect)
        if row_kind == "totals":
            self.corrections.add("the row of totals at the end of a file is left out")
        if row_kind != "unknown":
            return row_kind == "totals"
        label = footer.totals_label(last.rows[0], self.dialect)
        raise DataError(
            f"{self.files.label(number)}, line {last.lines[0]}: the last row is labelled "
            f"{label!r}, and may be a row of totals. "
            "Pass skip_footer=1 to leave it out, or skip_footer=0 if it is data."
        )

    def _order_of(self, header: bytes, location: str) -> tuple[int, ...]:
        """Returns the position of each column in a file with this header."""
        names = headers.header_names(self.dialect.fields(header), location)
        first_names = self.names = names if self.names is None else self.names
        if names == first_names:
            return tuple(range(self.width))
        positions = {name: number for number, name in enumerate(names)}
        # If the header has fewer fields than `names`, it is unknown which columns they belong to.
        is_aligned = self.layout.names is None or len(names) == self.width
        if (
            is_aligned
            and len(positions) == len(names) == len(first_names)
            and positions.keys() == set(first_names)
        ):
            return (*map(positions.__getitem__, first_names), *range(len(first_names), self.width))
        differing = sorted(positions.keys() ^ set(first_names))
        raise DataError(
            f"{location}: the header differs from that of {self.files.label(self.first_file)} in "
            f"{differing[:12] or 'its order, which is ambiguous'}. Pass single_header=True if "
            "only the first file has one. If the files differ in their columns or delimiter, open "
            "them separately and join them with stoker.blend."
        )
