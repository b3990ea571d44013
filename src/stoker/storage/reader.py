"""Seekable streams that read one file of a `Files` by byte range."""

import io
from typing import Any, BinaryIO

import numpy as np

from stoker.storage.files import Files


class SeekableReader(io.RawIOBase):
    """A stream of a known size. A subclass's `readinto` reads at `_position`, and advances it."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._size)[whence] + offset, 0)
        return self._position


class RangeReader(SeekableReader):
    """An unbuffered stream in which every read is one call of `Files.read`."""

    def __init__(self, files: Files, number: int) -> None:
        super().__init__(int(files.sizes[number]))
        self._files, self._number = files, np.array([number])

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        start = self._position
        length = max(min(len(buffer), self._size - start), 0)
        data = self._files.read(self._number, np.array([start]), np.array([length])).data
        memoryview(buffer).cast("B")[:length] = data.data
        self._position += length
        return length


def open_ranged(files: Files, number: int) -> BinaryIO:
    """Opens a file for reading scattered parts. Unlike `Files.open`, it does not prefetch."""
    return io.BufferedReader(RangeReader(files, number))
