"""The layout of an MP3 file: its frames, the tags around them, and the Xing header."""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

_MPEG_1_KBPS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG_2_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
# Where in its first frame a file may have a Xing header, by version and channels.
_XING_PLACES = (13, 21, 36)
_LYRICS = re.compile(rb"LYRICSBEGIN.{0,999999}?LYRICS(?:200|END)", re.DOTALL)
_PADDING = re.compile(rb"\0*")


class Xing(NamedTuple):
    """What an encoder states about the whole file. Either number is 0 if it was left out."""

    frames: int
    size: int


@cache
def _frame_sizes() -> list[int]:
    """The size of a layer III frame by the second and third bytes of its header, or 0."""
    sizes = [0] * (1 << 16)
    for version, divisor in (3, 1), (2, 2), (0, 4):
        samples, bit_rates = (1152, _MPEG_1_KBPS) if version == 3 else (576, _MPEG_2_KBPS)
        for bit_rate_code, kbps in enumerate(bit_rates, 1):
            for rate_code, rate in enumerate((44100, 48000, 32000)):
                size = samples * kbps * 125 // (rate // divisor)
                code = 0xE200 | version << 11 | bit_rate_code << 4 | rate_code << 2
                for flags in 0x000, 0x001, 0x100, 0x101:  # The checksum and private bits.
                    sizes[code | flags], sizes[code | flags | 2] = size, size + 1
    return sizes


def frame_size(data: memoryview, at: int) -> int:
    """The size of the frame that starts here, or 0 if none does."""
    if at + 4 > len(data) or data[at] != 0xFF:
        return 0
    return _frame_sizes()[data[at + 1] << 8 | data[at + 2]]


def frame_offsets(data: memoryview, at: int) -> list[int]:
    """Where each of the whole frames that follow one another starts, and where the last ends."""
    sizes, end, offsets = _frame_sizes(), len(data), [at]
    while at + 4 <= end and data[at] == 0xFF and (size := sizes[data[at + 1] << 8 | data[at + 2]]):
        at += size
        offsets.append(at)
    return offsets if at <= end else offsets[:-1] or offsets


def skip_tags(data: memoryview, at: int) -> int:
    """The first place from `at` on that is not in an ID3, APE or Lyrics3 tag, or its padding."""
    while True:
        head = bytes(data[at : at + 32])
        if head.startswith(b"ID3") and len(head) >= 10:  # The size has seven bits to a byte.
            size = sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1]))
            size += 20 if head[5] & 0x10 else 10
        elif head.startswith(b"TAG"):
            size = 128
        elif head.startswith(b"APETAGEX"):
            size = 32 + int.from_bytes(head[12:16], "little")
        elif lyrics := _LYRICS.match(data, at):
            size = lyrics.end() - at
        else:
            return at
        if at + size > len(data):
            return at
        padding = _PADDING.match(data, at + size)
        at = padding.end() if padding else at + size


def xing(data: memoryview, at: int) -> Xing | None:
    """The Xing or Info header in the frame that starts here, if it has one."""
    frame = bytes(data[at : at + 52])
    for place in _XING_PLACES:
        if frame[place : place + 4] in (b"Xing", b"Info") and frame_size(data, at):
            flags, first, second = (
                int.from_bytes(frame[place + n : place + n + 4]) for n in (4, 8, 12)
            )
            size = second if flags & 1 else first
            return Xing(first if flags & 1 else 0, size if flags & 2 else 0)
    return None
