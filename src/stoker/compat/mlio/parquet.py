"""`ParquetRecordReader`: the Parquet files that follow one another in a stream."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum

from stoker.compat.mlio.errors import CorruptFooterError, CorruptHeaderError
from stoker.compat.mlio.streams import InputStream, read_some

_MAGIC = b"PAR1"
_SEAM = 2 * _MAGIC


class RecordKind(Enum):
    COMPLETE = 0
    BEGIN = 1
    MIDDLE = 2
    END = 3


class Record(bytes):
    kind = RecordKind.COMPLETE


class RecordReader:
    def read_record(self) -> Record | None:
        raise NotImplementedError

    def peek_record(self) -> Record | None:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Record]:
        return iter(self.read_record, None)


class ParquetRecordReader(RecordReader):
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
        """A file ends with the stream, or where a sound footer meets the next file's magic."""
        searched = 0
        while True:
            if not _MAGIC.startswith(self._pending[:4]):
                raise CorruptHeaderError(f"No Parquet file starts at byte {self._offset}.")
            while (seam := self._pending.find(_SEAM, searched)) >= 0:
                if self._ends_file(seam + 4):
                    return seam + 4
                searched = seam + 1
            searched = max(searched, len(self._pending) - len(_SEAM))
            if not (piece := read_some(self._stream)):
                break
            self._pending += piece
        if self._pending and not self._ends_file(len(self._pending)):
            raise CorruptFooterError(f"The Parquet file at byte {self._offset} has no footer.")
        return len(self._pending)

    def _ends_file(self, size: int) -> bool:
        import pyarrow as pa
        import pyarrow.parquet as pq

        footer = int.from_bytes(self._pending[size - 8 : size - 4], "little") + 8
        if footer > size - 4:
            return False
        try:
            pq.read_metadata(pa.BufferReader(self._pending[size - footer : size]))
        except (OSError, pa.ArrowException):
            return False
        return True
