"""Parses H.264 and HEVC keyframes, to find out whether decoding can start at them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_START_CODE = re.compile(b"\0\0\1")
_H264_IDR = 5
_SPS_TYPE = {"h264": 7, "hevc": 33}
# The byte of the avcC or hvcC box that gives the size of each NAL unit's length prefix.
_LENGTH_SIZE_OFFSET = {"h264": 4, "hevc": 21}


class Keyframe(NamedTuple):
    # The keyframe's sequence parameter sets (SPS), which include the frame size.
    sequence_sets: tuple[bytes, ...] = ()
    # False if later frames may refer to frames before it, as in an open GOP of H.264.
    closed: bool = True


def parse_keyframes(keyframes: list[Any], codec: Any) -> list[Keyframe]:
    """Parses these keyframe packets. The list is empty for codecs other than H.264 and HEVC."""
    codec_name, box = codec.name, codec.extradata or b""
    if codec_name not in _SPS_TYPE:
        return []
    offset = _LENGTH_SIZE_OFFSET[codec_name]
    # A box starts with its version, 1. Without a box, the stream uses start codes.
    length_size = (box[offset] & 3) + 1 if len(box) > offset and box[0] == 1 else 0
    return [
        _parse_keyframe(_nal_units(memoryview(packet), length_size), codec_name)
        for packet in keyframes
    ]


def _parse_keyframe(units: Iterator[memoryview], codec_name: str) -> Keyframe:
    sequence_sets: list[bytes] = []
    for unit in filter(len, units):
        unit_type = unit[0] & 31 if codec_name == "h264" else unit[0] >> 1 & 63
        # Types up to 5 in H.264, and up to 31 in HEVC, are slices. The first one ends the search.
        if unit_type <= (_H264_IDR if codec_name == "h264" else 31):
            return Keyframe(tuple(sequence_sets), codec_name != "h264" or unit_type == _H264_IDR)
        if unit_type == _SPS_TYPE[codec_name]:
            sequence_sets.append(bytes(unit).rstrip(b"\0"))
    return Keyframe(tuple(sequence_sets))


def _nal_units(data: memoryview, length_size: int) -> Iterator[memoryview]:
    """Yields NAL units. Each follows a length prefix or, if `length_size` is 0, a start code."""
    position = 0
    while position < len(data):
        if length_size:
            start = position + length_size
            stop = position = start + int.from_bytes(data[position:start])
        else:
            start, start_code = position, _START_CODE.search(data, position)
            stop, position = start_code.span() if start_code else (len(data), len(data))
        yield data[start:stop]
