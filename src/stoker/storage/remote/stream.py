"""Reads an object once from start to end, without leaving its chunks in the cache."""

from __future__ import annotations

import io
from collections import deque
from contextlib import closing, suppress
from typing import Any, BinaryIO

from stoker.storage.remote import connection
from stoker.storage.remote.protocol import RemoteObject

_PIECE_BYTES, _PIECES_IN_FLIGHT = 4 << 20, 3
# Some codecs need a whole block of compressed data before they give their first byte.
_MIN_PIECE_BYTES = 256 << 10


def open_stream(options: bytes, target: RemoteObject, head_bytes: int | None = None) -> BinaryIO:
    """Opens a stream that cannot seek. `head_bytes` says that only about so much is read."""
    if head_bytes:
        return io.BufferedReader(_Download(options, target, max(head_bytes, _MIN_PIECE_BYTES), 1))
    return io.BufferedReader(_Download(options, target, _PIECE_BYTES, _PIECES_IN_FLIGHT))


class _Download(io.RawIOBase):
    """A stream that keeps requests for its next pieces in flight, each on its own connection."""

    def __init__(self, options: bytes, target: RemoteObject, piece_bytes: int, depth: int) -> None:
        self._options, self._target = options, target
        self._piece_bytes, self._depth = piece_bytes, depth
        self._position = self._requested_until = 0
        self._piece = memoryview(b"")
        self._requests: deque[tuple[connection.Connection, list[Any]]] = deque()

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not self._piece and self._position < self._target.size:
            self._request_more()
            self._piece = memoryview(self._receive())
        count = min(len(buffer), len(self._piece))
        buffer[:count], self._piece = self._piece[:count], self._piece[count:]
        self._position += count
        return count

    def _request_more(self) -> None:
        size = self._target.size
        while len(self._requests) < self._depth and (start := self._requested_until) < size:
            self._requested_until = min(start + self._piece_bytes, size)
            spans = [(self._target, start, self._requested_until)]
            self._requests.append((link := connection.Connection(), spans))
            with suppress(ConnectionError):  # `_receive` repeats the request.
                link.send("read_uncached", self._options, spans)

    def _receive(self) -> bytes:
        link, spans = self._requests.popleft()
        with closing(link):
            try:
                result = link.receive()
            except ConnectionError:
                result = connection.call("read_uncached", self._options, spans)
        if isinstance(result, Exception):
            raise result
        return result[0]

    def close(self) -> None:
        while self._requests:
            self._requests.pop()[0].close()
        super().close()
