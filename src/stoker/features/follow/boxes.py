"""`stoker.Boxes`: bounding boxes that follow their picture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.columns import Column, Ints, Ragged
from stoker.errors import DataError, OptionError, check_choice
from stoker.features.base import Context
from stoker.features.follow import arrays, polygons
from stoker.features.follow.base import Declared, Followed, Follower
from stoker.features.follow.transform import Transform, move
from stoker.transforms.plan import Floats

BoxFormat: TypeAlias = Literal["xyxy", "xywh", "cxcywh", "yxyx"]
FORMATS = ("xyxy", "xywh", "cxcywh", "yxyx")
MAX_COORDINATE = 1e9
# Lengths in pixels that differ by less than this are equal but for rounding.
TOLERANCE = 1e-6
# In a picture with a side this long, annotations in only the first pixel must be fractions.
LARGE_PICTURE = 32
# Annotations often reach a little beyond their picture.
_OVERSHOOT = 1.02
OTHER_FRAME = "fits the picture only if that is turned on its side"
_EXPECTED = "Boxes are lists of four numbers"


@dataclass(frozen=True, repr=False)
class Boxes(Follower):
    """Bounding boxes that are turned, cropped, resized, flipped and warped with their picture.

    A row is a float32 array (boxes, 4), and a batch is always a list of these. Each box is clipped
    to the part of it that the output shows. A box that is lost is removed, together with its
    `labels`. Coordinates are continuous, so a whole picture is the box from (0, 0) to (width,
    height).

    A row is a bad sample if a box is not four finite numbers, has a negative size, lies wholly
    outside the original picture or seems to be normalised when it should be in pixels, or if the
    number of labels is not the number of boxes.

    COCO and YOLO datasets know how their boxes are stored. For them, `format` and `normalized`
    describe the results, and `stoker.open` takes `frame`.

    Args:
        follow: The field of the picture, which a `stoker.Image` decodes.
        format: How boxes are stored: "xyxy" (left, top, right, bottom), "xywh" as in COCO, "cxcywh"
            as in YOLO, or "yxyx" as in TensorFlow.
        labels: One or more fields beside the boxes that have an item for each box, such as classes,
            `Keypoints` or a `Mask`. In a nested field with a schema, all the other lists are
            included without being named.
        normalized: Whether the stored numbers are fractions of the picture's width and height.
        output_format: The format of the results. The default is `format`.
        output_normalized: Whether the results are fractions of the output's width and height,
            including any padding. The default is `normalized`.
        min_size: A box is lost if its width or height in the output is fewer pixels than this.
        min_visibility: A box is lost if the output shows less than this fraction of its area.
        unrelated: Lists, or dicts of them, that do not have an item for each box. Reading the
            boxes with a list that is neither here nor in `labels` is an error.
        frame: "stored" if the numbers refer to the pixels as the file stores them, or "upright" if
            they refer to the picture after its EXIF orientation is applied.

    Raises:
        OptionError: An option is invalid. `Dataset.decode` raises if a field is unsuitable.

    Example:
        >>> photo = open("photos/cat/0.jpg", "rb").read()  # 320 wide and 240 high.
        >>> boxes = [[10, 20, 60, 40], [200, 20, 50, 50]]
        >>> data = stoker.open([{"image": photo, "boxes": boxes, "classes": [7, 3]}]).decode(
        ...     image=stoker.Image(crop=(0, 0, 100, 100), flip=1),
        ...     boxes=stoker.Boxes(follow="image", format="xywh", labels="classes"),
        ... )
        >>> data[0]["boxes"], data[0]["classes"]
        (array([[30., 20., 60., 40.]], dtype=float32), array([7]))
    """

    format: BoxFormat = "xyxy"
    labels: str | Sequence[str] = ()
    _: KW_ONLY
    normalized: bool = False
    output_format: BoxFormat | None = None
    output_normalized: bool | None = None
    min_size: float = 1.0
    min_visibility: float = 0.0
    unrelated: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("format", self.format, FORMATS)
        check_choice("output_format", self.output[0], FORMATS)
        for option, limit in (("min_size", MAX_COORDINATE), ("min_visibility", 1)):
            value = getattr(self, option)
            if not (isinstance(value, Real) and 0 <= float(value) <= limit):
                raise OptionError(f"{option} is a number from 0 to {limit:g}, not {value!r}.")
        for option in ("labels", "unrelated"):
            object.__setattr__(self, option, _check_names(option, getattr(self, option)))

    @property
    def output(self) -> tuple[BoxFormat, bool]:
        """The format of the results, and whether they are normalised."""
        normalized = self.normalized if self.output_normalized is None else self.output_normalized
        return self.output_format or self.format, bool(normalized)

    @property
    def keeps_lists(self) -> bool:
        return not self.in_list

    def stored_as(self, declared: Declared) -> Self:
        format, normalized = self.output
        return self.with_attributes(
            format=declared.box_format,
            normalized=declared.normalized,
            output_format=None if format == declared.box_format else format,
            output_normalized=None if normalized == declared.normalized else normalized,
        )

    def apply(self, column: Column, transform: Transform, context: Context) -> Followed:
        empty = np.empty((0, 4))
        stored = arrays.parse_rows(column, _parse, empty, context)
        offsets = columns.offsets_of([len(boxes) for boxes in stored])
        rows = arrays.owners(np.diff(offsets))
        numbers = np.concatenate([empty, *stored], dtype=np.float64)
        corners = self._checked_corners(numbers, rows, transform, context)
        low, high, visibility = _move(transform.place(corners, rows, self.frame), rows, transform)
        keep = (high - low >= max(self.min_size - TOLERANCE, TOLERANCE)).all(axis=1)
        keep &= (visibility > 0) & (visibility >= self.min_visibility - TOLERANCE)
        format, normalized = self.output
        scales = transform.plan.sizes[rows, ::-1] if normalized else 1
        boxes = _from_corners(low / scales, high / scales, format).astype(np.float32)
        boxes[~keep] = 0
        return Followed(columns.split(Ragged(boxes, offsets)), Ragged(keep, offsets))

    def _checked_corners(
        self, numbers: Floats, rows: Ints, transform: Transform, context: Context
    ) -> Floats:
        """Returns two opposite corners of each box, in pixels and inside its picture."""
        extents = transform.extents(self.frame)[rows]

        def reject(is_bad: Any, problem: str, suggest_frame: bool = False) -> None:
            def describe(box: int) -> str:
                row, (width, height) = int(rows[box]), extents[box]
                values = ", ".join(f"{value:g}" for value in numbers[box])
                hint = self.frame_hint(transform, row) if suggest_frame else ""
                place = box - np.searchsorted(rows, row)
                return f"box {place}, [{values}], {problem.format(width, height)}{hint}"

            arrays.reject_items(is_bad, rows, describe, context)

        is_finite = (np.abs(numbers) <= MAX_COORDINATE).all(axis=1)
        reject(~is_finite, "holds a number that is not a coordinate")
        low, high = to_corners(np.where(np.c_[is_finite], numbers, 0), self.format)
        reject((high < low).any(axis=1), f"has a negative size in format={self.format!r}")
        has_area = (high > low).all(axis=1)
        if self.normalized:
            low, high = low * extents, high * extents
        else:
            is_tiny = (np.abs(numbers) <= 1).all(axis=1) & (high - low < 1).any(axis=1)
            is_tiny &= extents.max(axis=1) >= LARGE_PICTURE
            remedy = "The file must hold pixels" if self.declared else "Pass normalized=True"
            reject(has_area & is_tiny, f"lies within the first pixel. {remedy}")
        reject(fits_other_frame(high, extents, transform.is_on_side(rows)), OTHER_FRAME, True)
        low, high = low.clip(0, extents), high.clip(0, extents)
        problem = "lies outside the picture, which is {} wide and {} high"
        problem += "" if self.declared else ". Check format and normalized"
        reject(has_area & (high <= low).any(axis=1), problem, suggest_frame=True)
        return np.stack([low, high], axis=1)


def fits_other_frame(xy: Floats, extents: Ints, is_on_side: Any) -> NDArray[np.bool_]:
    """Whether each point is well outside its picture, but not once the edges are swapped."""
    limits = extents * _OVERSHOOT
    return is_on_side & (xy > limits).any(axis=1) & (xy <= limits[:, ::-1]).all(axis=1)


def _check_names(option: str, names: Any) -> tuple[str, ...]:
    listed = [names] if isinstance(names, str) else () if names is None else names
    if not (isinstance(listed, list | tuple) and all(isinstance(name, str) for name in listed)):
        raise OptionError(f"{option} is the name of a field or a list of names, not {names!r}.")
    return tuple(listed)


def _parse(value: Any) -> NDArray[Any]:
    boxes = arrays.as_numbers(value, _EXPECTED)
    if boxes.shape == (4,) or boxes.shape[:1] == (0,):
        return boxes.reshape(-1, 4)
    if boxes.shape[1:] != (4,):
        raise DataError(f"its shape is {boxes.shape}. {_EXPECTED}")
    return boxes


def to_corners(boxes: Floats, format: str) -> tuple[Floats, Floats]:
    """Returns the least and the greatest (x, y) of each box."""
    first, second = boxes[:, :2], boxes[:, 2:]
    if format == "xywh":
        return first, first + second
    if format == "cxcywh":
        return first - second / 2, first + second / 2
    return (first[:, ::-1], second[:, ::-1]) if format == "yxyx" else (first, second)


def _from_corners(low: Floats, high: Floats, format: str) -> Floats:
    if format == "xywh":
        return np.hstack([low, high - low])
    if format == "cxcywh":
        return np.hstack([(low + high) / 2, high - low])
    return np.hstack([low[:, ::-1], high[:, ::-1]] if format == "yxyx" else [low, high])


def _move(corners: Floats, rows: Ints, transform: Transform) -> tuple[Floats, Floats, Floats]:
    """Clips and warps placed boxes. Returns their corners and the fraction of each that is left.

    A box is carried through the warps as a polygon, so that it does not grow with each rotation.
    """
    low, high = corners.min(axis=1), corners.max(axis=1)
    whole, limits = (high - low).prod(axis=1), transform.placed_limits(rows)
    low, high = low.clip(*limits), high.clip(*limits)
    visibility = _ratio((high - low).prod(axis=1), whole)
    shapes, previous = polygons.of_boxes(low, high), np.arange(len(rows))
    for indices, matrices, extents in transform.warp_rounds(rows):
        moved = move(shapes[np.searchsorted(previous, indices)], matrices)
        shapes, previous = polygons.clip(moved, extents), indices
        visibility[indices] *= _ratio(polygons.areas(shapes), polygons.areas(moved))
        low[indices], high[indices] = shapes.min(axis=1), shapes.max(axis=1)
    return low, high, visibility


def _ratio(part: Floats, whole: Floats) -> Floats:
    return np.divide(part, whole, out=np.zeros_like(part), where=whole > TOLERANCE**2)
