"""The one pass over CSV files, which finds their rows and surveys their cells.

Columns are numbered as in the first file. Each of `meta["orders"]` gives their places in some
files, and the array `order` says which of those each file follows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from stoker import _native
from stoker.columns import Blobs
from stoker.errors import DataError, OptionError
from stoker.formats.text import footer
from stoker.formats.text import header as top
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.indexed import index_rows, read_head
from stoker.formats.text.inference import Survey
from stoker.formats.text.line_ends import KEPT_CRS, read_file_rows, with_line_ends
from stoker.formats.text.quoting import Quoting
from stoker.formats.text.rows import Chunk, Read, RowTooLongError
from stoker.storage.files import Files
from stoker.storage.index import Index, IndexWriter, open_index

_INDEX_VERSION = 5
_HEAD_BYTES = 1 << 20


@dataclass(frozen=True)
class Layout:
    """Where the rows are. Types and names are not here: changing them needs no new index."""

    header: int | None
    guess_header: bool  # Whether the header is checked, or with `names`, looked for.
    guess_delimiter: bool
    guess_trim: bool
    guess_quote: bool
    newline: str | None
    names: list[str] | None
    skip_rows: int
    skip_footer: int | None  # None: a row of totals is looked for.
    single_header: bool
    repeated_header: str


def open_csv_index(files: Files, dialect: Dialect, layout: Layout) -> tuple[Index, list[str]]:
    """The index, and any of `Source.corrections` that it does not hold itself.

    Files whose quotes turn out to be text take a second pass, and a second index.
    """

    def index_with(dialect: Dialect) -> Index:
        options = {"dialect": asdict(dialect), "layout": asdict(layout)}
        return open_index("csv", _INDEX_VERSION, files, _build, options)

    index = index_with(dialect)
    if index.meta["quotes_are_text"]:
        delimiter = index.meta["dialect"]["delimiter"]
        unquoted = index_with(replace(dialect, delimiter=delimiter, quote=None))
        if unquoted.meta["misshapen"] <= index.meta.get("misshapen", np.inf):
            moved = "count" in index.meta and index.meta["count"] != unquoted.meta["count"]
            return unquoted, ["its quotes are part of the text, and join no lines"] * moved
    return index, []


def _build(
    files: Files, writer: IndexWriter, dialect: dict[str, Any], layout: dict[str, Any]
) -> dict[str, Any]:
    reader = _Reader(files, Dialect(**dialect), Layout(**layout))
    unreadable = {"dialect": asdict(reader.dialect), "quotes_are_text": True}
    if reader.may_be_unquoted and not reader.first_row:
        return unreadable
    survey, quoting = Survey.of(Blobs.of([]), reader.dialect, reader.width), Quoting()
    count = bare = 0
    try:
        for first_row, chunk in index_rows(files, writer, reader.chunks):
            found = Survey.of(chunk.rows, reader.dialect, reader.width)
            survey.add(Survey(found.table[reader.order]), first_row)
            quoting.add(chunk, first_row, reader.dialect, found)
            count, bare = first_row + len(chunk.rows), bare + chunk.bare
            if chunk.kept_crs:
                reader.corrections.add(KEPT_CRS)
    except RowTooLongError:
        if reader.may_be_unquoted:  # A quote is never closed, or else the second pass fails too.
            return unreadable
        raise
    writer.append("survey", survey.table.reshape(-1))
    writer.append("order", reader.file_orders)
    return {
        "dialect": asdict(reader.dialect),
        "width": reader.width,
        "names": reader.names or [],
        "count": count,
        "bare": bare,
        "misshapen": count - int(survey.counts[:1].sum()),
        "quotes_are_text": reader.may_be_unquoted and quoting.is_text(count),
        "stray_row": quoting.stray_row(),
        "corrections": sorted(reader.corrections),
        "orders": list(reader.orders),
    }


class _Reader:
    """Settles the dialect and the width from the top of the first file that has rows."""

    def __init__(self, files: Files, dialect: Dialect, layout: Layout) -> None:
        self.files, self.layout, self.header = files, layout, layout.header
        self.names: list[str] | None = None
        self.header_text = b""  # The last header seen.
        self.corrections: set[str] = set()
        for number in range(len(files)):
            self.first, label = number, files.label(number)
            head = read_head(files, number, _HEAD_BYTES)
            dialect = with_line_ends(dialect, head, layout.newline)
            if top.Sample.of(head, dialect, label, 0, 1).rows:
                break
        else:
            raise DataError(f"{files.label(0)} is empty: it has neither a header nor rows.")
        start, titles = self.header or 0, layout.guess_header and layout.names is None
        if layout.guess_delimiter:
            mark = top.choose_delimiter(head, dialect, label, self.header, titles)
            dialect = replace(dialect, delimiter=mark)
        if layout.newline is None and b"\r" in head:
            first_rows = top.Sample.of(head, dialect, label, start, 1).rows
            dialect = replace(dialect, width=len(first_rows[-1]) if first_rows else 0)
        while len(head) < files.sizes[number]:  # The last row may be cut.
            if len(top.Sample.of(head, dialect, label, start, 3).rows) >= 3:
                break
            head = read_head(files, number, 4 * len(head))
            dialect = with_line_ends(dialect, head, layout.newline)
        if layout.guess_trim:
            dialect = replace(dialect, trim=top.is_spaced(head, dialect, label, start, titles))
        sample = top.Sample.of(head, dialect, label, start)
        if not sample.rows:
            raise DataError(f"{label} has no row {self.header} to take the names from.")
        first = self._settle_header(sample)
        self.first_row = sample.rows[first]
        self.width = self._settle_width(sample.rows[first:], label)
        self.dialect = replace(dialect, width=self.width)
        # Commas and semicolons are so common in text that their writers always quote.
        self.may_be_unquoted = (
            layout.guess_quote
            and dialect.quote is not None
            and dialect.delimiter not in (",", ";")
            and not (titles and self.first_row and sample.texts[first].startswith(b'"'))
        )
        self.order = np.arange(self.width)  # Of the file that is being read.
        self.orders, self.order_number = {tuple(range(self.width)): 0}, 0
        self.file_orders = np.zeros(len(files), np.int64)

    def _settle_header(self, sample: top.Sample) -> int:
        """Returns the sample's first row that is no title."""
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

    def _settle_width(self, rows: list[list[bytes]], label: str) -> int:
        names, width = self.layout.names, top.width_of(rows[0], rows[1:])
        if width > top.MAX_COLUMNS:
            raise DataError(f"{label} is past the limit of {top.MAX_COLUMNS:,} columns.")
        if names is None:
            return top.usual_width(rows) if self.header is None else width
        if not any(top.filled_width(row) <= len(names) <= len(row) for row in rows):
            raise OptionError(f"names has {len(names)} names, but {label} has {width} columns.")
        return len(names)

    def chunks(self, number: int, read: Read) -> Iterator[Chunk]:
        """The data rows of a file."""
        count = self.layout.skip_footer
        chunks = self._below_header(number, read)
        if count is not None:
            return footer.without_last(chunks, count)
        return footer.without_totals(chunks, self.dialect, partial(self._is_totals, number))

    def _below_header(self, number: int, read: Read) -> Iterator[Chunk]:
        label, above, header = self.files.label(number), None, None
        for chunk in read_file_rows(read, self.dialect, label, self.layout.newline):
            if above is None and len(chunk.rows):
                above = int(top.declared_delimiter(chunk.rows[0]) is not None)
                if number == self.first or not self.layout.single_header:
                    header = None if self.header is None else self._header_row(chunk, above)
                    above = (above if header is None else header + 1) + self.layout.skip_rows
            if header is not None and 0 <= header < len(chunk.rows):
                text = chunk.rows[header].rstrip(b"\r\n")
                if text != self.header_text or self.names is None:
                    order = self._order_of(text, f"{label}, line {chunk.lines[header]}")
                    self.header_text, self.order = text, np.array(order, np.int64)
                    self.order_number = self.orders.setdefault(order, len(self.orders))
                self.file_orders[number] = self.order_number
            yield self._without_repeats(chunk.select(slice(above, None)) if above else chunk, label)
            header = None if header is None else header - len(chunk.rows)
            above = above and max(above - len(chunk.rows), 0)

    def _header_row(self, chunk: Chunk, start: int) -> int:
        """In a file's first chunk. The title of a later file may be longer, shorter or absent."""
        if self.layout.guess_header and self.names is not None:
            for row in range(start, len(chunk.rows)):
                if (text := chunk.rows[row].rstrip(b"\r\n")) == self.header_text:
                    return row
                names = sorted(name.encode() for name in self.names)
                fields = self.dialect.fields(text) or []
                filled = top.filled_width(fields)
                if sorted(name.strip() for name in fields[:filled]) == names:
                    return row
                is_row = filled >= self.width and not text.startswith((b"#", b'"#'))
                if is_row or row > top.MOST_COMMENTS:
                    break
        return start + (self.header or 0)

    def _without_repeats(self, chunk: Chunk, label: str) -> Chunk:
        """Files that were joined end to end repeat their header."""
        rows, choice = chunk.rows, self.layout.repeated_header
        if choice == "keep" or not self.header_text:
            return chunk
        repeats = _native.repeated_rows(rows.data, rows.starts, rows.lengths, self.header_text)
        if not repeats:
            return chunk
        shown = self.header_text.decode()
        if choice == "infer" and (self.width == 1 or not any(map(str.isalpha, shown))):
            raise DataError(
                f"{label}, line {chunk.lines[repeats[0]]}: {shown[:60]!r} repeats the header, and "
                'could be data too. Pass repeated_header="skip" to leave such rows out, or "keep".'
            )
        self.corrections.add("rows that repeat the header are left out")
        return chunk.select(np.delete(np.arange(len(rows)), repeats))

    def _is_totals(self, number: int, last: Chunk) -> bool:
        """Whether a last row with a label of totals holds a sum. If in doubt, it is refused."""
        with self.files.open(number) as file:
            chunks = self._below_header(number, file.read)
            if footer.ends_in_sums(chunks, last.rows[0], self.dialect):
                self.corrections.add("the row of totals at the end of a file is left out")
                return True
        label = footer.totals_label(last.rows[0], self.dialect)
        first = next(field for field in self.dialect.fields(last.rows[0]) or [] if field.strip())
        if first.decode(errors="replace").strip() != label:
            return False  # "Total" is a category here, as in `2024,Total,17`.
        raise DataError(
            f"{self.files.label(number)}, line {last.lines[0]}: the last row is labelled "
            f"{label!r}, and may be a row of totals. "
            "Pass skip_footer=1 to leave it out, or skip_footer=0 if it is data."
        )

    def _order_of(self, header: bytes, place: str) -> tuple[int, ...]:
        """Where each column stands under this header."""
        names = top.header_names(self.dialect.fields(header), place)
        first = self.names = names if self.names is None else self.names
        if names == first:
            return tuple(range(self.width))
        places = {name: number for number, name in enumerate(names)}
        # A header that is shorter than the given `names` may not stand above its own columns.
        aligned = self.layout.names is None or len(names) == self.width
        if aligned and len(places) == len(names) == len(first) and places.keys() == set(first):
            return (*map(places.__getitem__, first), *range(len(first), self.width))
        odd = sorted(places.keys() ^ set(first))
        raise DataError(
            f"{place}: the header differs from that of {self.files.label(self.first)} in "
            f"{odd[:12] or 'its order, which is ambiguous'}. Pass single_header=True if only the "
            "first file has one. If the files differ in their columns or delimiter, open them "
            "apart and join them with stoker.blend."
        )
