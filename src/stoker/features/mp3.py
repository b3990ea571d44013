"""Parses the layout of an MP3 file: its frames, the tags around them, and the Xing header."""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

from stoker.features.on_demand import Data

_MPEG_1_KBPS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG_2_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
# The offset of a Xing header within its frame depends on the MPEG version and the channels.
_XING_OFFSETS = (13, 21, 36)
_LYRICS = re.compile(rb"LYRICSBEGIN.{0,999999}?LYRICS(?:200|END)", re.DOTALL)
_MAX_LYRICS_BYTES = 1_000_020
_PADDING = re.compile(rb"\0*")
_PADDING_STEP = 4096


class XingHeader(NamedTuple):
    """The frame count and byte size that the encoder recorded. Either is 0 if it is absent."""

    frames: int
    size: int


@cache
def _frame_sizes() -> list[int]:
    """Returns layer III frame sizes, indexed by a header's second and third bytes; 0 if invalid."""
    sizes = [0] * (1 << 16)
    # The version codes stand for MPEG 1, 2 and 2.5. The last two divide the sample rate by 2 and 4.
    for version, divisor in (3, 1), (2, 2), (0, 4):
        samples, bit_rates = (1152, _MPEG_1_KBPS) if version == 3 else (576, _MPEG_2_KBPS)
        for bit_rate_code, kbps in enumerate(bit_rates, 1):
            for rate_code, rate in enumerate((44100, 48000, 32000)):
                # One kilobit is 125 bytes.
                size = samples * kbps * 125 // (rate // divisor)
                # 0xE200 holds the last three sync bits and the code for layer III.
                code = 0xE200 | version << 11 | bit_rate_code << 4 | rate_code << 2
                for flags in 0x000, 0x001, 0x100, 0x101:  # The checksum and private bits.
                    # The padding bit, 2, adds one byte to the frame.
                    sizes[code | flags], sizes[code | flags | 2] = size, size + 1
    return sizes


def frame_size(data: Data, offset: int) -> int:
    """Returns the size of the frame that starts at `offset`, or 0 if none does."""
    if offset + 4 > len(data) or data[offset] != 0xFF:
        return 0
    return _frame_sizes()[data[offset + 1] << 8 | data[offset + 2]]


def frame_offsets(data: Data, offset: int) -> list[int]:
    """Returns the start of each consecutive complete frame, followed by the end of the last."""
    sizes, file_size, offsets = _frame_sizes(), len(data), [offset]
    while (
        offset + 4 <= file_size
        and data[offset] == 0xFF
        and (size := sizes[data[offset + 1] << 8 | data[offset + 2]])
    ):
        offset += size
        offsets.append(offset)
    return offsets if offset <= file_size else offsets[:-1] or offsets


def skip_tags(data: Data, offset: int) -> int:
    """Advances `offset` past any ID3, APE and Lyrics3 tags and their padding."""
    while True:
        head = bytes(data[offset : offset + 32])
        if head.startswith(b"ID3") and len(head) >= 10:  # The size uses seven bits per byte.
            size = sum(byte << 7 * shift for shift, byte in enumerate(head[9:5:-1]))
            size += 20 if head[5] & 0x10 else 10  # The header, and a footer if it is flagged.
        elif head.startswith(b"TAG"):
            size = 128  # An ID3v1 tag has a fixed size.
        elif head.startswith(b"APETAGEX"):
            size = 32 + int.from_bytes(head[12:16], "little")
        elif head.startswith(b"LYRICS") and (
            lyrics := _LYRICS.match(data[offset : offset + _MAX_LYRICS_BYTES])
        ):
            size = lyrics.end()
        else:
            return offset
        if offset + size > len(data):
            return offset
        offset += size
        while (padding := _PADDING.match(data[offset : offset + _PADDING_STEP])) and padding.end():
            offset += padding.end()


def read_xing(data: Data, offset: int) -> XingHeader | None:
    """Returns the Xing or Info header of the frame at `offset`, if it has one."""
    frame = bytes(data[offset : offset + 52])
    for start in _XING_OFFSETS:
        if frame[start : start + 4] in (b"Xing", b"Info") and frame_size(data, offset):
            flags, first_field, second_field = (
                int.from_bytes(frame[start + n : start + n + 4]) for n in (4, 8, 12)
            )
            # Flag 1 says that a frame count is present, and flag 2 that a size follows.
            size = second_field if flags & 1 else first_field
            return XingHeader(first_field if flags & 1 else 0, size if flags & 2 else 0)
    return None
