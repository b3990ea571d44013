"""Decoded frames to RGB arrays: upright, cropped and scaled as pictures are."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from stoker import _native
from stoker.columns import Bytes, Ints
from stoker.errors import DataError
from stoker.features.containers import check_bytes, pyav
from stoker.features.image import pixels
from stoker.features.media import Allocate
from stoker.features.video.reader import Reel
from stoker.transforms.geometry import Geometry, Plan

_SUBSAMPLING = {"yuv420p": (2, 2), "yuv422p": (2, 1), "yuv440p": (1, 2), "yuv444p": (1, 1)}
# The shares of red and blue in luma, by H.273's number. FFmpeg takes 2, "unspecified", for BT.601.
_SHARES = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593), **dict.fromkeys((2, 5, 6), (0.299, 0.114))}
_FULL_RANGE = 2
# EXIF's number for each result of `_turn_of`.
_ORIENTATIONS = dict(zip(product((False, True), repeat=3), (1, 4, 2, 3, 5, 6, 8, 7), strict=True))


@dataclass(frozen=True)
class Look:
    """How the frames of one video are to be shown. All of them get the crop that `key` draws."""

    geometry: Geometry
    key: int
    channels_first: bool
    max_bytes: int

    def plan(self, size: tuple[int, int]) -> Plan:
        """For upright frames of this (height, width)."""
        sizes = np.array([size])
        for reason in self.geometry.misfits(sizes, 1 << 62).values():
            raise DataError(reason)
        keys = np.array([self.key], np.uint64) if self.geometry.random else None
        return self.geometry.plan(sizes, keys)

    def shape(self, plan: Plan) -> tuple[int, int, int]:
        height, width = plan.sizes[0].tolist()
        return (3, height, width) if self.channels_first else (height, width, 3)

    def render(self, reel: Reel, numbers: Ints, allocate: Allocate = np.empty) -> Bytes:
        """These frames, which may repeat, as one array. There is at least one."""
        places: dict[int, list[int]] = {}
        for place, number in enumerate(numbers.tolist()):
            places.setdefault(number, []).append(place)
        painter = None
        # Every frame gets the size of frame 0, which is decoded only if it may differ.
        model = None if reel.one_size or 0 in places else reel.first
        for number, frame in reel.frames(np.unique(numbers)):
            if painter is None:
                painter = Painter(frame if model is None else model, self)
                check_bytes(len(numbers) * int(np.prod(painter.shape)), self.max_bytes)
                out = allocate((len(numbers), *painter.shape), np.uint8)
            first, *repeats = places[number]
            painter.paint(frame, out[first])
            if repeats:
                out[repeats] = out[first]
        return out


class Yuv(NamedTuple):
    """A frame of three 8-bit planes, as the native code takes it."""

    planes: list[Bytes]
    size: tuple[int, int]
    subsampling: tuple[int, int]
    shares: tuple[float, float]
    full_range: bool

    @classmethod
    def of(cls, frame: Any) -> Yuv | None:
        name = frame.format.name
        subsampling = _SUBSAMPLING.get(name.replace("yuvj", "yuv"))
        if subsampling is None or (shares := _SHARES.get(frame.colorspace)) is None:
            return None
        planes = [np.frombuffer(p, np.uint8).reshape(-1, p.line_size) for p in frame.planes]
        full_range = name.startswith("yuvj") or frame.color_range == _FULL_RANGE
        return cls(planes, (frame.width, frame.height), subsampling, shares, full_range)


class Painter:
    """Writes frames in the size and orientation of the first one that it was shown."""

    def __init__(self, first: Any, look: Look) -> None:
        self._stored = first.width, first.height
        self._turn = _turn_of(first)
        self.size = self._stored if self._turn[0] else self._stored[::-1]
        self._plan = look.plan(self.size)
        self._output = pixels.Output.of("uint8", look.channels_first)
        self.shape = look.shape(self._plan)
        self._scales = bool((self._plan.crops[0, :1:-1] != self._plan.sizes[0]).any())
        self._converter = pyav().video.reformatter.VideoReformatter()

    def paint(self, frame: Any, out: Bytes) -> None:
        yuv = Yuv.of(frame) if self._scales else None
        if yuv and yuv.size == self._stored:
            orientation = _ORIENTATIONS[self._turn]
            _native.resize_frame(yuv, orientation, self._plan.table, self._output, pixels.raw(out))
            return
        # FFmpeg converts what is not scaled, so that those pixels are its own to the last bit.
        rgb = self._converter.reformat(frame, *self._stored, "rgb24", threads=1).to_ndarray()
        transposed, mirror_x, mirror_y = self._turn
        rgb = rgb[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]
        pixels.resize([rgb.swapaxes(0, 1) if transposed else rgb], self._plan, self._output, out)


def _turn_of(frame: Any) -> tuple[bool, bool, bool]:
    """Whether the display matrix swaps the axes, and whether it reverses the stored x and y."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(matrix, np.int32, 5).tolist()
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)
