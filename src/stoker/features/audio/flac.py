"""FLAC, whose frames state their own place and can be found by searching.

FFmpeg's demuxer parses many frames at each step of a seek, which costs a quarter as much again as
decoding a second of sound. So the frames of a clip are found here and decoded as one packet.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stoker.errors import DataError
from stoker.features.audio.frames import Frames, collect
from stoker.features.audio.tracks import Samples, Span, Track
from stoker.features.containers import cut_short, pyav

_SYNC = re.compile(rb"\xff[\xf8\xf9]")
_BLOCK_SIZES = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << shift for shift in range(8)))
_LONGEST_HEADER = 16
# Frames to decode at a time, and guesses by the average bit rate before the search only halves.
_FRAMES_A_PACKET = 32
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
        self.length = packed & (1 << 36) - 1
        self._opening = bytes(data[offset : offset + 4])
        self._first = self._header(offset)

    @classmethod
    def open(cls, data: memoryview) -> FlacTrack | None:
        """None for other formats, and for a stream that does not state its length or start at 0."""
        if bytes(data[:4]) != b"fLaC":
            return None
        offset, last = 4, False
        while not last and offset + 4 <= len(data):
            last = data[offset] >= 128
            offset += 4 + int.from_bytes(data[offset + 1 : offset + 4])
        track = cls(data, offset)
        if not track.length or track._first is None or track._first.start:
            return None
        if track._find(track.length - 1, track._first) is None:
            raise cut_short()
        return track

    def read(self, spans: Sequence[Span]) -> list[Samples]:
        codec = pyav().CodecContext.create("flac", "r")
        codec.extradata, codec.thread_count = self._info, 1
        codec.options = {"err_detect": "crccheck+explode", "request_sample_fmt": "s16p"}
        return [collect(self._frames(codec, *span), [span])[0] for span in spans]

    def _frames(self, codec: Any, start: int, stop: int) -> Frames:
        for first, after in self._packets(start, stop):
            packet = self._data[first.offset : after.offset].tobytes()
            # A frame of silence takes a dozen bytes, so a packet could hide millions of them.
            if packet.count(self._opening[:2]) > 8 * _FRAMES_A_PACKET + len(packet) // 4096:
                raise _damaged(first.start)
            position = first.start
            frames = codec.decode(pyav().Packet(packet))
            if position + sum(frame.samples for frame in frames) < after.start:
                raise _damaged(position)
            for frame in frames:
                yield position, frame
                position += frame.samples

    def _packets(self, start: int, stop: int) -> Iterator[tuple[_Frame, _Frame]]:
        """The first frame of each run that is decoded at once, and the frame that follows it."""
        end = _Frame(len(self._data), self.length, self.length)
        first = self._need(start, self._first)
        while first.start < stop:
            reach = first.start + _FRAMES_A_PACKET * (first.stop - first.start)
            last = self._need(min(stop, reach) - 1, first)
            after = self._need(last.stop, last) if last.stop < self.length else end
            yield first, after
            first = after

    def _need(self, sample: int, low: _Frame | None) -> _Frame:
        if low is None or (frame := self._find(sample, low)) is None:
            raise _damaged(sample)
        return frame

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
