"""From sizes and keys to crops. Every decoder asks here, so all of them draw the same ones."""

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
    """A crop of random area and shape at a random place, as used to train on ImageNet.

    Args:
        area: The least and greatest share of the picture's area.
        aspect: The least and greatest ratio of width to height, drawn on a log scale.
        attempts: Draws to try. If none fits, the largest crop within both ranges is taken.
    """

    area: tuple[float, float] = (0.08, 1.0)
    aspect: tuple[float, float] = (3 / 4, 4 / 3)
    attempts: int = 10

    def __post_init__(self) -> None:
        object.__setattr__(self, "area", _interval("area", self.area, 1))
        object.__setattr__(self, "aspect", _interval("aspect", self.aspect, 1e6))
        check_count("attempts", self.attempts)

    def boxes(self, sizes: Ints, keys: Keys) -> Floats:
        """A box (left, top, width, height) of whole pixels for each (height, width)."""
        draws = 2 * self.attempts + 2
        numbers = uniform(mix(np.repeat(keys, draws), np.arange(len(keys) * draws) % draws))
        numbers = numbers.reshape(len(keys), draws)
        height, width = sizes[:, :1], sizes[:, 1:]
        (least, most), (tallest, widest) = self.area, self.aspect
        area = (least + (most - least) * numbers[:, 2::2]) * (width * height)
        aspect = tallest * (widest / tallest) ** numbers[:, 3::2]
        # The fallback is one more attempt, which always fits.
        nearest = np.clip(width / height, tallest, widest)
        largest = np.minimum(width * width / nearest, height * height * nearest)
        area = np.hstack([area, np.minimum(largest, most * width * height)])
        aspect = np.hstack([aspect, nearest])
        widths = np.maximum(np.rint(np.sqrt(area * aspect)), 1)
        heights = np.maximum(np.rint(np.sqrt(area / aspect)), 1)
        chosen = np.arange(len(keys)), ((widths <= width) & (heights <= height)).argmax(axis=1)
        extents = np.column_stack([widths[chosen], heights[chosen]])
        return np.hstack([np.floor(numbers[:, :2] * (sizes[:, ::-1] - extents + 1)), extents])


Crop: TypeAlias = Literal["random", "center"] | RandomCrop | Sequence[int] | None


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    """What to make of each of some upright pictures: one row of `table` for each."""

    table: Floats

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: Selection) -> Plan:
        return Plan(self.table[rows])

    @property
    def crops(self) -> Floats:
        """The part (left, top, width, height) that is shown. `resize` can make it fractional."""
        return self.table[:, :4]

    @property
    def bounds(self) -> Ints:
        """The box that the filter may read: the crop, or the whole picture if that is resized."""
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
    """The options of `stoker.Image` that decide which pixels are shown, checked."""

    size: tuple[int, int] | None = None
    resize: int | None = None
    crop: Literal["center"] | RandomCrop | tuple[int, ...] | None = None
    flip: float = 0.0

    @classmethod
    def of(
        cls, size: Size | None = None, resize: int | None = None, crop: Crop = None, flip: float = 0
    ) -> Geometry:
        if not (isinstance(flip, Real) and 0 <= float(flip) <= 1):
            raise OptionError(f"flip is a probability, from 0 to 1, not {flip!r}.")
        checked = _crop(crop)
        if checked == "center" and size is None:
            raise OptionError("crop='center' needs a size, such as size=224.")
        if checked is None and size is not None and resize is not None:
            raise OptionError(
                "With both resize and size, say how to get from one to the other: "
                "add crop='center', or leave resize out to stretch the whole picture."
            )
        return cls(
            None if size is None else _size(size),
            None if resize is None else check_count("resize", resize),
            checked,
            float(flip),
        )

    @property
    def random(self) -> bool:
        """Whether `plan` needs keys."""
        return isinstance(self.crop, RandomCrop) or 0 < self.flip < 1

    def misfits(self, sizes: Ints, max_pixels: int) -> dict[int, str]:
        """The pictures of these (height, width) that cannot be planned, and why."""
        scaled = self._scaled(sizes)
        reasons = {}
        if isinstance(self.crop, tuple):
            left, top, width, height = self.crop
            for row in np.flatnonzero((scaled < (top + height, left + width)).any(axis=1)).tolist():
                reasons[row] = (
                    f"the crop {self.crop} (left, top, width, height) reaches outside the picture, "
                    f"which is {scaled[row, 1]} wide and {scaled[row, 0]} high"
                )
        for shapes in [sizes] if self.size else [scaled, sizes]:
            for row in np.flatnonzero(shapes.prod(axis=1, dtype=float) > max_pixels).tolist():
                reasons[row] = too_large(shapes[row, 1], shapes[row, 0], max_pixels)
        return reasons

    def plan(self, sizes: Ints, keys: Keys | None) -> Plan:
        """The plan for upright pictures of these (height, width), each drawn from its own key."""
        table = np.zeros((len(sizes), 11))
        crops, bounds = table[:, :4], table[:, 4:8]
        scaled = self._scaled(sizes)
        if isinstance(self.crop, RandomCrop):
            assert keys is not None
            crops[:] = self.crop.boxes(scaled, keys)
        elif isinstance(self.crop, tuple):
            crops[:] = self.crop
        elif self.crop and self.size:
            crops[:] = _centred(scaled, self.size)
        else:
            crops[:, 2:] = scaled[:, ::-1]
        table[:, 8:10] = self.size or crops[:, :1:-1]
        if self.resize is None:
            bounds[:] = crops
        else:
            bounds[:, 2:] = sizes[:, ::-1]
            crops[:] = crops * np.tile(sizes[:, ::-1], 2) / np.tile(scaled[:, ::-1], 2)
        table[:, 10] = self.flip == 1 if keys is None else uniform(keys, -1) < self.flip
        return Plan(table)

    def _scaled(self, sizes: Ints) -> Ints:
        """The sizes after `resize`, with the longer edge rounded down as torchvision does."""
        if self.resize is None:
            return sizes
        return sizes * self.resize // sizes.min(axis=1, keepdims=True)


def too_large(width: int, height: int, max_pixels: int) -> str:
    return (
        f"a picture of {width} x {height} pixels is past the limit of {max_pixels:,}; "
        "raise it with stoker.Image(max_pixels=...)"
    )


def _centred(sizes: Ints, size: tuple[int, int]) -> Floats:
    """Boxes of `size` in the middle; in a smaller picture, the largest box of that shape."""
    shrink = np.minimum((sizes / size).min(axis=1, keepdims=True), 1)
    extents = np.maximum(np.rint(shrink * size), 1)
    return np.hstack([np.rint((sizes - extents) / 2)[:, ::-1], extents[:, ::-1]])


def _size(size: Any) -> tuple[int, int]:
    pair = tuple(size) if np.ndim(size) else (size, size)
    if len(pair) != 2:
        raise OptionError(f"size is a number or (height, width), not {size!r}.")
    return check_count("size", pair[0]), check_count("size", pair[1])


def _crop(crop: Any) -> Literal["center"] | RandomCrop | tuple[int, ...] | None:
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
    return tuple(check_count(f"The crop's {name}", value, least) for name, value, least in parts)


def _interval(option: str, pair: Any, most: float) -> tuple[float, float]:
    numbers = np.shape(pair) == (2,) and all(isinstance(value, Real) for value in pair)
    if not (numbers and 0 < pair[0] <= pair[1] <= most):
        raise OptionError(
            f"{option} is (least, greatest), above 0 and at most {most:g}, not {pair!r}."
        )
    return float(pair[0]), float(pair[1])
