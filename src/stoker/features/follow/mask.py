"""`stoker.Mask`: segmentation masks that follow their picture."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Column, Ragged, take
from stoker.errors import DataError
from stoker.features import nested
from stoker.features.base import Context, Feature, Kind
from stoker.features.follow import arrays, ids, outlines
from stoker.features.follow.base import FileBytes, Followed, Follower, holds_bytes
from stoker.features.follow.transform import Transform, turn
from stoker.features.image import Image
from stoker.features.image.options import check_dtype
from stoker.features.image.specs import PillowImage, SpecImage
from stoker.features.media import decode_each
from stoker.features.text import Text
from stoker.features.values import checked_scalar
from stoker.features.wrapper import unwrapped

DTYPES = ("bool", "uint8", "uint16", "int16", "int32", "float32")
# The default `ignore_index` of torch's losses. No picture file holds a negative id.
_IGNORE = -100
# This many rows' files are decoded in one call, unless each row has a list of them.
_GROUP_ROWS = 8
_EXPECTED = "A mask is a picture file, or an array (height, width)"


@dataclass(frozen=True)
class _ChannelsLast(Feature):
    """Decodes pixels that are not files, such as a map function returns, whatever the format."""

    feature: Feature

    def decode(self, column: Column, context: Context) -> Column:
        return self.feature.decode(column, replace(context, channels_first=False))

    def override(self, new: Any) -> Feature:
        return self.feature.override(new)


@dataclass(frozen=True, repr=False)
class Mask(Follower):
    """A segmentation mask that is turned, cropped, resized, flipped and warped with its picture.

    Each output pixel is a copy of the nearest stored one, so no id is invented. A mask is stored as
    an array or as a picture file, whose ids are its palette indices, grey levels or `colors`. A row
    is an array (height, width) in every tensor format, or (objects, height, width) for a list of
    masks. A mask whose size differs from its picture's is a bad sample.

    To remove an object's mask when its box is lost, name this field in the `labels` of `Boxes`.

    Args:
        follow: The field of the picture, which a `stoker.Image` decodes.
        ignore: The value of the pixels that padding or a warp adds. The default is -100, which
            torch's losses ignore. It is the largest value for an unsigned `dtype`, NaN for floats,
            and 0 for "bool" and for `instances`.
        dtype: "bool", "uint8", "uint16", "int16", "int32" or "float32". The default is uint8 for
            `instances`, and otherwise int32, which the torch format turns into int64. A mask with a
            value that does not fit is a bad sample.
        colors: For masks in colour: a list of (red, green, blue) in the order of the ids, a dict
            from such colours to ids, or "panoptic" for COCO's red + 256 green + 65536 blue. A mask
            with another colour is a bad sample.
        instances: Whether a row is a list of masks, one for each object. A batch is then always a
            list. It is implied by a list of files, by the `labels` of `Boxes`, and in a list of
            dicts.
        frame: "stored" if the mask matches the pixels as the picture's file stores them, or
            "upright" if it matches the picture after its EXIF orientation is applied. A mask file
            that has an orientation of its own is turned by that instead.

    Raises:
        OptionError: An option is invalid. `Dataset.decode` raises if a field is unsuitable.

    Example:
        >>> photo = open("photos/cat/0.jpg", "rb").read()  # 320 wide and 240 high.
        >>> ids = np.full((240, 320), 7, np.uint8)
        >>> data = stoker.open({"image": [photo], "mask": [ids]}).decode(
        ...     image=stoker.Image(size=64, fit="pad"), mask=stoker.Mask(follow="image", ignore=255)
        ... )
        >>> data[0]["mask"].shape, np.unique(data[0]["mask"]).tolist()
        ((64, 64), [7, 255])
    """

    _: KW_ONLY
    ignore: float | None = None
    dtype: Any = None
    colors: Sequence[Sequence[int]] | Mapping[Any, int] | Literal["panoptic"] | None = None
    instances: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype is not None:
            object.__setattr__(self, "dtype", check_dtype(self.dtype, DTYPES))
        object.__setattr__(self, "colors", ids.check_colors(self.colors))
        self._check_ignore()

    @property
    def kind(self) -> Kind:
        return "numbers" if self.dtype is None and not self.instances else "exact"

    @property
    def keeps_lists(self) -> bool:
        return self.instances and not self.in_list

    def _dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype or ("uint8" if self.instances else "int32"))

    def _check_ignore(self) -> None:
        if self.ignore is not None:
            checked_scalar(self.ignore, self._dtype(), "ignore")

    @property
    def padding(self) -> Any:
        """The value of the pixels that padding or a warp adds."""
        dtype = self._dtype()
        if self.ignore is not None:
            return self.ignore
        if self.instances or dtype.kind == "b":
            return 0
        return (
            np.iinfo(dtype).max if dtype.kind == "u" else np.nan if dtype.kind == "f" else _IGNORE
        )

    def reading(self, stored: Feature) -> Self:
        item = stored.feature if isinstance(stored, nested.Sequence) else stored
        inner = unwrapped(item)
        is_picture = isinstance(inner, Image | SpecImage | PillowImage | Text)
        is_struct = isinstance(inner, nested.Struct) and holds_bytes(inner)
        is_list_of_files = item is not stored and (is_picture or holds_bytes(inner))
        if is_picture or is_struct:
            stored = stored.override(FileBytes())
        mask = super().reading(_ChannelsLast(stored) if stored.kind == "pixels" else stored)
        return mask.for_objects() if is_list_of_files else mask

    def for_objects(self) -> Self:
        mask = self.with_attributes(instances=True)
        mask._check_ignore()
        return mask

    def apply(self, column: Column, transform: Transform, context: Context) -> Followed:
        if self.declared:
            return Followed(self._from_outlines(column, transform, context))
        values, sizes, dtype = arrays.row_values(column), transform.plan.sizes, self._dtype()
        is_one_array = not self.instances and bool((sizes == sizes[:1]).all())
        size = sizes[0].tolist() if len(sizes) else transform.image.geometry.size or (0, 0)
        out: Any = [None] * len(values)
        if is_one_array:
            out = context.runtime.empty((len(values), *size), dtype)
        reasons: dict[int, str] = {}

        def write(start: int, stop: int) -> None:
            for row, masks in self._read(values, start, stop, transform.image):
                try:
                    upright = [self._upright(mask, row, transform) for mask in masks]
                except DataError as error:
                    reasons[row], upright = str(error), []
                if not is_one_array:
                    objects = [len(upright)] if self.instances else []
                    out[row] = np.empty((*objects, *sizes[row]), dtype)
                for number, mask in enumerate(upright):
                    target = out[row][number] if self.instances else out[row]
                    transform.sample(mask, row, fill, target)

        fill = self.padding
        context.runtime.spread(len(values), write, 1 if self.instances else _GROUP_ROWS)
        for row in sorted(reasons):
            context.reject(row, reasons[row])
        return Followed(out)

    def _from_outlines(self, lists: Ragged, transform: Transform, context: Context) -> list[Any]:
        declared, dtype = self.declared, self._dtype()
        assert declared is not None

        def draw(row: int) -> NDArray[Any]:
            texts = take(lists.values, slice(*lists.offsets[row : row + 2]))
            return outlines.masks(texts, declared, transform, row, dtype, self.padding)

        drawn = decode_each(len(lists), draw, context)
        return [np.empty((0, 0, 0), dtype) if masks is None else masks for masks in drawn]

    def _read(
        self, values: list[Any], start: int, stop: int, image: Image
    ) -> Iterator[tuple[int, list[Any]]]:
        """Yields each row with a list of its masks, in which files are decoded."""
        reader = ids.reader(self.colors is not None, image.orient, image.max_pixels)
        if self.instances:
            for row in range(start, stop):
                is_list = isinstance(values[row], list | tuple) or np.ndim(values[row]) > 0
                yield row, ids.read_files(list(values[row]) if is_list else [values[row]], reader)
            return
        for first in range(start, stop, _GROUP_ROWS):
            masks = ids.read_files(values[first : min(first + _GROUP_ROWS, stop)], reader)
            yield from enumerate(([mask] for mask in masks), first)

    def _upright(self, mask: Any, row: int, transform: Transform) -> NDArray[Any]:
        """Returns the ids of one mask, in the frame of the upright picture."""
        if isinstance(mask, DataError):
            raise mask
        array, is_turned = mask if isinstance(mask, ids.MaskFile) else (mask, False)
        array = arrays.as_numbers(array, _EXPECTED)
        if array.ndim != 2 and not (array.ndim == 3 and 1 <= array.shape[2] <= 4):
            hint = "" if self.instances else ". For a list of masks, pass instances=True"
            raise DataError(f"a mask has the shape {array.shape}. {_EXPECTED}{hint}")
        frame = "upright" if is_turned else self.frame
        width, height = transform.extents(frame)[row].tolist()
        if array.shape[:2] != (height, width):
            fits_other_frame = array.shape[:2] == (width, height) and not is_turned
            raise DataError(
                f"the mask is {array.shape[1]} wide and {array.shape[0]} high, but its picture is "
                f"{width} wide and {height} high"
                + (self.frame_hint(transform, row) if fits_other_frame else "")
            )
        array = ids.of_pixels(array, self.colors)
        ids.check_fit(array, self._dtype())
        return array if frame == "upright" else turn(array, int(transform.orientation[row]))
