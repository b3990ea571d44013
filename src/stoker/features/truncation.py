"""Media files that end before their headers say. FFmpeg would just decode less of them."""

from __future__ import annotations

import re

from stoker.features import mp3

EBML = b"\x1a\x45\xdf\xa3"
# Programs that write to a pipe cannot know the length, and state about 2 or 4 GiB.
UNKNOWN_LENGTH = 0x7FFF0000
_OGG_PAGE = b"OggS\0"
_OGG_HEADER = 27
_LONGEST_OGG_PAGE = _OGG_HEADER + 255 + 255 * 255
_ASF_FILE_PROPERTIES = re.compile(re.escape(bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")))
_SPHERE_FIELD = re.compile(rb"^(\w+) -\w+ (\S+)", re.MULTILINE)


def is_cut(data: memoryview) -> bool:
    """Whether this file is shorter than it states."""
    stated_size = _STATED_SIZES.get(bytes(data[:4]))
    return _mp3_is_cut(data) if stated_size is None else stated_size(data) > len(data)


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


def _avi_size(data: memoryview) -> int:
    """A large file is a series of RIFF chunks. Some writers count a chunk's first 8 bytes."""
    at = 0
    while bytes(data[at : at + 4]) == b"RIFF" and bytes(data[at + 8 : at + 11]) == b"AVI":
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        if size >= UNKNOWN_LENGTH:
            return 0
        at += 8 + size + size % 2
    return at - 9


def _au_size(data: memoryview) -> int:
    size = int.from_bytes(data[8:12])
    return int.from_bytes(data[4:8]) + size if size < UNKNOWN_LENGTH else 0


def _caf_size(data: memoryview) -> int:
    """Chunks have a name and a size, which is -1 for a live recording. The last is the sound."""
    at, name = 8, b""
    while name != b"data" and at + 12 <= len(data):
        name, size = bytes(data[at : at + 4]), int.from_bytes(data[at + 4 : at + 12], signed=True)
        if size < 0:
            return 0
        at += 12 + size
    return at


def _asf_size(data: memoryview) -> int:
    """The end of the data object, which follows the header. A broadcast has no valid size."""
    header = int.from_bytes(data[16:24], "little")
    found = _ASF_FILE_PROPERTIES.search(data[:header])
    if found is None or int.from_bytes(data[found.start() + 88 : found.start() + 89]) & 1:
        return 0
    return header + int.from_bytes(data[header + 16 : header + 24], "little")


def _sphere_size(data: memoryview) -> int:
    """0 if the samples are compressed, which the coding's name then says after a comma."""
    fields = dict(_SPHERE_FIELD.findall(bytes(data[:1024])))
    numbers = [fields.get(name, b"") for name in (b"sample_count", b"channel_count")]
    numbers += [fields.get(b"sample_n_bytes", b""), bytes(data[8:15]).strip()]
    if b"," in fields.get(b"sample_coding", b"") or not all(map(bytes.isdigit, numbers)):
        return 0
    samples, channels, width, header = map(int, numbers)
    return header + samples * channels * width


def _mp3_is_cut(data: memoryview) -> bool:
    """Some encoders count tags in the size, so a file that seems short has its frames counted."""
    start = mp3.skip_tags(data, 0)
    stated = mp3.xing(data, start)
    if stated is None or start + stated.size <= len(data):
        return False
    offsets = mp3.frame_offsets(data, start)
    return len(offsets) - 1 < stated.frames or mp3.frame_size(data, offsets[-1]) > 0


_STATED_SIZES = {
    EBML: _matroska_size,
    _OGG_PAGE[:4]: _ogg_size,
    b"RIFF": _avi_size,
    b".snd": _au_size,
    b"caff": _caf_size,
    b"\x30\x26\xb2\x75": _asf_size,
    b"NIST": _sphere_size,
}
