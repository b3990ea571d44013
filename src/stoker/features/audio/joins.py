"""Sound files that were joined end to end, and MP3 files with tags among their frames.

FFmpeg takes a tag for damage, keeps the padding between joined files, and refuses an Ogg chain
whose rate changes. So each of the original files is given to it separately.
"""

from __future__ import annotations

from itertools import pairwise

from stoker.features import mp3

_OGG_FIRST_PAGE = b"OggS\0\2"


def parts(data: memoryview) -> list[memoryview]:
    """The files that this one consists of. For most, that is the file itself."""
    if bytes(data[:6]) == _OGG_FIRST_PAGE:
        return _ogg_links(data)
    return _mp3_files(data)


def _ogg_links(data: memoryview) -> list[memoryview]:
    """A link starts with the first pages of all its streams, one after another."""
    content, starts, at = bytes(data), [0], 0
    while (at := content.find(_OGG_FIRST_PAGE, at + 1)) > 0:
        if not content.startswith(_OGG_FIRST_PAGE, content.rfind(b"OggS\0", 0, at)):
            starts.append(at)
    return [data[start:stop] for start, stop in pairwise([*starts, len(data)])]


def _mp3_files(data: memoryview) -> list[memoryview]:
    """Without their tags. A file starts at each Xing header."""
    at = first = mp3.skip_tags(data, 0)
    stated = mp3.xing(data, at)
    if not mp3.frame_size(data, at) or (stated and at + stated.size == len(data)):
        return [data]
    files: list[list[memoryview]] = []
    while len(frames := mp3.frame_offsets(data, at)) > 1:
        # A run of frames after one that has no Xing header is not searched, to save time.
        searched = frames[1:-1] if stated or mp3.xing(data, at) else []
        starts = [at, *(offset for offset in searched if mp3.xing(data, offset))]
        for start, stop in pairwise([*starts, frames[-1]]):
            if not files or mp3.xing(data, start):
                files.append([])
            files[-1].append(data[start:stop])
        at = mp3.skip_tags(data, frames[-1])
    if not files or (len(files) == len(files[0]) == 1 and at == first + len(files[0][0])):
        return [data]
    files[-1].append(data[at:])  # FFmpeg judges whatever is neither a frame nor a tag.
    return [memoryview(b"".join(pieces)) for pieces in files]
