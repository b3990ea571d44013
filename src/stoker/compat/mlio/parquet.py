"""Splits a stream of concatenated Parquet files into one record for each file."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum

from stoker.compat.mlio.errors import CorruptFooterError, CorruptHeaderError
from stoker.compat.mlio.streams import InputStream, read_some

_MAGIC = b"PAR1"
# The end of one file, followed by the start of the next.
_BOUNDARY = 2 * _MAGIC


class RecordKind(Enum):
    """Whether a record is complete, or which part of a split record it is."""

    COMPLETE = 0
    BEGIN = 1
    MIDDLE = 2
    END = 3


class Record(bytes):
    """The bytes of one record. Its `kind` is always `RecordKind.COMPLETE`."""

    kind = RecordKind.COMPLETE


class RecordReader:
    """The interface of readers that split a stream into records. It is iterable."""

    def read_record(self) -> Record | None:
        """Returns the next record, or None at the end of the stream."""
        raise NotImplementedError

    def peek_record(self) -> Record | None:
        """Returns the record that `read_record` will return, without consuming it."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Record]:
        return iter(self.read_record, None)


class ParquetRecordReader(RecordReader):
    """Splits a stream of concatenated Parquet files into one record for each file.

    Reading raises `CorruptHeaderError` or `CorruptFooterError` if a file is damaged.

    Args:
        stream: The stream, as returned by a store's `open_read()`.

    Example:
        >>> import pyarrow as pa, pyarrow.parquet as pq
        >>> from stoker.compat import mlio
        >>> pq.write_table(pa.table({"x": [1, 2]}), "pair.parquet")
        >>> with mlio.File("pair.parquet").open_read() as stream:
        ...     (record,) = mlio.ParquetRecordReader(stream)
        >>> pq.read_table(pa.BufferReader(record)).to_pydict()
        {'x': [1, 2]}
    """

    def __init__(self, stream: InputStream) -> None:
        self._stream, self._pending, self._offset = stream, bytearray(), 0
        self._peeked: Record | None = None

    def read_record(self) -> Record | None:
        record, self._peeked = self.peek_record(), None
        return record

    def peek_record(self) -> Record | None:
        if self._peeked is None and (size := self._next_size()):
            self._peeked = Record(memoryview(self._pending)[:size])
            self._pending, self._offset = self._pending[size:], self._offset + size
        return self._peeked

    def _next_size(self) -> int:
        """Returns the size of the next file, or 0 at the end of the stream.

        A file ends with the stream, or where a valid footer is followed by another file's magic
        number.
        """
        searched = 0
        while True:
            if not _MAGIC.startswith(self._pending[:4]):
                raise CorruptHeaderError(f"No Parquet file starts at byte {self._offset}.")
            while (boundary := self._pending.find(_BOUNDARY, searched)) >= 0:
                if self._ends_file(boundary + 4):
                    return boundary + 4
                searched = boundary + 1
            searched = max(searched, len(self._pending) - len(_BOUNDARY))
            if not (piece := read_some(self._stream)):
                break
            self._pending += piece
        if self._pending and not self._ends_file(len(self._pending)):
            raise CorruptFooterError(f"The Parquet file at byte {self._offset} has no footer.")
        return len(self._pending)

    def _ends_file(self, size: int) -> bool:
        """Returns whether the first `size` pending bytes end with a valid Parquet footer."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        # The last eight bytes are the length of the metadata and the magic number.
        footer_size = int.from_bytes(self._pending[size - 8 : size - 4], "little") + 8
        if footer_size > size - 4:
            return False
        try:
            pq.read_metadata(pa.BufferReader(self._pending[size - footer_size : size]))
        except (OSError, pa.ArrowException):
            return False
        return True
