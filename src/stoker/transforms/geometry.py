"""Plans crops, resizes and flips from image sizes and random keys.

Every decoder uses these plans, so all decoders draw the same crops.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints, Selection
from stoker.errors import OptionError, check_choice, check_count
from stoker.order.keys import Keys, mix, uniform

Floats: TypeAlias = NDArray[np.float64]
Size: TypeAlias = int | Sequence[int]


@dataclass(frozen=True)
class RandomCrop:
    """A crop with a random area, aspect ratio and position, for `Image` or `Video`.

    The defaults are those of torchvision's `RandomResizedCrop`, and are what `crop="random"` means.
    In a `Loader`, the crop depends only on the seed, the epoch and the sample's position.

    Args:
        area: The minimum and maximum fraction of the image's area.
        aspect: The minimum and maximum ratio of width to height. It is drawn on a log scale.
        attempts: The number of boxes to try. If none fits, the largest box within both ranges is
            taken, at a random position.

    Raises:
        OptionError: A range is not (min, max) above 0, `area` exceeds 1, or `attempts` is below 1.

    Example:
        >>> crop = stoker.RandomCrop(area=(0.25, 0.25), aspect=(4 / 3, 4 / 3))
        >>> stoker.open("photos").decode(image=stoker.Image(crop=crop))[0]["image"].shape
        (120, 160, 3)
    """

    area: tuple[float, float] = (0.08, 1.0)
    aspect: tuple[float, float] = (3 / 4, 4 / 3)
    attempts: int = 10

    def __post_init__(self) -> None:
        object.__setattr__(self, "area", _check_range("area", self.area, 1))
        object.__setattr__(self, "aspect", _check_range("aspect", self.aspect, 1e6))
        check_count("attempts", self.attempts)

    def boxes(self, sizes: Ints, keys: Keys) -> Floats:
        """Draws a box (left, top, width, height) of whole pixels for each (height, width)."""
        # Each image draws two numbers for the position, then an area and an aspect per attempt.
        draws = 2 * self.attempts + 2
        uniforms = uniform(mix(np.repeat(keys, draws), np.arange(len(keys) * draws) % draws))
        uniforms = uniforms.reshape(len(keys), draws)
        height, width = sizes[:, :1], sizes[:, 1:]
        (min_area, max_area), (min_aspect, max_aspect) = self.area, self.aspect
        area = (min_area + (max_area - min_area) * uniforms[:, 2::2]) * (width * height)
        aspect = min_aspect * (max_aspect / min_aspect) ** uniforms[:, 3::2]
        # The fallback is one more attempt, which always fits.
        fallback_aspect = np.clip(width / height, min_aspect, max_aspect)
        fallback_area = np.minimum(
            width * width / fallback_aspect, height * height * fallback_aspect
        )
        area = np.hstack([area, np.minimum(fallback_area, max_area * width * height)])
        aspect = np.hstack([aspect, fallback_aspect])
        widths = np.maximum(np.rint(np.sqrt(area * aspect)), 1)
        heights = np.maximum(np.rint(np.sqrt(area / aspect)), 1)
        first_fit = np.arange(len(keys)), ((widths <= width) & (heights <= height)).argmax(axis=1)
        extents = np.column_stack([widths[first_fit], heights[first_fit]])
        return np.hstack([np.floor(uniforms[:, :2] * (sizes[:, ::-1] - extents + 1)), extents])


Crop: TypeAlias = Literal["random", "center"] | RandomCrop | Sequence[int] | None


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    """The crop, output size and flip of each image, with one row of `table` for each.

    Coordinates are in the upright image, that is, after the EXIF orientation is applied. The 11
    columns of `table` hold `crops` (4), `bounds` (4), `sizes` (2) and `flips` (1).
    """

    table: Floats

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: Selection) -> Plan:
        return Plan(self.table[rows])

    @property
    def crops(self) -> Floats:
        """The box (left, top, width, height) to keep. `resize` can make it fractional."""
        return self.table[:, :4]

    @property
    def bounds(self) -> Ints:
        """The box that the resize filter may read: the crop, or with `resize` the whole image."""
        return self.table[:, 4:8].astype(np.int64)

    @property
    def sizes(self) -> Ints:
        """The (height, width) that the crop is scaled to."""
        return self.table[:, 8:10].astype(np.int64)

    @property
    def flips(self) -> NDArray[np.bool_]:
        """Whether the result is then mirrored from left to right."""
        return self.table[:, 10] != 0


@dataclass(frozen=True)
class Geometry:
    """The validated options of `stoker.Image` that decide the crop, size and flip."""

    size: tuple[int, int] | None = None
    resize: int | None = None
    crop: Literal["center"] | RandomCrop | tuple[int, ...] | None = None
    flip: float = 0.0

    @classmethod
    def of(
        cls, size: Size | None = None, resize: int | None = None, crop: Crop = None, flip: float = 0
    ) -> Geometry:
        """Validates the options in any of the forms that `stoker.Image` accepts."""
        if not (isinstance(flip, Real) and 0 <= float(flip) <= 1):
            raise OptionError(f"flip is a probability, from 0 to 1, not {flip!r}.")
        checked_crop = _check_crop(crop)
        if checked_crop == "center" and size is None:
            raise OptionError("crop='center' needs a size, such as size=224.")
        if checked_crop is None and size is not None and resize is not None:
            raise OptionError(
                "With both resize and size, say how to get from one to the other: "
                "add crop='center', or leave resize out to stretch the whole image."
            )
        return cls(
            None if size is None else _check_size(size),
            None if resize is None else check_count("resize", resize),
            checked_crop,
            float(flip),
        )

    @property
    def random(self) -> bool:
        """Whether `plan` needs keys."""
        return isinstance(self.crop, RandomCrop) or 0 < self.flip < 1

    def size_errors(self, sizes: Ints, max_pixels: int) -> dict[int, str]:
        """Returns the reason, by row, for each (height, width) that is too large or too small."""
        scaled = self._scaled(sizes)
        reasons = {}
        if isinstance(self.crop, tuple):
            left, top, width, height = self.crop
            for row in np.flatnonzero((scaled < (top + height, left + width)).any(axis=1)).tolist():
                reasons[row] = (
                    f"the crop {self.crop} (left, top, width, height) reaches outside the image, "
                    f"which is {scaled[row, 1]} wide and {scaled[row, 0]} high"
                )
        for shapes in [sizes] if self.size else [scaled, sizes]:
            for row in np.flatnonzero(shapes.prod(axis=1, dtype=float) > max_pixels).tolist():
                reasons[row] = too_large_message(shapes[row, 1], shapes[row, 0], max_pixels)
        return reasons

    def plan(self, sizes: Ints, keys: Keys | None) -> Plan:
        """Returns the plan for upright images of these (height, width), with one key for each."""
        table = np.zeros((len(sizes), 11))
        crops, bounds = table[:, :4], table[:, 4:8]
        scaled = self._scaled(sizes)
        if isinstance(self.crop, RandomCrop):
            assert keys is not None
            crops[:] = self.crop.boxes(scaled, keys)
        elif isinstance(self.crop, tuple):
            crops[:] = self.crop
        elif self.crop and self.size:
            crops[:] = _center_boxes(scaled, self.size)
        else:
            crops[:, 2:] = scaled[:, ::-1]
        # Without `size`, the output has the crop's height and width, which are its columns 3 and 2.
        table[:, 8:10] = self.size or crops[:, :1:-1]
        if self.resize is None:
            bounds[:] = crops
        else:  # The crop is converted from the resized image's coordinates to the original's.
            bounds[:, 2:] = sizes[:, ::-1]
            crops[:] = crops * np.tile(sizes[:, ::-1], 2) / np.tile(scaled[:, ::-1], 2)
        table[:, 10] = self.flip == 1 if keys is None else uniform(keys, -1) < self.flip
        return Plan(table)

    def _scaled(self, sizes: Ints) -> Ints:
        """Returns the sizes after `resize`, with the longer edge rounded down as in torchvision."""
        if self.resize is None:
            return sizes
        return sizes * self.resize // sizes.min(axis=1, keepdims=True)


def too_large_message(width: int, height: int, max_pixels: int) -> str:
    return (
        f"an image of {width} x {height} pixels exceeds the limit of {max_pixels:,}; "
        "raise it with stoker.Image(max_pixels=...)"
    )


def _center_boxes(sizes: Ints, size: tuple[int, int]) -> Floats:
    """Returns centred boxes of `size`. A smaller image gets the largest box of that shape."""
    scale = np.minimum((sizes / size).min(axis=1, keepdims=True), 1)
    extents = np.maximum(np.rint(scale * size), 1)
    return np.hstack([np.rint((sizes - extents) / 2)[:, ::-1], extents[:, ::-1]])


def _check_size(size: Any) -> tuple[int, int]:
    pair = tuple(size) if np.ndim(size) else (size, size)
    if len(pair) != 2:
        raise OptionError(f"size is a number or (height, width), not {size!r}.")
    return check_count("size", pair[0]), check_count("size", pair[1])


def _check_crop(crop: Any) -> Literal["center"] | RandomCrop | tuple[int, ...] | None:
    if crop is None or isinstance(crop, RandomCrop):
        return crop
    if isinstance(crop, str):
        check_choice("crop", crop, ["random", "center"])
        return RandomCrop() if crop == "random" else "center"
    if np.shape(crop) != (4,):
        raise OptionError(
            "crop is 'random', 'center', a stoker.RandomCrop(...) or a box "
            f"(left, top, width, height), not {crop!r}."
        )
    parts = zip(("left", "top", "width", "height"), crop, (0, 0, 1, 1), strict=True)
    return tuple(
        check_count(f"The crop's {name}", value, minimum) for name, value, minimum in parts
    )


def _check_range(option: str, pair: Any, maximum: float) -> tuple[float, float]:
    is_numeric = np.shape(pair) == (2,) and all(isinstance(value, Real) for value in pair)
    if not (is_numeric and 0 < pair[0] <= pair[1] <= maximum):
        raise OptionError(f"{option} is (min, max), above 0 and at most {maximum:g}, not {pair!r}.")
    return float(pair[0]), float(pair[1])
