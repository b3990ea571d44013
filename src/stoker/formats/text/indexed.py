"""Random access to the rows of text files, through an index.

The index takes 12 bytes per row, and has these arrays:

- `start` and `length` give the byte range of each row in its file.
- `files` gives the first row of each file, followed by the total number of rows.
- `jump_rows` lists the rows that do not start on the line after the previous row, and `jump_lines`
  gives their line numbers. All other line numbers follow from these.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from stoker import _native, memory
from stoker.columns import Blobs, Ints
from stoker.errors import DataError
from stoker.formats.base import RecordSource, locate_rows
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.line_ends import LineEnds, with_line_ends
from stoker.formats.text.pieces import PieceReader, Place
from stoker.formats.text.rows import Chunk
from stoker.runtime import INLINE, Runtime
from stoker.storage.files import Extents, Files
from stoker.storage.index import Index, IndexWriter
from stoker.storage.scans import Piece, Result, scan_pieces

# A result has the length of each row. For the rows that do not directly follow the row before them,
# it also has their number, start and line.
_RESULT_ARRAYS = {"length": "u4", "jump_rows": "i8", "jump_starts": "i8", "jump_lines": "i8"}
_NO_ROWS = [np.empty(0, dtype) for dtype in _RESULT_ARRAYS.values()]


class RowScan(ABC):
    """Finds the rows of a piece, and whatever else a format collects. It is picklable."""

    # The number of rows at the end of a file that `inspect` may leave out. If it is not 0, a result
    # also has `candidates`, the number of its rows with those.
    footer_rows = 0

    def __init__(self, dialect: Dialect, newline: str | None) -> None:
        self.dialect, self.newline = dialect, newline
        self._dialects: dict[str, Dialect] = {}  # Those of the files that have several pieces.

    @abstractmethod
    def settings(self) -> Any:
        """Returns everything on which results depend, apart from the pieces."""

    @abstractmethod
    def inspect(self, reader: PieceReader, line_ends: LineEnds, rows: RowList) -> Result:
        """Adds the piece's rows to `rows`, and returns the format's part of the result."""

    def __call__(self, files: Files, piece: Piece) -> Result:
        if not piece.start:
            return self.scan(files, piece, Place())
        try:
            return self.scan(files, piece, Place(offset=None))
        except DataError:
            return {}  # The guess may be the cause, and the number of the line is not known yet.

    def scan(self, files: Files, piece: Piece, place: Place) -> Result:
        reader, rows = PieceReader(files, piece, place), RowList()
        result = self.inspect(reader, line_ends := LineEnds(place.first_lf), rows)
        return (
            result
            | rows.arrays()
            | {
                "bytes": (reader.first, reader.end),
                "lines": (place.line, reader.line),
                "line_ends": [*vars(line_ends).values()],
            }
        )

    def chunks(self, reader: PieceReader, line_ends: LineEnds) -> Iterator[Chunk]:
        """Yields the rows of a piece, split at the line ends that its file uses."""
        if (dialect := self._dialects.get(reader.label)) is None:
            head = reader.head(self.dialect.max_line_length) if self.newline is None else b""
            dialect = with_line_ends(self.dialect, head, self.newline)
            if reader.piece.stop is not None:
                self._dialects[reader.label] = dialect
        # With several columns, the number of fields shows whether each CR ends a row.
        if self.newline is not None or self.dialect.width > 1:
            return reader.chunks(dialect)
        return line_ends.watch(reader.chunks(dialect), dialect.cr_ends_lines, reader.label)


class RowList:
    """Collects the places of a piece's rows."""

    def __init__(self) -> None:
        self.count = 0
        self._chunks: list[Sequence[Any]] = []

    def add(self, chunk: Chunk) -> None:
        starts = chunk.rows.starts
        lengths, jumps = _native.row_jumps(starts, chunk.rows.lengths, chunk.lines)
        arrays = lengths, jumps + self.count, starts[jumps] + chunk.offset, chunk.lines[jumps]
        self._chunks.append(arrays)
        self.count += len(lengths)

    def arrays(self) -> Result:
        chunks = self._chunks or [_NO_ROWS]
        arrays = chunks[0] if len(chunks) == 1 else map(np.concatenate, zip(*chunks, strict=True))
        return dict(zip(_RESULT_ARRAYS, arrays, strict=True))


class Scanned(NamedTuple):
    """A piece whose result is known to be right."""

    piece: Piece
    place: Place
    result: Result

    @property
    def line_shift(self) -> int:
        """What to add to the numbers of lines in the result."""
        return int(self.place.line - self.result["lines"][0])


