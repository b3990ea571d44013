"""Finds the data rows in a piece of a CSV file, and surveys their cells."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from stoker import _native
from stoker.columns import groups
from stoker.errors import DataError
from stoker.formats.text import footer
from stoker.formats.text import header as headers
from stoker.formats.text.csv_start import Start
from stoker.formats.text.indexed import RowList, RowScan
from stoker.formats.text.inference import Survey
from stoker.formats.text.line_ends import KEPT_CRS, LineEnds, with_line_ends
from stoker.formats.text.pieces import PieceReader
from stoker.formats.text.quoting import QuoteStats
from stoker.formats.text.rows import Chunk, read_rows
from stoker.storage.scans import Result


@dataclass
class _Header:
    """The header of one file."""

    text: bytes
    order: list[int] | None = None  # The position of each column, unless it is the usual one.
    data_start: int = 0  # The offset of the first data row, in a file that has several pieces.


class CsvScan(RowScan):
    """The `detail` of a piece says whether its file lacks the header and the skipped rows."""

    def __init__(self, start: Start, first_label: str) -> None:
        super().__init__(start.dialect, start.layout.newline)
        self.layout, self.header, self.width = start.layout, start.header, start.width
        self.footer_rows = 1 if self.layout.skip_footer is None else self.layout.skip_footer
        self._first_label = first_label
        self._headers: dict[tuple[str, bool], _Header] = {}  # Of the files with several pieces.
        # The names and the text of the first file's header.
        self.names: list[str] | None = None
        self.header_text = b""
        if self.header is not None:
            dialect = with_line_ends(self.dialect, start.head, self.newline)
            chunks = read_rows(io.BytesIO(start.head).read, dialect, first_label)
            first = _Header(b"")
            any(first.text for _ in self._below_header(chunks, first, first_label, False))
            self.header_text = first.text

    def settings(self) -> Any:
        return self.dialect, self.layout, self.header, self.header_text

    def inspect(self, reader: PieceReader, line_ends: LineEnds, rows: RowList) -> Result:
        header, corrections, candidates = _Header(self.header_text), set[str](), [0]
        survey, quoting, empty_rows = None, QuoteStats(), 0
        first_cells: dict[str, str] = {}

        def counted(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
            for chunk in chunks:
                candidates[0] += len(chunk.rows)
                yield chunk

        chunks = counted(self._data_rows(reader, line_ends, header, corrections))
        for chunk in self._without_footer(chunks, reader, corrections):
            own = chunk_survey = Survey.of(chunk.rows, self.dialect, self.width)
            if header.order is not None:
                own = Survey(chunk_survey.table[header.order])
            if reader.files.expanded is not None and reader.files.expanded[reader.piece.number]:
                first_cells |= self._first_cells(chunk, rows.count, header, survey, own)
            quoting.add(chunk, rows.count, self.dialect, chunk_survey)
            if survey is None:
                survey = own
            else:
                survey.add(own, rows.count)
            rows.add(chunk)
            empty_rows += chunk.empty_rows
            if chunk.kept_crs:
                corrections.add(KEPT_CRS)
        return {
            "survey": survey and survey.table,
            "order": header.order,
            "candidates": candidates[0],
            "empty_rows": empty_rows,
            "quoting": astuple(quoting) if any(quoting.quotes) else None,
            "corrections": sorted(corrections),
            "first_cells": first_cells,
        }

    def _first_cells(
        self, chunk: Chunk, first_row: int, header: _Header, earlier: Survey | None, survey: Survey
    ) -> dict[str, str]:
        """Returns the chunk's cells that are the first of their class, by "ROW COLUMN".

        Opening a dataset inspects these cells, and must not expand a compressed file to do so.
        """
        columns, classes = np.nonzero((survey.counts > 0) & (not earlier or earlier.counts == 0))
        order, cells = header.order or range(self.width), {}
        for row, indices in groups(survey.firsts[columns, classes]):
            fields = self.dialect.fields(chunk.rows[row]) or []
            for column in columns[indices].tolist():
                cells[f"{first_row + row} {column}"] = cell_start(fields, order[column])
        return cells

    def _data_rows(
        self, reader: PieceReader, line_ends: LineEnds, header: _Header, corrections: set[str]
    ) -> Iterator[Chunk]:
        """Yields the piece's rows below the header, and fills in `header`."""
        piece, label = reader.piece, reader.label
        if not piece.start and piece.stop is None:
            chunks = self._below_header(self.chunks(reader, line_ends), header, label, piece.detail)
        else:
            vars(header).update(vars(self._header_of(reader)))
            chunks = (_from(chunk, header.data_start) for chunk in self.chunks(reader, line_ends))
        for chunk in chunks:
            yield self._without_repeats(chunk, header.text, label, corrections)

    def _header_of(self, reader: PieceReader) -> _Header:
        """Reads a file that has several pieces up to its first data row."""
        if (header := self._headers.get(key := (reader.label, reader.piece.detail))) is None:
            header, chunks = _Header(self.header_text), self.chunks(reader.whole_file(), LineEnds())
            below = self._below_header(chunks, header, *key)
            starts = (
                chunk.offset + int(chunk.rows.starts[0]) for chunk in below if len(chunk.rows)
            )
            header.data_start = next(starts, reader.size)
            self._headers[key] = header
        return header

    def _without_footer(
        self, chunks: Iterator[Chunk], reader: PieceReader, corrections: set[str]
    ) -> Iterator[Chunk]:
        rows_after = 0 if reader.piece.stop is None else reader.place.rows_after
        if rows_after is None:
            return chunks
        if self.layout.skip_footer is not None:
            return footer.without_last(chunks, self.layout.skip_footer - rows_after)
        return footer.without_totals(
            chunks, self.dialect, lambda last: self._is_totals(reader, last, corrections)
        )

    def _below_header(
        self, chunks: Iterator[Chunk], found: _Header, label: str, is_bare: bool
    ) -> Iterator[Chunk]:
        """Yields the rows below a file's header, and records that header in `found`."""
        rows_to_skip, header = None, None
        for chunk in chunks:
            if rows_to_skip is None and len(chunk.rows):
                rows_to_skip = int(headers.declared_delimiter(chunk.rows[0]) is not None)
                if not is_bare:
                    header = None if self.header is None else self._header_row(chunk, rows_to_skip)
                    if header is not None:
                        rows_to_skip = header + 1
                    rows_to_skip += self.layout.skip_rows
            if header is not None and 0 <= header < len(chunk.rows):
                found.text = chunk.rows[header].rstrip(b"\r\n")
                if found.text != self.header_text or self.names is None:
                    found.order = self._order_of(found.text, f"{label}, line {chunk.lines[header]}")
            yield chunk.select(slice(rows_to_skip, None)) if rows_to_skip else chunk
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

    def _without_repeats(
        self, chunk: Chunk, header_text: bytes, label: str, corrections: set[str]
    ) -> Chunk:
        """Drops rows that repeat the header, which occur in concatenated files."""
        rows, choice = chunk.rows, self.layout.repeated_header
        if choice == "keep" or not header_text:
            return chunk
        repeats = _native.repeated_rows(rows.data, rows.starts, rows.lengths, header_text)
        if not repeats:
            return chunk
        header = header_text.decode()
        if choice == "infer" and (self.width == 1 or not any(map(str.isalpha, header))):
            raise DataError(
                f"{label}, line {chunk.lines[repeats[0]]}: {header[:60]!r} repeats the header, and "
                'could be data too. Pass repeated_header="skip" to leave such rows out, or "keep".'
            )
        corrections.add("rows that repeat the header are left out")
        return chunk.select(np.delete(np.arange(len(rows)), repeats))

    def _is_totals(self, reader: PieceReader, last: Chunk, corrections: set[str]) -> bool:
        """Returns whether a last row with a label such as "Total" is the sum of the rows above.

        Raises `DataError` if the row could be either totals or data.
        """
        chunks = self._data_rows(reader.whole_file(), LineEnds(), _Header(self.header_text), set())
        row_kind = footer.classify_last_row(chunks, last.rows[0], self.dialect)
        if row_kind == "totals":
            corrections.add("the row of totals at the end of a file is left out")
        if row_kind != "unknown":
            return row_kind == "totals"
        label = footer.totals_label(last.rows[0], self.dialect)
        raise DataError(
            f"{reader.label}, line {last.lines[0]}: the last row is labelled "
            f"{label!r}, and may be a row of totals. "
            "Pass skip_footer=1 to leave it out, or skip_footer=0 if it is data."
        )

    def _order_of(self, header: bytes, location: str) -> list[int] | None:
        """Returns the position of each column in a file with this header, if it differs."""
        names = headers.header_names(self.dialect.fields(header), location)
        first_names = self.names = names if self.names is None else self.names
        if names == first_names:
            return None
        positions = {name: number for number, name in enumerate(names)}
        # If the header has fewer fields than `names`, it is unknown which columns they belong to.
        is_aligned = self.layout.names is None or len(names) == self.width
        if (
            is_aligned
            and len(positions) == len(names) == len(first_names)
            and positions.keys() == set(first_names)
        ):
            return [*map(positions.__getitem__, first_names), *range(len(first_names), self.width)]
        differing = sorted(positions.keys() ^ set(first_names))
        raise DataError(
            f"{location}: the header differs from that of {self._first_label} in "
            f"{differing[:12] or 'its order, which is ambiguous'}. Pass single_header=True if "
            "only the first file has one. If the files differ in their columns or delimiter, open "
            "them separately and join them with stoker.blend."
        )


def _from(chunk: Chunk, offset: int) -> Chunk:
    """Leaves out the rows that start before an offset in the file."""
    if offset <= chunk.offset:
        return chunk
    return chunk.select(slice(int(chunk.rows.starts.searchsorted(offset - chunk.offset)), None))


def cell_start(fields: list[bytes], position: int) -> str:
    """Returns the start of a row's cell, for messages."""
    return fields[position][:60].decode(errors="replace").strip() if position < len(fields) else ""
