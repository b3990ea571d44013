"""Decodes FLAC natively. Each frame states its position, so a search can find any sample.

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
from stoker.features.containers import truncated_error

_SYNC = re.compile(rb"\xff[\xf8\xf9]")
_BLOCK_SIZES = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << shift for shift in range(8)))
_MAX_HEADER_BYTES = 16
_MAX_BITS = 24
# The search interpolates by the average bit rate for this many steps, and then bisects.
_INTERPOLATION_STEPS = 6


def _crc8(byte: int) -> int:
    """Returns the CRC of one byte, with FLAC's polynomial x^8 + x^2 + x + 1."""
    for _ in range(8):
        byte = (byte << 1 ^ 7 * (byte >> 7)) & 255
    return byte


_CRC8_TABLE = bytes(map(_crc8, range(256)))


class _Frame(NamedTuple):
    """A frame's byte offset, and the range of samples that it holds."""

    offset: int
    start: int
    stop: int


class FlacTrack(Track):
    """A FLAC file whose first frame is at byte `offset`."""

    def __init__(self, data: memoryview, offset: int) -> None:
        self._data, self._stream_info = data, bytes(data[8:42])
        self._block_size = int.from_bytes(self._stream_info[2:4])
        # These 64 bits hold the rate (20), channels - 1 (3), depth - 1 (5) and length (36).
        packed = int.from_bytes(self._stream_info[10:18])
        self.rate, self.channels = packed >> 44, (packed >> 41 & 7) + 1
        self._depth = (packed >> 36 & 31) + 1
        self.length = packed & (1 << 36) - 1
        self._first_header = bytes(data[offset : offset + 4])
        self._first_frame = self._parse_header(offset)

    @classmethod
    def open(cls, data: memoryview) -> FlacTrack | None:
        """Opens a FLAC file, or returns None for files that are left to FFmpeg.

        Those are other formats, and FLAC with 32-bit samples, no stated length or a first sample
        other than 0.
        """
        if bytes(data[:4]) != b"fLaC":
            return None
        offset, is_last_block = 4, False
        # Skip the metadata blocks. The top bit of a block's first byte marks the last one.
        while not is_last_block and offset + 4 <= len(data):
            is_last_block = data[offset] >= 128
            offset += 4 + int.from_bytes(data[offset + 1 : offset + 4])
        track = cls(data, offset)
        if not track.length or track._first_frame is None or track._first_frame.start:
            return None
        if track._depth > _MAX_BITS:
            return None
        if track._find_frame(track.length - 1, track._first_frame) is None:
            raise truncated_error()
        return track

    def read(self, spans: Sequence[Span]) -> list[Samples]:
        return [self._read(*span) for span in spans]

    def _read(self, start: int, stop: int) -> Samples:
        if (
            self._first_frame is None
            or (frame := self._find_frame(start, self._first_frame)) is None
        ):
            raise _damaged_error(start)
        encoded_frames = np.frombuffer(self._data, np.uint8, offset=frame.offset)
        out = memory.empty((self.channels, stop - start), np.float32)
        if (
            bad_sample := _native.decode_flac(
                encoded_frames, self._depth, self._block_size, start, out
            )
        ) is not None:
            raise _damaged_error(bad_sample)
        return out

    def _find_frame(self, sample: int, low: _Frame) -> _Frame | None:
        """Returns the frame that holds `sample`, searching forward from the frame `low`."""
        limit_offset, limit_sample, steps = len(self._data), self.length, 0
        while low.stop <= sample:
            steps += 1
            fraction = (
                (sample - low.stop) / (limit_sample - low.start)
                if steps <= _INTERPOLATION_STEPS
                else 0.5
            )
            expect_next_frame = sample - low.stop < low.stop - low.start
            guess = (
                low.offset
                + 1
                + (0 if expect_next_frame else int(fraction * (limit_offset - low.offset - 1)))
            )
            frame = self._next_frame(guess, limit_offset, low, limit_sample, expect_next_frame)
            if frame is not None and frame.start <= sample:
                low = frame
            elif guess == low.offset + 1:
                return None
            else:
                limit_offset, limit_sample = guess, frame.start if frame else limit_sample
        return low

    def _next_frame(
        self, start: int, limit: int, low: _Frame, max_sample: int, expect_next_frame: bool
    ) -> _Frame | None:
        """Returns the first frame between two byte offsets.

        Audio data can look like a frame header, so one with an implausible sample number is
        skipped.
        """
        for sync in _SYNC.finditer(self._data, start, limit + 1):
            frame = self._parse_header(sync.start())
            if frame and low.stop <= frame.start <= (low.stop if expect_next_frame else max_sample):
                return frame
        return None

    def _parse_header(self, offset: int) -> _Frame | None:
        """Returns the frame at `offset`, or None if there is no valid header there."""
        head, first_header = (
            bytes(self._data[offset : offset + _MAX_HEADER_BYTES]),
            self._first_header,
        )
        if len(head) < 8 or not _SYNC.match(head) or head[1] != first_header[1]:
            return None
        # The low four bits of these bytes give the rate and the depth, which must not change.
        if (head[2] ^ first_header[2]) & 15 or (head[3] ^ first_header[3]) & 15:
            return None
        # The frame or sample number is encoded like a UTF-8 character.
        leading_ones = 8 - (head[4] ^ 255).bit_length()
        number, position = head[4] & 127 >> leading_ones, 4 + max(leading_ones, 1)
        for byte in head[5:position]:
            number = number << 6 | byte & 63
        size_code, rate_code = divmod(head[2], 16)
        block_size = _BLOCK_SIZES[size_code]
        if size_code in (6, 7):  # The block size follows, in one or two bytes.
            block_size = int.from_bytes(head[position : position + size_code - 5]) + 1
            position += size_code - 5
        position += {12: 1, 13: 2, 14: 2}.get(rate_code, 0)  # Skip an explicit sample rate.
        crc = 0
        for byte in head[: position + 1]:
            crc = _CRC8_TABLE[crc ^ byte]
        # With variable block sizes, the number counts samples. Otherwise it counts frames.
        start = number if head[1] & 1 else number * self._block_size
        return _Frame(offset, start, start + block_size) if block_size and not crc else None


def _damaged_error(sample: int) -> DataError:
    return DataError(f"it is damaged near sample {sample:,}. Copy it again, or leave it out")
