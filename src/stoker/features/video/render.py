"""Decoded frames to RGB arrays: upright, cropped and scaled as pictures are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Bytes, Ints
from stoker.errors import DataError
from stoker.features.containers import check_bytes, pyav
from stoker.features.image import pixels
from stoker.features.image.geometry import Geometry
from stoker.features.media import Allocate
from stoker.features.video.reel import Reel


@dataclass(frozen=True)
class Look:
    """How the frames of one video are to be shown. All of them get the crop that `key` draws."""

    geometry: Geometry
    key: int
    channels_first: bool
    max_bytes: int

    def render(self, reel: Reel, numbers: Ints, allocate: Allocate = np.empty) -> Bytes:
        """These frames, which may repeat, as one array. There is at least one."""
        places: dict[int, list[int]] = {}
        for place, number in enumerate(numbers.tolist()):
            places.setdefault(number, []).append(place)
        painter = None
        for number, frame in reel.frames(np.unique(numbers)):
            if painter is None:
                painter = Painter(frame, self)
                check_bytes(len(numbers) * int(np.prod(painter.shape)), self.max_bytes)
                out = allocate((len(numbers), *painter.shape), np.uint8)
            first, *repeats = places[number]
            painter.paint(frame, out[first])
            if repeats:
                out[repeats] = out[first]
        return out


class Painter:
    """Writes frames in the size and orientation of the first one that it was shown."""

    def __init__(self, first: Any, look: Look) -> None:
        self._stored = first.width, first.height
        self._turn = _turn_of(first)
        self.size = self._stored if self._turn[0] else self._stored[::-1]
        sizes = np.array([self.size])
        for reason in look.geometry.misfits(sizes, 1 << 62).values():
            raise DataError(reason)
        keys = np.array([look.key], np.uint64) if look.geometry.random else None
        self._plan = look.geometry.plan(sizes, keys)
        self._output = pixels.Output.of("uint8", look.channels_first)
        height, width = self._plan.sizes[0].tolist()
        self.shape = self._output.shape(height, width, 3)
        self._converter = pyav().video.reformatter.VideoReformatter()

    def paint(self, frame: Any, out: NDArray[np.uint8]) -> None:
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
