"""Splits concatenated audio files, and removes tags from between MP3 frames.

FFmpeg treats such a tag as damage, keeps the padding between concatenated files, and refuses a
chained Ogg file whose rate changes. So FFmpeg is given each original file separately.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from stoker.features import mp3
from stoker.features.on_demand import Data

_OGG_FIRST_PAGE = b"OggS\0\2"


def split(data: Data) -> Sequence[Data]:
    """Returns the files that `data` consists of. Usually that is just `data` itself."""
    if bytes(data[:6]) == _OGG_FIRST_PAGE:
        return _split_ogg(data[:])
    return _split_mp3(data)


def _split_ogg(data: memoryview) -> list[memoryview]:
    """Splits a chained Ogg file. Each link starts with a run of beginning-of-stream pages."""
    content, starts, offset = bytes(data), [0], 0
    while (offset := content.find(_OGG_FIRST_PAGE, offset + 1)) > 0:
        if not content.startswith(_OGG_FIRST_PAGE, content.rfind(b"OggS\0", 0, offset)):
            starts.append(offset)
    return [data[start:stop] for start, stop in pairwise([*starts, len(data)])]


def _split_mp3(data: Data) -> Sequence[Data]:
    """Splits an MP3 file at each Xing header, and drops its tags."""
    offset = first_offset = mp3.skip_tags(data, 0)
    header = mp3.read_xing(data, offset)
    if not mp3.frame_size(data, offset) or (header and offset + header.size == len(data)):
        return [data]
    data = data[:]
    files: list[list[memoryview]] = []
    while len(frame_offsets := mp3.frame_offsets(data, offset)) > 1:
        # To save time, search for further Xing headers only if the file or this run of frames began
        # with one.
        candidates = frame_offsets[1:-1] if header or mp3.read_xing(data, offset) else []
        starts = [
            offset,
            *(candidate for candidate in candidates if mp3.read_xing(data, candidate)),
        ]
        for start, stop in pairwise([*starts, frame_offsets[-1]]):
            if not files or mp3.read_xing(data, start):
                files.append([])
            files[-1].append(data[start:stop])
        offset = mp3.skip_tags(data, frame_offsets[-1])
    if not files or (
        len(files) == len(files[0]) == 1 and offset == first_offset + len(files[0][0])
    ):
        return [data]
    files[-1].append(data[offset:])  # Leave any trailing bytes for FFmpeg to check.
    return [memoryview(b"".join(pieces)) for pieces in files]
