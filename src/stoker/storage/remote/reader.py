"""An object as a seekable file."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker.storage.cache import cache_limit
from stoker.storage.files import Extents, Files
from stoker.storage.remote.terms import CHUNK

if TYPE_CHECKING:
    from stoker.storage.remote.store import Prefetch

_FARTHEST = 64 << 20


class Reader(io.RawIOBase):
    """The longer reading has moved steadily forward, the further ahead it downloads."""

    def __init__(self, files: Files, number: int, prefetch: Prefetch) -> None:
        self._files, self._number, self._size = files, np.array([number]), int(files.sizes[number])
        self._prefetch, self._farthest = prefetch, min(_FARTHEST, cache_limit() // 64)
        self._position = self._run_start = self._run_stop = self._asked = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._size)[whence] + offset, 0)
        return self._position

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        start = self._position
        length = max(min(len(buffer), self._size - start), 0)
        self._position += length
        self._look_ahead(start, start + length)
        data = self._files.read(self._number, np.array([start]), np.array([length])).data
        memoryview(buffer).cast("B")[:length] = data.data
        return length

    def _look_ahead(self, start: int, stop: int) -> None:
        if not self._run_start <= start <= self._run_stop + CHUNK:
            self._run_start = self._asked = start
        self._run_stop = stop
        distance = min(4 * (start - self._run_start), self._farthest)
        first, last = max(self._asked, stop), min(stop + distance, self._size)
        if first < last and first - stop <= distance // 2:
            self._asked = last + -last % CHUNK
            ahead = Extents(self._number, np.array([first]), np.array([last - first]))
            self._prefetch.ask(self._files, ahead)

    def close(self) -> None:
        self._prefetch.close()
        super().close()
