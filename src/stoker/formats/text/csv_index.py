"""The one pass over CSV files, which finds their rows and surveys their cells."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from stoker.columns import Blobs
from stoker.errors import DataError, OptionError
from stoker.formats.text import header as top
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.indexed import index_rows, read_head
from stoker.formats.text.inference import Survey
from stoker.formats.text.rows import Chunk, Read, read_rows
from stoker.storage.files import Files
from stoker.storage.index import Index, IndexWriter, open_index

_INDEX_VERSION = 2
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
    for first_row, chunk in index_rows(files, writer, reader.chunks):
        survey.add(Survey.of(chunk.rows, reader.dialect, reader.width), first_row)
        bare += chunk.bare
    writer.append("survey", survey.table.reshape(-1))
    return {
        "dialect": asdict(reader.dialect),
        "width": reader.width,
        "names": reader.names or [],
        "bare": bare,
    }


class _Reader:
    """Settles the dialect and the width from the top of the first file that has rows."""

    def __init__(self, files: Files, dialect: Dialect, layout: Layout) -> None:
        self.files, self.layout, self.header = files, layout, layout.header
        self.names: list[str] | None = None
        for number in range(len(files)):
            self.first, head, label = (
                number,
                read_head(files, number, _HEAD_BYTES),
                files.label(number),
            )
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
                self._take_header(chunk.rows[header], f"{label}, line {chunk.lines[header]}")
            yield chunk.after(above or 0)
            header = None if header is None else header - len(chunk.rows)
            above = above and max(above - len(chunk.rows), 0)

    def _take_header(self, row: bytes, place: str) -> None:
        names = top.header_names(self.dialect.fields(row), place)
        self.names = names if self.names is None else self.names
        if names != self.names:
            raise DataError(
                f"{place}: the header {names[:12]} differs from {self.names[:12]} in "
                f"{self.files.label(self.first)}. Pass single_header=True if only the first file "
                "has one, or open the files apart and join them with stoker.blend."
            )
