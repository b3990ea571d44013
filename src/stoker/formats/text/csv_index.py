"""The one pass over CSV files, which finds their rows and surveys their cells.

Columns are numbered as in the first file. Each of `meta["orders"]` gives their places in some
files, and the array `order` says which of those each file follows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from stoker.columns import Blobs
from stoker.errors import DataError, OptionError
from stoker.formats.text import header as top
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.doubts import suspect_rows
from stoker.formats.text.indexed import index_rows, read_head
from stoker.formats.text.inference import Survey
from stoker.formats.text.rows import Chunk, Read, read_rows
from stoker.storage.files import Files
from stoker.storage.index import Index, IndexWriter, open_index

_INDEX_VERSION = 4
_HEAD_BYTES = 1 << 20


@dataclass(frozen=True)
class Layout:
    """Where the rows are. Types and names are not here: changing them needs no new index."""

    header: int | None
    guess_header: bool  # Whether the header is checked, or with `names`, looked for.
    guess_delimiter: bool
    guess_trim: bool
    names: list[str] | None
    skip_rows: int
    single_header: bool


def open_csv_index(files: Files, dialect: Dialect, layout: Layout) -> Index:
    options = {"dialect": asdict(dialect), "layout": asdict(layout)}
    return open_index("csv", _INDEX_VERSION, files, _build, options)


def _build(
    files: Files, writer: IndexWriter, dialect: dict[str, Any], layout: dict[str, Any]
) -> dict[str, Any]:
    reader = _Reader(files, Dialect(**dialect), Layout(**layout))
    survey, bare = Survey.of(Blobs.of([]), reader.dialect, reader.width), 0
    suspects: dict[str, int] = {}
    for first_row, chunk in index_rows(files, writer, reader.chunks):
        found = Survey.of(chunk.rows, reader.dialect, reader.width)
        survey.add(Survey(found.table[reader.order]), first_row)
        bare += chunk.bare
        for kind, row in suspect_rows(chunk, reader.header_text, reader.dialect, found):
            suspects.setdefault(kind, first_row + row)
    writer.append("survey", survey.table.reshape(-1))
    writer.append("order", reader.file_orders)
    return {
        "dialect": asdict(reader.dialect),
        "width": reader.width,
        "names": reader.names or [],
        "bare": bare,
        "suspects": suspects,
        "orders": list(reader.orders),
    }


class _Reader:
    """Settles the dialect and the width from the top of the first file that has rows."""

    def __init__(self, files: Files, dialect: Dialect, layout: Layout) -> None:
        self.files, self.layout, self.header = files, layout, layout.header
        self.names: list[str] | None = None
        self.header_text = b""  # The last header seen.
        for number in range(len(files)):
            self.first, label = number, files.label(number)
            head = read_head(files, number, _HEAD_BYTES)
            if top.sample(head, dialect, label, 0):
                break
        else:
            raise DataError(f"{files.label(0)} is empty: it has neither a header nor rows.")
        if layout.guess_delimiter:
            dialect = replace(
                dialect, delimiter=top.choose_delimiter(head, dialect, label, self.header)
            )
        if layout.guess_trim:
            dialect = replace(dialect, trim=top.is_spaced(head, dialect, label, self.header))
        self.dialect = dialect
        rows = top.sample(head, dialect, label, self.header or 0)
        while len(rows) < 3 and len(head) < files.sizes[number]:  # The last row may be cut.
            head = read_head(files, number, 4 * len(head))
            rows = top.sample(head, dialect, label, self.header or 0)
        self.width = self._settle_width(rows, label)
        self.order = np.arange(self.width)  # Of the file that is being read.
        self.orders = {tuple(range(self.width)): 0}
        self.file_orders = np.zeros(len(files), np.int64)

    def _settle_width(self, rows: list[list[bytes]], label: str) -> int:
        names = self.layout.names
        if not rows:
            raise DataError(f"{label} has no row {self.header} to take the names from.")
        width = top.width_of(rows[0], rows[1:])
        if width > top.MAX_COLUMNS:
            raise DataError(f"{label} is past the limit of {top.MAX_COLUMNS:,} columns.")
        if names is None:
            if self.layout.guess_header and rows[0]:
                top.check_header(rows, label)
            if self.header is None:
                return top.usual_width(rows)
            return width
        if self.layout.guess_header and [name.strip() for name in rows[0]] == [
            *map(str.encode, names)
        ]:
            self.header = 0
        if not any(top.filled_width(row) <= len(names) <= len(row) for row in rows):
            raise OptionError(f"names has {len(names)} names, but {label} has {width} columns.")
        return len(names)

    def chunks(self, number: int, read: Read) -> Iterator[Chunk]:
        """The data rows of a file."""
        label, above, header = self.files.label(number), None, None
        for chunk in read_rows(read, self.dialect, label):
            if above is None and len(chunk.rows):
                above = int(top.declared_delimiter(chunk.rows[0]) is not None)
                if number == self.first or not self.layout.single_header:
                    header = None if self.header is None else above + self.header
                    above = (above if header is None else header + 1) + self.layout.skip_rows
            if header is not None and 0 <= header < len(chunk.rows):
                self.header_text = chunk.rows[header]
                order = self._order_of(self.header_text, f"{label}, line {chunk.lines[header]}")
                self.order = np.array(order, np.int64)
                self.file_orders[number] = self.orders.setdefault(order, len(self.orders))
            yield chunk.after(above or 0)
            header = None if header is None else header - len(chunk.rows)
            above = above and max(above - len(chunk.rows), 0)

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
