"""Decodes FLAC natively. Each frame states its position, so a search can find any sample.

FFmpeg's demuxer parses many frames at each step of a seek, and PyAV takes the GIL for every frame.
So a clip's first frame is found here, and the clip is decoded in one native call.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker import _native, memory
from stoker.errors import DataError
from stoker.features.audio.tracks import Samples, Span, Track
from stoker.features.containers import truncated_error
from stoker.features.on_demand import Data, LazyBytes, remembered

_SYNC = re.compile(rb"\xff[\xf8\xf9]")
_BLOCK_SIZES = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << shift for shift in range(8)))
_MAX_HEADER_BYTES = 16
_MAX_BITS = 24
# The search interpolates by the average bit rate for this many steps, and then bisects.
_INTERPOLATION_STEPS = 6
# The search for a header takes this many bytes at a time.
_SCAN_BYTES = 16 << 10
# The end of a span is first looked for at this multiple of its estimated size.
_END_MARGIN = 1.15
_SEEK_TABLE = 3
_SEEK_POINT = np.dtype([("sample", ">u8"), ("offset", ">u8"), ("length", ">u2")])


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


class _Metadata(NamedTuple):
    """What the blocks at the start of a file say."""

    stream_info: bytes
    first_offset: int  # The position of the first frame, which starts with `first_header`.
    first_header: bytes
    # The SEEKTABLE's samples, and their offsets from the first frame. They are only used as hints.
    seek_points: NDArray[np.float64]

    @property
    def nbytes(self) -> int:
        return self.seek_points.nbytes

    @classmethod
    def read(cls, data: Data) -> _Metadata:
        offset, is_last_block, points = 4, False, np.empty((2, 0))
        while not is_last_block and len(head := data[offset : offset + 4]) == 4:
            is_last_block, size = head[0] >= 128, int.from_bytes(head[1:])
            if head[0] & 127 == _SEEK_TABLE and isinstance(data, LazyBytes):
                block = data[offset + 4 : offset + 4 + size]
                table = np.frombuffer(block, _SEEK_POINT, len(block) // _SEEK_POINT.itemsize)
                table = table[table["sample"] < 1 << 36]  # The rest are placeholders.
                points = np.array([table["sample"], table["offset"]], np.float64)
            offset += 4 + size
        return cls(bytes(data[8:42]), offset, bytes(data[offset : offset + 4]), points)


class FlacTrack(Track):
    """A FLAC file with a stated length."""

    def __init__(self, data: Data, metadata: _Metadata) -> None:
        self._data, self._metadata = data, metadata
        self._block_size = int.from_bytes(metadata.stream_info[2:4])
        # These 64 bits hold the rate (20), channels - 1 (3), depth - 1 (5) and length (36).
        packed = int.from_bytes(metadata.stream_info[10:18])
        self.rate, self.channels = packed >> 44, (packed >> 41 & 7) + 1
        self._depth = (packed >> 36 & 31) + 1
        self.length = packed & (1 << 36) - 1
        # This stands for the start of the file in a search, without a read of the first frame.
        self._beginning = _Frame(metadata.first_offset - 1, 0, 0)

    @classmethod
    def open(cls, data: Data) -> FlacTrack | None:
        """Opens a FLAC file, or returns None for files that are left to FFmpeg.

        Those are other formats, and FLAC with 32-bit samples, no stated length or a first sample
        other than 0.
        """
        metadata = remembered(data, "flac", lambda: cls._checked_metadata(data))
        return None if metadata is None else cls(data, metadata)

    @classmethod
    def _checked_metadata(cls, data: Data) -> _Metadata | None:
        if bytes(data[:4]) != b"fLaC":
            return None
        track = cls(data, metadata := _Metadata.read(data))
        first_frame = track._parse_header(metadata.first_offset)
        if not track.length or first_frame is None or first_frame.start:
            return None
        if track._depth > _MAX_BITS:
            return None
        if track._find_frame(track.length - 1, first_frame) is None:
            raise truncated_error()
        return metadata

    def read(self, spans: Sequence[Span]) -> list[Samples]:
        return [self._read(*span) for span in spans]

    def fetch(self, span: Span) -> None:
        self._frames_of(*span)

    def _read_around(self, start: int, stop: int) -> None:
        """Reads where these samples should be. If that is right, the search needs no more reads."""
        offset = self._hint(start) or self._estimate(start - self._block_size)
        size = (self._estimate(stop + self._block_size) - self._estimate(start)) * _END_MARGIN
        self._data[max(offset - 2 * _SCAN_BYTES, 0) : offset + int(size) + 4 * _SCAN_BYTES]

    def _estimate(self, sample: int) -> int:
        """Returns the offset that a sample would have at a constant bit rate."""
        first = self._metadata.first_offset
        return first + sample * (len(self._data) - first) // self.length

    def _read(self, start: int, stop: int) -> Samples:
        frames = np.frombuffer(self._frames_of(start, stop), np.uint8)
        out = memory.empty((self.channels, stop - start), np.float32)
        bad_sample = _native.decode_flac(frames, self._depth, self._block_size, start, out)
        if bad_sample is not None:
            raise _damaged_error(bad_sample)
        return out

    def _frames_of(self, start: int, stop: int) -> memoryview:
        """Returns bytes that begin with the frame of sample `start`, and reach `stop` at least."""
        data, metadata = self._data, self._metadata
        if isinstance(data, LazyBytes):
            self._read_around(start, stop)
        if (first := self._find_frame(start, self._beginning)) is None:
            raise _damaged_error(start)
        if not isinstance(data, LazyBytes):
            return data[first.offset :]
        frame, bytes_per_sample = first, (len(data) - metadata.first_offset) / self.length
        while True:
            samples = (stop - frame.start) * _END_MARGIN + frame.stop - frame.start
            guess = frame.offset + 1 + int(samples * bytes_per_sample)
            # One read serves the search and the result.
            data[first.offset : guess + _SCAN_BYTES + _MAX_HEADER_BYTES]
            following = self._next_frame(guess, len(data), frame, self.length, False)
            if following is None or following.start >= stop:
                return data[first.offset : following.offset if following else len(data)]
            bytes_per_sample = (following.offset - frame.offset) / (following.start - frame.start)
            frame = following

    def _find_frame(self, sample: int, low: _Frame) -> _Frame | None:
        """Returns the frame that holds `sample`, searching forward from the frame `low`."""
        limit_offset, limit_sample, steps = len(self._data), self.length, 0
        while low.stop <= sample:
            steps += 1
            # The aim is a frame early, because the search for a header goes forwards.
            distance = sample - low.stop - (0 if low.stop else self._block_size)
            fraction = distance / (limit_sample - low.start)
            if steps > _INTERPOLATION_STEPS:
                fraction = 0.5
            expect_next_frame = distance < low.stop - low.start
            guess = low.offset + 1
            if not expect_next_frame:
                guess += int(fraction * (limit_offset - low.offset - 1))
                if steps == 1 and low.offset < (hint := self._hint(sample)) < limit_offset:
                    guess = hint
            frame = self._next_frame(guess, limit_offset, low, limit_sample, expect_next_frame)
            if frame is not None and frame.start <= sample:
                low = frame
            elif guess == low.offset + 1:
                return None
            else:
                limit_offset, limit_sample = guess, frame.start if frame else limit_sample
        return low

    def _hint(self, sample: int) -> int:
        """Returns an offset shortly before a sample's frame, by the seek table, or else 0."""
        points = self._metadata.seek_points
        if not points.size or sample > points[0, -1]:
            return 0
        offset = np.interp(sample - self._block_size, *points)
        return self._metadata.first_offset + int(offset)

    def _next_frame(
        self, start: int, limit: int, low: _Frame, max_sample: int, expect_next_frame: bool
    ) -> _Frame | None:
        """Returns the first frame between two byte offsets.

        Audio data can look like a frame header, so one with an implausible sample number is
        skipped.
        """
        max_start = low.stop if expect_next_frame else max_sample
        for offset in range(start, limit, _SCAN_BYTES):
            for sync in _SYNC.finditer(self._data[offset : min(offset + _SCAN_BYTES, limit) + 1]):
                frame = self._parse_header(offset + sync.start())
                if frame and low.stop <= frame.start <= max_start:
                    return frame
        return None

    def _parse_header(self, offset: int) -> _Frame | None:
        """Returns the frame at `offset`, or None if there is no valid header there."""
        head = bytes(self._data[offset : offset + _MAX_HEADER_BYTES])
        first_header = self._metadata.first_header
        if len(head) < 8 or not _SYNC.match(head) or head[1] != first_header[1]:
            return None
        # The low four bits of these bytes give the rate and the depth, which must not change.
        if (head[2] ^ first_header[2]) & 15 or (head[3] ^ first_header[3]) & 15:
            return None
        # The frame or sample number is encoded like a UTF-8 character.
        leading_ones = 8 - (head[4] ^ 255).bit_length()
        number, position = head[4] & 127 >> leading_ones, 4 + max(leading_ones, 1)
        for byte in head[5:position]:
            if byte >> 6 != 2:
                return None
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
        if not head[1] & 1 and block_size != self._block_size and start + block_size < self.length:
            return None  # With a fixed block size, only the last frame may differ.
        return _Frame(offset, start, start + block_size) if block_size and not crc else None


def _damaged_error(sample: int) -> DataError:
    return DataError(f"it is damaged near sample {sample:,}. Copy it again, or leave it out")
