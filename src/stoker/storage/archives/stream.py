"""One member of a zip archive as a seekable stream."""

import zlib
from typing import Any, BinaryIO

from stoker.errors import DataError
from stoker.runtime import check_stopped
from stoker.storage.reader import SeekableReader

DAMAGED = "it is damaged in its zip archive. Copy or download the archive again"
_STEP_BYTES = 256 << 10


class MemberReader(SeekableReader):
    """Reads the member that is stored in the `span` of an open archive, and has `size` bytes.

    The checksum is verified if all the bytes are read in order. Seeking backwards in a deflated
    member expands it again from its start.
    """

    def __init__(
        self, archive: BinaryIO, span: range, size: int, crc: int, is_deflated: bool, label: str
    ) -> None:
        super().__init__(size)
        self._archive, self._span, self._crc = archive, span, crc
        self._is_deflated, self._label = is_deflated, label
        self._restart()

    def _restart(self) -> None:
        self._inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        # The stored bytes that have been inflated, and the plain ones that have been checked.
        self._consumed = self._checked = self._running_crc = 0

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        if (length := min(len(view), self._size - self._position)) <= 0:
            return 0
        if self._is_deflated:
            if self._position < self._checked:
                self._restart()
            while self._checked < self._position:
                self._check(self._inflate(min(self._position - self._checked, _STEP_BYTES)))
            data = self._inflate(length)
        else:
            data = self._read_stored(self._position, length)
        if self._position == self._checked:
            self._check(data)
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read_stored(self, start: int, length: int) -> bytes:
        self._archive.seek(self._span.start + start)
        if not (data := self._archive.read(min(length, len(self._span) - start))):
            raise self._damaged()
        return data

    def _inflate(self, limit: int) -> bytes:
        """Returns the next plain bytes, at least one and at most `limit`."""
        try:
            while not (data := self._inflater.decompress(self._inflater.unconsumed_tail, limit)):
                check_stopped()
                if self._inflater.eof:
                    raise self._damaged()
                stored = self._read_stored(self._consumed, _STEP_BYTES)
                self._consumed += len(stored)
                if data := self._inflater.decompress(stored, limit):
                    break
        except zlib.error:
            raise self._damaged() from None
        return data

    def _check(self, data: bytes) -> None:
        self._checked += len(data)
        self._running_crc = zlib.crc32(data, self._running_crc)
        if self._checked == self._size and self._running_crc != self._crc:
            raise self._damaged()

    def _damaged(self) -> DataError:
        return DataError(f"{self._label}: {DAMAGED}.")

    def close(self) -> None:
        self._archive.close()
        super().close()
