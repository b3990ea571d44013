"""`stoker.Keypoints`: points that follow their picture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.columns import Column, Ints, Ragged
from stoker.errors import DataError, OptionError, check_choice, check_count
from stoker.features.base import Context
from stoker.features.follow import arrays
from stoker.features.follow.base import Declared, Followed, Follower
from stoker.features.follow.boxes import (
    LARGE_PICTURE,
    MAX_COORDINATE,
    OTHER_FRAME,
    TOLERANCE,
    fits_other_frame,
)
from stoker.features.follow.transform import Transform, move
from stoker.transforms.plan import Floats

_EXPECTED = "Keypoints are lists of (x, y) or (x, y, visibility)"


@dataclass(frozen=True, repr=False)
class Keypoints(Follower):
    """Points that are turned, cropped, resized, flipped and warped with their picture.

    A row is a float32 array (points, 3) or (objects, points, 3) of x, y and visibility. As in COCO,
    a visibility of 0 means that there is no point, and x and y are then 0. That is also what a
    point becomes if the output does not show it, or if it is stored as NaN. Points that are stored
    without a visibility get 1. A batch is a list, unless each row is one object of `count` points.

    To remove an object's points when its box is lost, name this field in the `labels` of `Boxes`.

    Args:
        follow: The field of the picture, which a `stoker.Image` decodes.
        format: "xy" or "xyv", the numbers of one point. By default, innermost lists of two or three
            numbers are points, and longer ones hold (x, y, visibility) in turn, as in COCO.
        flip_pairs: Pairs of indices, such as those of the left and the right eye, whose points
            change places when the picture is mirrored.
        count: The number of points of an object. Another number makes the row a bad sample.
        instances: Whether a row is a list of objects. It is implied if the field is among the
            `labels` of `Boxes`, or is in a list of dicts.
        normalized: Whether the stored numbers are fractions of the picture's width and height.
        output_normalized: Whether the results are fractions of the output's width and height,
            including any padding. The default is `normalized`.
        pixel_indices: Whether (0, 0) is the centre of the first pixel, and not its outer corner.
        frame: "stored" if the numbers refer to the pixels as the file stores them, or "upright" if
            they refer to the picture after its EXIF orientation is applied.

    Raises:
        OptionError: An option is invalid. `Dataset.decode` raises if a field is unsuitable.

    Example:
        >>> photo = open("photos/cat/0.jpg", "rb").read()  # 320 wide and 240 high.
        >>> face = [[40, 30], [70, 35], [150, 90]]  # Two eyes and a paw.
        >>> data = stoker.open([{"image": photo, "face": face}]).decode(
        ...     image=stoker.Image(crop=(0, 0, 100, 100), flip=1),
        ...     face=stoker.Keypoints(follow="image", flip_pairs=[(0, 1)]),
        ... )
        >>> data[0]["face"].tolist()
        [[30.0, 35.0, 1.0], [60.0, 30.0, 1.0], [0.0, 0.0, 0.0]]
    """

    format: Literal["xy", "xyv"] | None = None
    _: KW_ONLY
    flip_pairs: Sequence[Sequence[int]] = ()
    count: int | None = None
    instances: bool = False
    normalized: bool = False
    output_normalized: bool | None = None
    pixel_indices: bool = False

    # Whether nobody has said which points change places in a mirror image.
    lacks_pairs = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("format", self.format, [None, "xy", "xyv"])
        object.__setattr__(self, "flip_pairs", _check_pairs(self.flip_pairs))
        if self.count is not None:
            check_count("count", self.count, max(len(self._partners), 1))
        if self.pixel_indices and (self.normalized or self.output_normalized):
            raise OptionError("pixel_indices is for coordinates in pixels, not normalized ones.")

    @cached_property
    def _partners(self) -> Ints:
        """The index with which each point changes places, up to the last one that has a pair."""
        pairs = np.array(self.flip_pairs, np.int64).reshape(-1, 2)
        partners = np.arange(pairs.max(initial=-1) + 1)
        partners[pairs] = pairs[:, ::-1]
        return partners

    @property
    def keeps_lists(self) -> bool:
        return not self.in_list and (self.instances or self.count is None)

    @property
    def gives_fractions(self) -> bool:
        """Whether the results are normalised."""
        return self.normalized if self.output_normalized is None else self.output_normalized

    @property
    def output(self) -> tuple[bool, bool]:
        """The form of the results, in which the sources of a blend must agree."""
        return bool(self.gives_fractions), bool(self.pixel_indices)

    def for_objects(self) -> Self:
        return self.with_attributes(instances=True)

    def for_sequence(self) -> Self:
        return self if self.count is None else self.for_objects()

    def stored_as(self, declared: Declared) -> Self:
        same_output = self.gives_fractions == declared.normalized
        keypoints = replace(
            self,
            format="xyv",
            flip_pairs=self.flip_pairs or declared.flip_pairs or (),
            count=self.count or declared.count,
            instances=True,
            normalized=declared.normalized,
            output_normalized=None if same_output else self.gives_fractions,
        )
        return keypoints.with_attributes(stored=self.stored)

    def apply(self, column: Column, transform: Transform, context: Context) -> Followed:
        if self.lacks_pairs and (transform.image.flip or transform.image.vflip):
            raise OptionError(
                "The picture is flipped, but the dataset does not say which keypoints are left and "
                "right. Pass flip_pairs= to stoker.open, such as [(1, 2)], or [] if there are none."
            )
        stored = arrays.parse_rows(column, self._parse, self._empty, context)
        if self.flip_pairs:
            for row in np.flatnonzero(transform.mirrored(self.frame)).tolist():
                if stored[row].size:
                    stored[row][..., : len(self._partners), :] = stored[row][..., self._partners, :]
        offsets = columns.offsets_of([points.size // 3 for points in stored])
        flat = np.concatenate([np.empty((0, 3)), *(points.reshape(-1, 3) for points in stored)])
        moved = self._move(flat, arrays.owners(np.diff(offsets)), transform, context)
        parts = zip(columns.split(Ragged(moved, offsets)), stored, strict=True)
        return Followed([part.reshape(points.shape) for part, points in parts])

    @property
    def _empty(self) -> Floats:
        """The value of a row with no points."""
        count = self.count or 0
        return np.zeros((0, count, 3) if self.instances else (count, 3))

    def _parse(self, value: Any) -> Floats:
        """Returns a new array (points, 3) or (objects, points, 3)."""
        array = arrays.as_numbers(value, _EXPECTED)
        shape, width = array.shape, len(self.format or "xyv")
        if shape[:1] == (0,):
            return np.zeros((0, shape[1], 3)) if len(shape) == 3 and shape[1] else self._empty
        if self.format is None and shape[-1:] == (2,):
            width = 2
        if not 1 <= len(shape) <= 3 or shape[-1] % width or shape[2:] not in ((), (width,)):
            raise DataError(f"its shape is {shape}. {_EXPECTED}. For a flat list, check format")
        has_objects = self.instances or len(shape) == 3 or shape[1:] not in ((), (width,))
        objects = [shape[0] if len(shape) > 1 else 1] if has_objects else []
        array = array.reshape(*objects, -1, width)
        if self.format is None and shape[-1] > 3 and (array[..., 2] % 1 > 0).any():
            raise DataError("a flat list has fractions as visibilities. Pass format='xy' or 'xyv'")
        count = array.shape[-2]
        if self.count is not None and has_objects and not self.instances:
            raise DataError(f"its shape is {shape}. For a list of objects, pass instances=True")
        if count != (self.count or count):
            raise DataError(f"an object has {count} points, not count={self.count}")
        if count < len(self._partners):
            raise DataError(f"an object has {count} points, which is too few for flip_pairs")
        points = np.ones((*array.shape[:-1], 3))
        points[..., :width] = array
        return points

    def _move(
        self, points: Floats, rows: Ints, transform: Transform, context: Context
    ) -> NDArray[np.float32]:
        extents = transform.extents(self.frame)[rows]
        visible = self._check(points, rows, extents, context)
        offset = 0.5 if self.pixel_indices else 0
        xy = np.where(visible[:, None], points[:, :2], 0) + offset
        if self.normalized:
            xy *= extents

        def describe(point: int) -> str:
            hint = self.frame_hint(transform, int(rows[point]))
            return f"the point {points[point].tolist()} {OTHER_FRAME}{hint}"

        is_misplaced = fits_other_frame(xy, extents, transform.is_on_side(rows))
        arrays.reject_items(is_misplaced, rows, describe, context)
        xy = transform.place(xy[:, None], rows, self.frame)[:, 0]
        visible &= _is_inside(xy, *transform.placed_limits(rows))
        for indices, matrices, limits in transform.warp_rounds(rows):
            xy[indices] = move(xy[indices, None], matrices)[:, 0]
            visible[indices] &= _is_inside(xy[indices], 0, limits)
        if self.gives_fractions:
            xy /= transform.plan.sizes[rows, ::-1]
        moved = np.column_stack([xy - offset, points[:, 2]])
        return np.where(visible[:, None], moved, 0).astype(np.float32)

    def _check(
        self, points: Floats, rows: Ints, extents: Ints, context: Context
    ) -> NDArray[np.bool_]:
        """Rejects the rows whose numbers cannot be meant, and returns which points exist."""

        def reject(is_bad: NDArray[np.bool_], problem: str) -> None:
            def describe(point: int) -> str:
                return f"the point {points[point].tolist()} {problem}"

            arrays.reject_items(is_bad, rows, describe, context)

        def in_rows_with(flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
            return np.bincount(rows, flags)[rows] > 0

        exists = (points[:, 2] > 0) & ~np.isnan(points).any(axis=1)
        is_coordinate = np.abs(points[:, 2]) > 2
        reject(
            is_coordinate, "has a visibility above 2. For a flat list of x and y, pass format='xy'"
        )
        largest = np.abs(points[:, :2]).max(axis=1)
        is_huge = exists & (largest > MAX_COORDINATE)
        reject(is_huge, "holds a number that is not a coordinate")
        exists &= ~(is_coordinate | is_huge)
        if self.normalized:
            is_pixels = exists & ~in_rows_with(exists & (largest <= 2))
            reject(is_pixels, "and all the others seem to be in pixels. Leave out normalized")
        else:
            is_fraction = (
                exists & (largest != np.rint(largest)) & (extents.max(axis=1) >= LARGE_PICTURE)
            )
            is_fraction &= ~in_rows_with(exists & (largest > 2))
            is_fraction &= np.bincount(rows, exists)[rows] > 1
            reject(is_fraction, "and all the others seem to be fractions. Pass normalized=True")
        return exists


def _is_inside(xy: Floats, low: Any, high: Any) -> NDArray[np.bool_]:
    return ((xy >= low - TOLERANCE) & (xy <= high + TOLERANCE)).all(axis=1)


def _check_pairs(pairs: Any) -> tuple[tuple[int, ...], ...]:
    try:
        checked = tuple(tuple(check_count("An index", i, 0) for i in pair) for pair in pairs)
        indices = {index for pair in checked for index in pair}
        if all(len(pair) == 2 for pair in checked) and len(indices) == 2 * len(checked):
            return checked
    except TypeError:
        pass
    raise OptionError(
        f"flip_pairs lists pairs such as [(1, 2), (3, 4)], with no index twice, not {pairs!r}."
    )
