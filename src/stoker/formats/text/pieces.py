"""Divides large text files into pieces, and finds the rows of each piece on its own.

A piece has the rows that end in its range of bytes, so its first row starts before that range.
Where it starts is guessed, by splitting some text ahead of the range: splitting finds the true row
ends soon after any starting point, even one inside quotes. `indexed.py` checks every guess against
the end of the piece before, and scans a piece again if it was wrong.
"""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from stoker.columns import Bytes
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.rows import Chunk, check_remainder, check_start, split_chunk
from stoker.runtime import check_stopped
from stoker.storage.cache import cache_limit
from stoker.storage.files import Extents, Files
from stoker.storage.local import LOCAL
from stoker.storage.remote.store import Prefetch
from stoker.storage.scans import Piece

# Each chunk costs some time with the GIL, which limits the number of threads that are of use.
_CHUNK_BYTES = 4 << 20
# A file has this many pieces, within the limits for the number of chunks in each.
_PIECES, _MIN_PIECE_CHUNKS, _MAX_PIECE_CHUNKS = 64, 2, 16
# A guess starts this many bytes ahead of its piece, and further if no row ends there.
_LEAD_BYTES, _QUOTED_LEAD_BYTES = 8 << 10, 128 << 10
_HEAD_BYTES, _SMALL_BYTES = 1 << 20, 64 << 10
_MAX_PREFETCHED_BYTES = 16 << 20


class Place(NamedTuple):
    """What a piece's scan knows about the rest of its file. The defaults are for its beginning."""

    offset: int | None = 0  # Where the first row starts, or None if that must be guessed.
    line: int = 1  # The number of that row's line.
    first_lf: int | None = None  # See `LineEnds`.
    first_row: int = 0  # The number of rows in the files before this one.
    # The number of rows in later pieces. None means that they have more than any footer.
    rows_after: int | None = None


def pieces_of(files: Files, number: int, detail: Any = None) -> list[Piece]:
    """Returns a file's pieces, which depend only on its size. A compressed file is one piece."""
    size = 0 if files.expanded is not None and files.expanded[number] else int(files.sizes[number])
    chunks = min(max(size // _PIECES // _CHUNK_BYTES, _MIN_PIECE_CHUNKS), _MAX_PIECE_CHUNKS)
    step = chunks * _CHUNK_BYTES
    bounds = [0, *range(step, size - step + 1, step), None]
    return [Piece(number, start or 0, stop, detail) for start, stop in pairwise(bounds)]


def read_start(files: Files, number: int, size: int) -> bytes:
    """Like `Files.read_head`. It takes half the time for a few bytes of a local file."""
    if files.store is not LOCAL:
        return files.read_head(number, size)
    with files.open(number) as file:
        return file.read(size)


class PieceReader:
    """Reads the rows of one piece.

    After `chunks`, `first` and `end` are the offsets around them, and `line` is the next line.
    """

    def __init__(self, files: Files, piece: Piece, place: Place) -> None:
        self.files, self.piece, self.place = files, piece, place
        self.label, self.size = files.label(piece.number), files.size(piece.number)
        self.first = self.end = place.offset or 0
        self.line = place.line
        self._head: Bytes = np.empty(0, np.uint8)

    def whole_file(self) -> PieceReader:
        reader = PieceReader(self.files, self.piece._replace(start=0, stop=None), Place())
        reader._head = self._head
        return reader

    def head(self, max_line_length: int) -> bytes:
        """Returns the start of the file, up to its first line end at least."""
        size = _HEAD_BYTES
        while True:
            self._head = self._read(0, min(max(size, _CHUNK_BYTES), self.size))
            head = self._head[:size].tobytes()
            if size >= self.size or size > max_line_length or b"\n" in head or b"\r" in head[:-1]:
                return head
            size *= 2

    def _read(self, start: int, stop: int) -> Bytes:
        if stop <= len(self._head):
            return self._head[start:stop]
        if not start and stop <= _SMALL_BYTES:
            return np.frombuffer(read_start(self.files, self.piece.number, stop), np.uint8)
        return self.files.read(*self._extents(start, stop)).data

    def _extents(self, start: int, stop: int) -> Extents:
        return Extents(*np.array([[self.piece.number], [start], [stop - start]], np.int64))

    def _guess_first(self, dialect: Dialect) -> int:
        stop = self.piece.start
        lead = _QUOTED_LEAD_BYTES if dialect.quote and dialect.quoted_newlines else _LEAD_BYTES
        while True:
            start = max(stop - lead, 0)
            used = split_chunk(self._read(start, stop), dialect, self.label, start, 1, False)[1]
            if used or not start:
                return start + used
            lead *= 8  # This ends with an error once a row is too long.

    def chunks(self, dialect: Dialect) -> Iterator[Chunk]:
        """Yields the rows. Chunks end at the same offsets however the file is divided."""
        position, step = self.piece.start, _CHUNK_BYTES
        stop = self.size if self.piece.stop is None else self.piece.stop
        ahead = min(_MAX_PREFETCHED_BYTES, cache_limit() // 128) if self.files.remote else 0
        if self.place.offset is None:
            self.first = self.end = self._guess_first(dialect)
        with closing(Prefetch()) as prefetch:
            while position < stop:
                check_stopped()
                # A long row makes the reads grow, so that it is not split again and again.
                position = min(position + step * max((position - self.end) // step, 1), stop)
                if ahead and position < stop:
                    prefetch.request(
                        self.files, self._extents(position, min(position + ahead, stop))
                    )
                if not self.end:
                    first_bytes = self._read(0, min(max(position, 8), self.size))
                    check_start(start := first_bytes[:8].tobytes(), self.label)
                    self.end = len(codecs.BOM_UTF8) * start.startswith(codecs.BOM_UTF8)
                    buffer = first_bytes[self.end : position]
                else:
                    buffer = self._read(self.end, max(position, self.end))
                chunk, used, line_count = split_chunk(
                    buffer, dialect, self.label, self.end, self.line, position == self.size
                )
                self.end, self.line = self.end + used, self.line + line_count
                if chunk:
                    yield chunk
                check_remainder(len(buffer) - used, dialect, self.label, self.line)
