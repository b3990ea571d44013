"""Streams that read a store's bytes as they arrive."""

from __future__ import annotations

import io
import os
import select
import time
import zlib
from typing import Any, BinaryIO, Self

import numpy as np

from stoker.compat.mlio.errors import InflateError, NotSupportedError, StreamError
from stoker.runtime import check_stopped

_READ_SIZE = 1 << 20
_POLL_SECONDS = 0.05
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS  # Adding 32 makes zlib accept either header.


# The result of `read(size)`. MLIO's class of this name offers only the buffer protocol.
MemorySlice = memoryview


class InputStream:
    """A stream of bytes, which is also a context manager. A subclass needs only `read`.

    Attributes:
        closed: Whether `close` has been called.
        seekable: Whether `seek`, `size` and `position` are supported.
        supports_zero_copy: Whether `read(size)` returns a view of the store's own memory.
    """

    closed = False
    seekable = False
    supports_zero_copy = False

    def read(self, buf: Any) -> Any:
        """Reads the next bytes.

        Args:
            buf: A writable buffer to fill from its start. The built-in streams also accept a
                maximum number of bytes.

        Returns:
            The number of bytes read, which is 0 at the end. If `buf` is a number, the result is
            a `MemorySlice` of the bytes instead.
        """
        raise NotImplementedError

    def seek(self, position: int) -> None:
        """Moves to another position.

        Args:
            position: The offset in bytes from the start.

        Raises:
            NotSupportedError: If the stream is not seekable.
        """
        raise NotSupportedError("This stream cannot seek.")

    @property
    def size(self) -> int:
        """The size of a seekable stream, in bytes."""
        raise NotSupportedError("This stream cannot seek, so its size is not known.")

    @property
    def position(self) -> int:
        """The current offset in a seekable stream, in bytes."""
        raise NotSupportedError("This stream cannot seek, so it has no position.")

    def close(self) -> None:
        """Closes the stream, and releases its file or pipe."""
        self.closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _Stream(InputStream):
    """The base of the built-in streams, whose `read` also accepts a number of bytes."""

    def _next(self, size: int) -> bytes | memoryview:
        raise NotImplementedError

    def read(self, buf: Any) -> Any:
        if self.closed:
            raise StreamError("The stream is closed.")
        if isinstance(buf, int):
            return MemorySlice(self._next(buf) if buf else b"")
        target = memoryview(buf).cast("B")
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)


def read_some(stream: InputStream, size: int = _READ_SIZE) -> bytes:
    """Reads up to `size` bytes from any stream. The result is empty only at the end."""
    check_stopped()
    if isinstance(stream, _Stream):
        return bytes(stream.read(size))
    buffer = np.empty(size, np.uint8)
    return buffer[: stream.read(buffer.data)].tobytes()


def read_all(stream: InputStream) -> bytes:
    return b"".join(iter(lambda: read_some(stream), b""))


class MemoryStream(_Stream):
    seekable = supports_zero_copy = True

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def _next(self, size: int) -> memoryview:
        data = self._data[self._position :][:size]
        self._position += len(data)
        return data

    def seek(self, position: int) -> None:
        self._position = min(max(position, 0), self.size)

    @property
    def size(self) -> int:
        return len(self._data)

    @property
    def position(self) -> int:
        return self._position


class FileStream(_Stream):
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.seekable = file, file.seekable()

    def _next(self, size: int) -> bytes:
        return self._file.read(size)

    def seek(self, position: int) -> None:
        self._file.seek(position)

    @property
    def size(self) -> int:
        position, size = self._file.tell(), self._file.seek(0, io.SEEK_END)
        self._file.seek(position)
        return size

    @property
    def position(self) -> int:
        return self._file.tell()

    def close(self) -> None:
        self._file.close()
        super().close()


class PipeStream(_Stream):
    """Reads a FIFO. It waits in short polls, so that it notices when its reader is stopped."""

    def __init__(self, path: str, timeout: float) -> None:
        self._path, self._timeout = path, timeout
        deadline = time.monotonic() + timeout
        while not os.path.exists(path):
            self._check_deadline(deadline, "does not exist")
            time.sleep(_POLL_SECONDS)
        self._file = io.FileIO(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        self._poll = select.poll()
        self._poll.register(self._file, select.POLLIN)

    def _next(self, size: int) -> bytes:
        deadline = time.monotonic() + self._timeout
        # A read reports the end of the stream until a writer connects, so poll first.
        while not self._poll.poll(1000 * _POLL_SECONDS) or (data := self._file.read(size)) is None:
            self._check_deadline(deadline, "has sent nothing")
        return data

    def _check_deadline(self, deadline: float, problem: str) -> None:
        check_stopped()
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"The pipe {self._path} {problem} after {self._timeout:g} s. Check the channel's "
                "name and fifo_id, or raise timeout."
            )

    def close(self) -> None:
        self._file.close()
        super().close()


class InflatedStream(_Stream):
    """Decompresses gzip or zlib members. It returns what has arrived without waiting for more."""

    def __init__(self, source: InputStream, label: str) -> None:
        self._source, self._label = source, label
        self._decompressor: Any = None
        self._input = b""

    def _next(self, size: int) -> bytes:
        while True:
            if self._decompressor is None:
                self._input = self._input or read_some(self._source)
                if not self._input:
                    return b""
                self._decompressor = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                data = self._decompressor.decompress(self._input, size)
            except zlib.error as error:
                raise self._inflate_error(str(error)) from None
            if self._decompressor.eof:
                self._input, self._decompressor = self._decompressor.unused_data, None
            elif data:
                self._input = self._decompressor.unconsumed_tail
            else:
                self._input = read_some(self._source)
                if not self._input:
                    raise self._inflate_error("it is cut short")
            if data:
                return data

    def _inflate_error(self, problem: str) -> InflateError:
        return InflateError(
            f"{self._label} is not a complete gzip or zlib stream ({problem}). Copy it again, or "
            "pass compression=Compression.NONE."
        )

    def close(self) -> None:
        self._source.close()
        super().close()
