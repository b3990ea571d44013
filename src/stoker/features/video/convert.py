"""Converts decoded video frames to upright RGB, cropped, scaled and augmented like images."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Bytes, Ints
from stoker.errors import DataError
from stoker.features.bad_rows import is_sample_error
from stoker.features.containers import check_bytes, pyav
from stoker.features.image import Image, pixels
from stoker.features.media import Allocate
from stoker.features.video.reader import FrameReader
from stoker.transforms.augment import Steps
from stoker.transforms.plan import Plan

# The horizontal and vertical chroma subsampling of the formats that the native code supports.
_SUBSAMPLING = {"yuv420p": (2, 2), "yuv422p": (2, 1), "yuv440p": (1, 2), "yuv444p": (1, 1)}
# The weights of red and blue in luma, by H.273 matrix number. FFmpeg treats 2, "unspecified", as
# BT.601.
_LUMA_COEFFICIENTS = {
    1: (0.2126, 0.0722),
    9: (0.2627, 0.0593),
    **dict.fromkeys((2, 5, 6), (0.299, 0.114)),
}
_FULL_RANGE = 2  # FFmpeg's AVCOL_RANGE_JPEG.
# The EXIF orientation for each result of `_orientation_of`.
_ORIENTATIONS = dict(zip(product((False, True), repeat=3), (1, 4, 2, 3, 5, 6, 8, 7), strict=True))


@dataclass(frozen=True)
class FrameOptions:
    """The output options for one video. All its frames get the same draws, from `key`."""

    image: Image  # What is done to each frame.
    key: int
    channels_first: bool
    max_bytes: int

    def draw(self, size: tuple[int, int]) -> tuple[Plan, Steps | None]:
        """Returns the plan and the steps for upright frames of this (height, width)."""
        sizes = np.array([size])
        for reason in self.image.geometry.size_errors(sizes, 1 << 62).values():  # No pixel limit.
            raise DataError(reason)
        return self.image.options.draw(sizes, np.array([self.key], np.uint64))

    def read(
        self, reader: FrameReader, numbers: Ints, allocate: Allocate = np.empty
    ) -> tuple[NDArray[Any], Plan]:
        """Decodes one or more frames by number, and returns them with the plan that was applied.

        The numbers may repeat. Their shape becomes the leading axes of the result.
        """
        positions: dict[int, list[int]] = {}
        for position, number in enumerate(numbers.ravel().tolist()):
            positions.setdefault(number, []).append(position)
        converter = None
        # Every frame gets the size of frame 0, which is decoded only if it may differ.
        reference = None if reader.constant_size or 0 in positions else reader.first_frame
        for number, frame in reader.frames(np.unique(numbers)):
            if converter is None:
                converter = FrameConverter(frame if reference is None else reference, self)
                shape, dtype = converter.shape, converter.output.dtype
                check_bytes(numbers.size * math.prod(shape) * dtype.itemsize, self.max_bytes)
                out = allocate((*numbers.shape, *shape), dtype)
                frames, plan = out.reshape(-1, *shape), converter.plan
            first, *repeats = positions[number]
            converter.convert(frame, frames[first])
            if repeats:
                frames[repeats] = frames[first]
        return out, plan


class Yuv(NamedTuple):
    """A frame of three 8-bit planes. The native code reads these fields by name."""

    planes: list[Bytes]
    size: tuple[int, int]
    subsampling: tuple[int, int]
    shares: tuple[float, float]  # The weights of red and blue in luma.
    full_range: bool

    @classmethod
    def of(cls, frame: Any) -> Yuv | None:
        """Wraps a frame, or returns None if the native code lacks its format or colour space."""
        format_name = frame.format.name
        subsampling = _SUBSAMPLING.get(format_name.replace("yuvj", "yuv"))
        if (
            subsampling is None
            or (luma_weights := _LUMA_COEFFICIENTS.get(frame.colorspace)) is None
        ):
            return None
        planes = [np.frombuffer(p, np.uint8).reshape(-1, p.line_size) for p in frame.planes]
        full_range = format_name.startswith("yuvj") or frame.color_range == _FULL_RANGE
        return cls(planes, (frame.width, frame.height), subsampling, luma_weights, full_range)


class FrameConverter:
    """Converts frames to RGB, with the size and orientation of `first_frame`."""

    def __init__(self, first_frame: Any, options: FrameOptions) -> None:
        self._stored_size = first_frame.width, first_frame.height
        self._orientation = _orientation_of(first_frame)
        self._policy, self._key = options.image.policy, options.key
        self.plan, self._steps = options.draw(upright_size(first_frame))
        self.output = options.image.output(options.channels_first)
        height, width = self.plan.sizes[0].tolist()
        self.shape = self.output.shape(height, width, 3)
        self._needs_scaling = bool((self.plan.crops[0, 2:] != self.plan.placements[0, 2:]).any())
        self._reformatter = pyav().video.reformatter.VideoReformatter()

    def convert(self, frame: Any, out: NDArray[Any]) -> None:
        if self._steps is None or not self._policy.has_functions:
            self._render(frame, self._steps, self.output, out)
            return
        picture = np.empty((*self.plan.sizes[0], 3), np.uint8)
        self._render(frame, None, pixels.Output.of(), picture)
        try:
            self._policy.apply(picture, self._steps, self._key, self.output, out)
        except Exception as error:
            if not is_sample_error(error):
                raise
            raise DataError(f"augment raised {type(error).__name__}: {error}") from error

    def _render(
        self, frame: Any, steps: Steps | None, output: pixels.Output, out: NDArray[Any]
    ) -> None:
        yuv = Yuv.of(frame) if self._needs_scaling else None
        if yuv and yuv.size == self._stored_size:
            exif_orientation = _ORIENTATIONS[self._orientation]
            _native.resize_frame(
                yuv, exif_orientation, self.plan.table, steps, output, pixels.as_bytes(out)
            )
            return
        # FFmpeg converts unscaled frames, so that they match its own output exactly. It also
        # converts the formats that the native code lacks.
        rgb = self._reformatter.reformat(frame, *self._stored_size, "rgb24", threads=1).to_ndarray()
        transposed, mirror_x, mirror_y = self._orientation
        rgb = rgb[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]
        pixels.resize([rgb.swapaxes(0, 1) if transposed else rgb], self.plan, output, out, steps)


def upright_size(frame: Any) -> tuple[int, int]:
    """Returns a frame's (height, width) as it is displayed."""
    return (frame.width, frame.height) if _orientation_of(frame)[0] else (frame.height, frame.width)


def _orientation_of(frame: Any) -> tuple[bool, bool, bool]:
    """Whether the display matrix swaps the axes, and whether it reverses the stored x and y."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
    # The first two rows of the matrix start with (a, b) and (c, d).
    a, b, _, c, d = np.frombuffer(matrix, np.int32, 5).tolist()
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)