def index_rows(
    files: Files, writer: IndexWriter, scan: RowScan, pieces: Sequence[Piece], copied: bool = False
) -> Iterator[tuple[int, Scanned]]:
    """Scans the pieces, writes their rows to the index, and yields the first row of each with it.

    With `copied`, the pieces are scanned in turn, and each result has the `text` of its rows.
    """
    results: Iterable[Result] = scan_pieces(
        files, writer, scan, scan.settings(), [] if copied else pieces
    )
    writer.start_with("start", np.int64)
    first_rows, count, text_size, last_offset = [0], 0, 0, None
    for scanned in _verified(files, scan, pieces, repeat({}, len(pieces)) if copied else results):
        result = scanned.result
        lengths, jumps = result["length"], result["jump_rows"]
        starts = memory.empty(lengths.shape, np.int64)
        _native.fill_row_starts(lengths, jumps, result["jump_starts"] + text_size, starts)
        writer.append("start", starts)
        writer.append("length", lengths)
        if copied:
            writer.append("text", result["text"])
            text_size += len(result["text"])
        # A row's line, less its number, changes only at a jump.
        rows, lines = jumps + count, result["jump_lines"] + scanned.line_shift
        if len(offsets := lines - rows):
            is_new = np.empty(len(offsets), bool)
            is_new[0], is_new[1:] = offsets[0] != last_offset, offsets[1:] != offsets[:-1]
            rows, lines, last_offset = rows[is_new], lines[is_new], offsets[-1]
        writer.append("jump_rows", rows)
        writer.append("jump_lines", lines)
        yield count, scanned
        count += len(lengths)
        if scanned.piece.stop is None:
            first_rows.append(count)
    writer.append("files", np.array(first_rows, np.int64))


def _verified(
    files: Files, scan: RowScan, pieces: Sequence[Piece], results: Iterable[Result]
) -> Iterator[Scanned]:
    """Yields the results, after scanning again the pieces that wrongly assumed their `Place`."""
    held: deque[Scanned] = deque()  # The pieces that may hold some of the footer.
    place, line_ends, count = Place(), LineEnds(), 0
    for piece, result in zip(pieces, results, strict=True):
        if not result or result["bytes"][0] != place.offset or place.first_lf:
            result = scan.scan(files, piece, place)
        held.append(scanned := Scanned(piece, place, result))
        line_ends.add(LineEnds(*result["line_ends"]), scanned.line_shift)
        count += len(result["length"])
        if piece.stop is not None:
            line = result["lines"][1] + scanned.line_shift
            place = Place(result["bytes"][1], line, line_ends.first_lf)
            while held and sum(len(s.result["length"]) for s in [*held][1:]) >= scan.footer_rows:
                yield held.popleft()
            continue
        if line_ends.crs:
            line_ends.check_file(files.label(piece.number))
        rows_after = 0
        for i in reversed(range(len(held) - 1)):
            if (rows_after := rows_after + held[i + 1].result["candidates"]) < scan.footer_rows:
                again = held[i].place._replace(rows_after=rows_after)
                held[i] = Scanned(held[i].piece, again, scan.scan(files, held[i].piece, again))
        yield from held
        held, place, line_ends = deque(), Place(first_row=count), LineEnds()


class RowSource(RecordSource):
    """A source whose rows are byte ranges of text files."""

    def __init__(self, files: Files, index: Index) -> None:
        self.files, self.index = files, index

    def __len__(self) -> int:
        return int(self.index["files"][-1])

    @property
    def file_starts(self) -> Ints:
        return self.index["files"]

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents:
        numbers = locate_rows(self.file_starts, rows)[0]
        lengths = self.index.take("length", rows).astype("i8")
        return Extents(numbers, self.index.take("start", rows), lengths)

    def byte_offsets(self, rows: Ints) -> Ints:
        return self.index.take("start", rows)

    def read_rows(self, rows: Ints, runtime: Runtime = INLINE) -> Blobs:
        """Returns the text of the rows, including their line ends."""
        return self.files.read(*self.extents(rows, ()), runtime)

    def describe(self, row: int) -> str:
        number = locate_rows(self.index["files"], np.array([row]))[0][0]
        (jump,), (since_jump,) = locate_rows(self.index["jump_rows"], np.array([row]))
        return (
            f"{self.files.label(int(number))}, line {self.index['jump_lines'][jump] + since_jump}"
        )

    def corrections(self) -> Sequence[str]:
        return list(self.index.meta.get("corrections", ()))

    def identity(self) -> Any:
        # Options such as `header` and `comment` decide which lines are rows.
        sampled_rows = np.linspace(0, len(self) - 1, min(len(self), 16)).astype(np.int64)
        return [super().identity(), self.index.take("start", sampled_rows).tolist()]
