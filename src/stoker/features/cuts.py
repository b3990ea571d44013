"""Media files that end before their headers say. FFmpeg would just decode less of them."""

from __future__ import annotations

EBML = b"\x1a\x45\xdf\xa3"
_OGG_PAGE = b"OggS\0"
_OGG_HEADER = 27
_LONGEST_OGG_PAGE = _OGG_HEADER + 255 + 255 * 255
# Where in its first frame an MP3 file may have a Xing header, by version and channels.
_XING_PLACES = (13, 21, 36)


def is_cut(data: memoryview) -> bool:
    """Whether this is a Matroska, Ogg or MP3 file that is shorter than it states."""
    stated_size = {EBML: _matroska_size, _OGG_PAGE[:4]: _ogg_size}.get(bytes(data[:4]), _mp3_size)
    return stated_size(data) > len(data)


def _matroska_size(data: memoryview) -> int:
    """0 for a live recording."""
    at = 0
    for _ in range(2):  # The EBML header, then the segment: a 4-byte name and a size each.
        at += 4
        width = 9 - data[at].bit_length() if at < len(data) else 1
        all_ones = (1 << 7 * width) - 1
        size = int.from_bytes(data[at : at + width]) & all_ones
        if size == all_ones:
            return 0
        at += width + size
    return at


def _ogg_size(data: memoryview) -> int:
    """Where the last page should end. Its header ends with a count of the lengths that follow."""
    tail = bytes(data[-_LONGEST_OGG_PAGE:])
    if (start := tail.rfind(_OGG_PAGE)) < 0:
        return 0
    lengths = start + _OGG_HEADER
    count = int.from_bytes(tail[lengths - 1 : lengths])
    return len(data) - len(tail) + lengths + count + sum(tail[lengths : lengths + count])


def _mp3_size(data: memoryview) -> int:
    """The least that a Xing header allows, or 0. Encoders differ in whether they count tags."""
    start = 0
    if bytes(data[:3]) == b"ID3":  # The tag's size has seven bits to a byte.
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(bytes(data[6:10])[::-1]))
    frame = bytes(data[start : start + 64])
    if int.from_bytes(frame[:2]) < 0xFFE0:
        return 0
    for at in _XING_PLACES:
        flags = int.from_bytes(frame[at + 4 : at + 8])
        if frame[at : at + 4] in (b"Xing", b"Info") and flags & 2:
            at += 8 + 4 * (flags & 1)
            return int.from_bytes(frame[at : at + 4]) * 15 // 16
    return 0
