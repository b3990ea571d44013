"""Detects truncated media files, which FFmpeg would decode in part without reporting an error.

Each `_*_size` function returns the size that a file's headers declare, or 0 if it is unknown.
"""

from __future__ import annotations

import re

from stoker.features import mp3
from stoker.features.on_demand import Data

EBML_MAGIC = b"\x1a\x45\xdf\xa3"
# A program that writes to a pipe cannot know the length, and declares about 2 or 4 GiB. So any
# length from this one up is treated as unknown.
UNKNOWN_LENGTH = 0x7FFF0000
_OGG_MAGIC = b"OggS\0"
_OGG_HEADER_BYTES = 27
# A page has a header, up to 255 segment lengths, and up to 255 segments of 255 bytes.
_MAX_OGG_PAGE_BYTES = _OGG_HEADER_BYTES + 255 + 255 * 255
# The GUID of ASF's file properties object.
_ASF_FILE_PROPERTIES = re.compile(re.escape(bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")))
_SPHERE_FIELD = re.compile(rb"^(\w+) -\w+ (\S+)", re.MULTILINE)


def is_truncated(data: Data) -> bool:
    """Whether the file is shorter than its headers declare."""
    read_size = _SIZE_READERS.get(bytes(data[:4]))
    return _is_truncated_mp3(data) if read_size is None else read_size(data) > len(data)


def _matroska_size(data: Data) -> int:
    """Returns the end of the segment. A live recording declares none."""
    offset = 0
    for _ in range(2):  # The EBML header and the segment each have a 4-byte ID and a size.
        offset += 4
        # The leading zeros of a size give its width in bytes. All ones mean that it is unknown.
        width = 9 - data[offset].bit_length() if offset < len(data) else 1
        all_ones = (1 << 7 * width) - 1
        size = int.from_bytes(data[offset : offset + width]) & all_ones
        if size == all_ones:
            return 0
        offset += width + size
    return offset


def _ogg_size(data: Data) -> int:
    """Returns the end of the last page, whose header is followed by its segments' lengths."""
    tail = bytes(data[-_MAX_OGG_PAGE_BYTES:])
    if (page_start := tail.rfind(_OGG_MAGIC)) < 0:
        return 0
    table_start = page_start + _OGG_HEADER_BYTES
    segment_count = int.from_bytes(tail[table_start - 1 : table_start])
    return (
        len(data)
        - len(tail)
        + table_start
        + segment_count
        + sum(tail[table_start : table_start + segment_count])
    )


def _avi_size(data: Data) -> int:
    """Adds up the RIFF chunks, allowing for writers that include a chunk's header in its size."""
    offset = 0
    while (
        bytes(data[offset : offset + 4]) == b"RIFF"
        and bytes(data[offset + 8 : offset + 11]) == b"AVI"
    ):
        size = int.from_bytes(data[offset + 4 : offset + 8], "little")
        if size >= UNKNOWN_LENGTH:
            return 0
        offset += 8 + size + size % 2
    return offset - 9  # Tolerate an 8-byte chunk header and one byte of padding.


def _au_size(data: Data) -> int:
    """Returns the offset of the samples plus their size."""
    size = int.from_bytes(data[8:12])
    return int.from_bytes(data[4:8]) + size if size < UNKNOWN_LENGTH else 0


def _caf_size(data: Data) -> int:
    """Returns the end of the "data" chunk. Its size is -1 in a live recording."""
    offset, name = 8, b""
    while name != b"data" and offset + 12 <= len(data):
        name, size = (
            bytes(data[offset : offset + 4]),
            int.from_bytes(data[offset + 4 : offset + 12], signed=True),
        )
        if size < 0:
            return 0
        offset += 12 + size
    return offset


def _asf_size(data: Data) -> int:
    """Returns the end of the data object, which follows the header. A broadcast declares none."""
    header_size = int.from_bytes(data[16:24], "little")
    properties = _ASF_FILE_PROPERTIES.search(data[:header_size])
    # Byte 88 of the file properties holds the flags, whose lowest bit marks a broadcast.
    if (
        properties is None
        or int.from_bytes(data[properties.start() + 88 : properties.start() + 89]) & 1
    ):
        return 0
    return header_size + int.from_bytes(data[header_size + 16 : header_size + 24], "little")


def _sphere_size(data: Data) -> int:
    """Computes the size from the sample count. A comma in the coding's name means compression."""
    fields = dict(_SPHERE_FIELD.findall(bytes(data[:1024])))
    numbers = [fields.get(name, b"") for name in (b"sample_count", b"channel_count")]
    numbers += [fields.get(b"sample_n_bytes", b""), bytes(data[8:15]).strip()]
    if b"," in fields.get(b"sample_coding", b"") or not all(map(bytes.isdigit, numbers)):
        return 0
    samples, channels, sample_bytes, header_size = map(int, numbers)
    return header_size + samples * channels * sample_bytes


def _is_truncated_mp3(data: Data) -> bool:
    """Whether an MP3 file holds less than its Xing header declares.

    Some encoders include tags in the size, so a short file is checked by counting its frames.
    """
    start = mp3.skip_tags(data, 0)
    header = mp3.read_xing(data, start)
    if header is None or start + header.size <= len(data):
        return False
    offsets = mp3.frame_offsets(data, start)
    return len(offsets) - 1 < header.frames or mp3.frame_size(data, offsets[-1]) > 0


_SIZE_READERS = {
    EBML_MAGIC: _matroska_size,
    _OGG_MAGIC[:4]: _ogg_size,
    b"RIFF": _avi_size,
    b".snd": _au_size,
    b"caff": _caf_size,
    b"\x30\x26\xb2\x75": _asf_size,  # The start of the GUID of ASF's header object.
    b"NIST": _sphere_size,
}
