"""`stoker.Views`: several crops of each image, from one decode."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Blobs, Column, Nullable
from stoker.errors import OptionError
from stoker.features.base import Context, Feature, Kind, to_batch, to_rows
from stoker.features.image import cpu
from stoker.features.image.feature import Image
from stoker.order.keys import salted

# The options that affect the decode itself, which all views share.
_SHARED_OPTIONS = ("mode", "decoder", "orient", "dct_scaling", "max_pixels")


class ViewLists(Feature):
    """A feature whose values are lists with one item for each view, and whose batches are too.

    Its decoded column is a dict from the index of a view to that view's column, so that rows can be
    selected and joined as in any other dict.
    """

    @property
    def item(self) -> Feature:
        """The feature that batches and formats the column of one view."""
        raise NotImplementedError

    @property
    def kind(self) -> Kind:
        return self.item.kind

    def batch(self, column: Column) -> Any:
        if not _holds_views(column):
            return to_batch(self.item, _dicts_as_lists(column))
        return [to_batch(self.item, view) for view in column.values()]

    def batch_with_nulls(self, column: Nullable) -> Any:
        if not _holds_views(column.values):
            return super().batch_with_nulls(column)
        views = column.values.items()
        return self.batch({index: columns.nullable(view, column.valid) for index, view in views})

    def rows(self, column: Column) -> list[Any]:
        if not _holds_views(column):
            return to_rows(self.item, _dicts_as_lists(column))
        views = [to_rows(self.item, view) for view in column.values()]
        return [list(row) for row in zip(*views, strict=True)]

    def child(self, name: str) -> Feature:
        return self.item.child(name)


@dataclass(frozen=True, repr=False)
class Views(ViewLists):
    """Decodes each image file once, and makes several crops of it, as DINO and SimCLR need.

    A value is a list with one array for each view. In a batch it is a list with one batch of images
    for each view. Every view has its own random draws, even if two of the `Image`s are equal. Only
    the part of a JPEG that the views cover is decoded. A file is a bad sample if it is one for any
    view.

    Args:
        images: A `stoker.Image` for each view. They may differ in size, crop, augmentation and
            normalisation, but not in `mode`, `decoder`, `orient`, `dct_scaling` or `max_pixels`.

    Raises:
        OptionError: `images` is not a list of one or more `Image`s, they differ in an option that
            they must share, or their decoder runs on a GPU.

    Example:
        >>> large = stoker.Image(size=224, crop=stoker.RandomCrop(area=(0.4, 1)), flip=0.5)
        >>> small = stoker.Image(size=96, crop=stoker.RandomCrop(area=(0.05, 0.4)), flip=0.5)
        >>> data = stoker.open("photos").decode(image=stoker.Views([large, large, small]))
        >>> [view.shape for view in data[:4]["image"]]
        [(4, 224, 224, 3), (4, 224, 224, 3), (4, 96, 96, 3)]
    """

    images: Sequence[Image]

    def __post_init__(self) -> None:
        images = tuple(self.images) if isinstance(self.images, list | tuple) else ()
        if not images or not all(isinstance(image, Image) for image in images):
            raise OptionError(
                "Views takes a list of one or more stoker.Image, such as "
                f"[stoker.Image(size=224, crop='random')] * 2, not {self.images!r}."
            )
        object.__setattr__(self, "images", images)
        for option in _SHARED_OPTIONS:
            if len(values := dict.fromkeys(getattr(image, option) for image in images)) > 1:
                raise OptionError(
                    f"The Images of Views share one decode, so give them all the same {option}, "
                    f"not {' and '.join(map(repr, values))}."
                )
        if images[0].decodes_on_gpu:
            raise OptionError(
                f"Views decodes on the CPU. Use decoder='auto' in place of {images[0].decoder!r}."
            )

    def __repr__(self) -> str:
        runs = ((image, len(run)) for image, run in self._runs)
        shown = (f"*[{image!r}] * {count}" if count > 1 else repr(image) for image, count in runs)
        return f"Views([{', '.join(shown)}])"

    @property
    def item(self) -> Feature:
        return self.images[0]

    @property
    def is_random(self) -> bool:
        return any(image.is_random for image in self.images)

    @cached_property
    def _runs(self) -> list[tuple[Image, list[int]]]:
        """Each run of equal `Image`s, with their indices."""
        runs = groupby(range(len(self.images)), self.images.__getitem__)
        return [(image, list(run)) for image, run in runs]

    def decode(self, column: Column, context: Context) -> Column:
        files = Blobs.of(column)
        keys = context.keys() if self.is_random else np.zeros(len(files), np.uint64)
        groups = [
            (image.options, [salted(keys, "view", at) for at in run]) for image, run in self._runs
        ]
        decoded = cpu.decode_views(files, groups, context)
        return {at: self.images[at].column_of(*view, context) for at, view in enumerate(decoded)}

    def encoded_images(self, column: Column) -> Iterator[Blobs]:
        return self.item.encoded_images(column)


@dataclass(frozen=True)
class MappedViews(ViewLists):
    """What a user's function returned for a field of views. Lists stay lists of views."""

    mapped: Feature  # The feature of one view after the function.

    @property
    def item(self) -> Feature:
        return self.mapped

    def decode(self, column: Column, context: Context) -> Column:
        are_lists = isinstance(column, list) and all(map(_is_list, column))
        if are_lists and len(set(map(len, column))) == 1:
            column = dict(enumerate(map(list, zip(*column, strict=True))))
        if not _holds_views(column):
            return self.mapped.decode(column, context)
        return {index: self._decode_view(view, context) for index, view in column.items()}

    def _decode_view(self, view: Column, context: Context) -> Column:
        if isinstance(view, list) and view and all(isinstance(row, dict) for row in view):
            # These are the rows of `return_crop`, whose batch is a dict.
            view = {name: [row[name] for row in view] for name in view[0]}
        return self.mapped.decode(view, context)


def as_column(batch: Any, rows: int) -> Column:
    """Converts a list with a batch of `rows` for each view to a column. Other values are kept."""
    is_views = _is_list(batch) and all(
        (isinstance(view, list | dict) or getattr(view, "ndim", 0) >= 4)
        and columns.length(view) == rows
        for view in batch
    )
    return dict(enumerate(batch)) if is_views else batch


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0


def _dicts_as_lists(column: Column) -> Column:
    """Restores the rows of a blend whose sources differ in their number of views."""
    if not isinstance(column, list):
        return column
    return [list(row.values()) if _holds_views(row) else row for row in column]


def _holds_views(column: Column) -> bool:
    return isinstance(column, dict) and 0 in column
