"""FLAC, whose frames state their own place and can be found by searching.

FFmpeg's demuxer parses many frames at each step of a seek, and PyAV takes the GIL for every frame.
So a clip's first frame is found here, and the clip is decoded in one native call.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stoker import _native, memory
from stoker.errors import DataError
from stoker.features.audio.tracks import Samples, Span, Track
from stoker.features.containers import cut_short

_SYNC = re.compile(rb"\xff[\xf8\xf9]")
_BLOCK_SIZES = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << shift for shift in range(8)))
_LONGEST_HEADER = 16
_MOST_BITS = 24
# Guesses by the average bit rate before the search only halves.
_GUESSES = 6


def _crc_of(byte: int) -> int:
    for _ in range(8):
        byte = (byte << 1 ^ 7 * (byte >> 7)) & 255
    return byte


_CRC = bytes(map(_crc_of, range(256)))


class _Frame(NamedTuple):
    offset: int
    start: int
    stop: int


class FlacTrack(Track):
    def __init__(self, data: memoryview, offset: int) -> None:
        self._data, self._info = data, bytes(data[8:42])
        self._block = int.from_bytes(self._info[2:4])
        packed = int.from_bytes(self._info[10:18])
        self.rate, self.channels = packed >> 44, (packed >> 41 & 7) + 1
        self._depth = (packed >> 36 & 31) + 1
        self.length = packed & (1 << 36) - 1
        self._opening = bytes(data[offset : offset + 4])
        self._first = self._header(offset)

    @classmethod
    def open(cls, data: memoryview) -> FlacTrack | None:
        """None for other formats, 32-bit samples, and streams of no length or not from 0."""
        if bytes(data[:4]) != b"fLaC":
            return None
        offset, last = 4, False
        while not last and offset + 4 <= len(data):
            last = data[offset] >= 128
            offset += 4 + int.from_bytes(data[offset + 1 : offset + 4])
        track = cls(data, offset)
        if not track.length or track._first is None or track._first.start:
            return None
        if track._depth > _MOST_BITS:
            return None
        if track._find(track.length - 1, track._first) is None:
            raise cut_short()
        return track

    def read(self, spans: Sequence[Span]) -> list[Samples]:
        return [self._read(*span) for span in spans]

    def _read(self, start: int, stop: int) -> Samples:
        if self._first is None or (frame := self._find(start, self._first)) is None:
            raise _damaged(start)
        frames = np.frombuffer(self._data, np.uint8, offset=frame.offset)
        out = memory.empty((self.channels, stop - start), np.float32)
        if (bad := _native.decode_flac(frames, self._depth, self._block, start, out)) is not None:
            raise _damaged(bad)
        return out

    def _find(self, sample: int, low: _Frame) -> _Frame | None:
        """The frame that holds a sample, from one that starts no later."""
        limit, limit_sample, steps = len(self._data), self.length, 0
        while low.stop <= sample:
            steps += 1
            share = (sample - low.stop) / (limit_sample - low.start) if steps <= _GUESSES else 0.5
            near = sample - low.stop < low.stop - low.start
            guess = low.offset + 1 + (0 if near else int(share * (limit - low.offset - 1)))
            frame = self._next(guess, limit, low, limit_sample, near)
            if frame is not None and frame.start <= sample:
                low = frame
            elif guess == low.offset + 1:
                return None
            else:
                limit, limit_sample = guess, frame.start if frame else limit_sample
        return low

    def _next(self, at: int, limit: int, low: _Frame, most: int, near: bool) -> _Frame | None:
        """The first frame between two offsets. Data that mimics a header has a stray number."""
        for found in _SYNC.finditer(self._data, at, limit + 1):
            frame = self._header(found.start())
            if frame and low.stop <= frame.start <= (low.stop if near else most):
                return frame
        return None

    def _header(self, offset: int) -> _Frame | None:
        head, opening = bytes(self._data[offset : offset + _LONGEST_HEADER]), self._opening
        if len(head) < 8 or not _SYNC.match(head) or head[1] != opening[1]:
            return None
        if (head[2] ^ opening[2]) & 15 or (head[3] ^ opening[3]) & 15:  # The rate and the depth.
            return None
        ones = 8 - (head[4] ^ 255).bit_length()  # The number is written as UTF-8 would write it.
        number, at = head[4] & 127 >> ones, 4 + max(ones, 1)
        for byte in head[5:at]:
            number = number << 6 | byte & 63
        size_code, rate_code = divmod(head[2], 16)
        size = _BLOCK_SIZES[size_code]
        if size_code in (6, 7):
            size = int.from_bytes(head[at : at + size_code - 5]) + 1
            at += size_code - 5
        at += {12: 1, 13: 2, 14: 2}.get(rate_code, 0)
        crc = 0
        for byte in head[: at + 1]:
            crc = _CRC[crc ^ byte]
        start = number if head[1] & 1 else number * self._block
        return _Frame(offset, start, start + size) if size and not crc else None


def _damaged(sample: int) -> DataError:
    return DataError(f"it is damaged near sample {sample:,}. Copy it again, or leave it out")
