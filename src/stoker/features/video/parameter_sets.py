"""What the keyframes of H.264 and HEVC say about how they can be decoded."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_START_CODE = re.compile(b"\0\0\1")
_H264_IDR = 5
_SEQUENCE_SET = {"h264": 7, "hevc": 33}
# Where the avcC and hvcC boxes state the width of the length before each unit.
_WIDTH_PLACE = {"h264": 4, "hevc": 21}


class Keyframe(NamedTuple):
    # The sequence parameter sets that come with it. They hold the frames' size, among much else.
    sequence_sets: tuple[bytes, ...] = ()
    # False if frames after it may name frames before it, as in an open group of H.264 pictures.
    closed: bool = True


def describe(keyframes: list[Any], codec: Any) -> list[Keyframe]:
    """For these packets of a stream. The list is empty for other codecs."""
    name, box = codec.name, codec.extradata or b""
    if name not in _SEQUENCE_SET:
        return []
    place = _WIDTH_PLACE[name]
    width = (box[place] & 3) + 1 if len(box) > place and box[0] == 1 else 0
    return [_describe(_units(memoryview(packet), width), name) for packet in keyframes]


def _describe(units: Iterator[memoryview], name: str) -> Keyframe:
    sets: list[bytes] = []
    for unit in filter(len, units):
        kind = unit[0] & 31 if name == "h264" else unit[0] >> 1 & 63
        if kind <= (_H264_IDR if name == "h264" else 31):  # The first slice of the picture.
            return Keyframe(tuple(sets), name != "h264" or kind == _H264_IDR)
        if kind == _SEQUENCE_SET[name]:
            sets.append(bytes(unit).rstrip(b"\0"))
    return Keyframe(tuple(sets))


def _units(data: memoryview, width: int) -> Iterator[memoryview]:
    """Each unit follows its length in `width` bytes, or a start code if `width` is 0."""
    at = 0
    while at < len(data):
        if width:
            start = at + width
            stop = at = start + int.from_bytes(data[at:start])
        else:
            start, code = at, _START_CODE.search(data, at)
            stop, at = code.span() if code else (len(data), len(data))
        yield data[start:stop]
