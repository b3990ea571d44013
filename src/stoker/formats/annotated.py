"""The field `objects` that COCO and YOLO datasets share, and the arrays of its index.

Each of these arrays has an item for each annotation, in the order of the files:

- `bbox`, with four numbers for each;
- `flaw`, which is 0, or else the place of the annotation's fault in the format's list of them;
- `outline` and `points`, which are lists, with their ends in `outline_ends` and `points_ends`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Blobs, Column, Ints, Ragged, offsets_of, runs
from stoker.errors import OptionError, check_choice
from stoker.features import nested
from stoker.features.base import Feature
from stoker.features.follow import Boxes, Keypoints, Mask
from stoker.features.follow.base import Declared
from stoker.storage.index import Index, IndexWriter, MemoryIndex

FlipPairs = Sequence[Sequence[int]] | None


class ListWriter:
    """Appends lists of items to the arrays `name` and `name_ends` of an index."""

    def __init__(self, writer: IndexWriter, name: str, dtype: Any = np.uint8) -> None:
        self._writer, self._name, self.total = writer, name, 0
        writer.append(name, np.empty(0, dtype))
        writer.append(f"{name}_ends", np.zeros(1, np.int64))

    def append(self, items: NDArray[Any], lengths: Ints) -> None:
        self._writer.append(self._name, items)
        self._writer.append(f"{self._name}_ends", self.total + np.cumsum(lengths))
        self.total += len(items)


def read_lists(index: Index | MemoryIndex, name: str, numbers: Ints) -> Ragged:
    """Reads some of the lists that a `ListWriter` wrote."""
    starts, ends = index.take(f"{name}_ends", numbers + np.c_[[0, 1]])
    return Ragged(index.take(name, runs(starts, ends - starts)), offsets_of(ends - starts))


def read_texts(index: Index | MemoryIndex, name: str, numbers: Ints) -> Blobs:
    lists = read_lists(index, name, numbers)
    return Blobs.packed(lists.values, lists.offsets)


def check_options(frame: Any, masks: Any, classes: Any) -> None:
    check_choice("frame", frame, [None, "upright", "stored"])
    check_choice("masks", masks, [None, True, False])
    if isinstance(classes, str | set):
        raise OptionError(f"classes is a list of names in order, not {classes!r}.")


@dataclass(frozen=True)
class Geometry:
    """The boxes, masks and keypoints that a dataset's objects have."""

    declared: (
        Declared  # Without a `box_format` there are no boxes, and without a `count` no points.
    )
    has_masks: bool

    @classmethod
    def of(cls, declared: Declared, has_masks: bool, flip_pairs: FlipPairs) -> Geometry:
        if flip_pairs is not None and declared.count:
            checked = Keypoints("image", flip_pairs=flip_pairs, count=declared.count).flip_pairs
            declared = replace(declared, flip_pairs=tuple(map(tuple, checked)))
        return cls(declared, has_masks)

    def feature(self, labels: Mapping[str, Feature]) -> Feature:
        """Returns the feature of `objects`, in which each of `labels` is a list too."""
        declared, stored = self.declared, nested.Sequence(self.declared)
        fields: dict[str, Feature] = {}
        if declared.box_format:
            boxes = Boxes("image", declared.box_format, normalized=declared.normalized, min_size=0)
            fields["bbox"] = boxes.reading(stored)
        fields |= {name: nested.Sequence(feature) for name, feature in labels.items()}
        if self.has_masks:
            fields["mask"] = Mask("image").reading(stored)
        if declared.count:
            keypoints = Keypoints("image", normalized=declared.normalized).reading(stored)
            lacks_pairs = declared.flip_pairs is None and declared.count > 1
            fields["keypoints"] = keypoints.with_attributes(lacks_pairs=lacks_pairs)
        return nested.Struct(fields, records=True)

    def read(self, index: Index | MemoryIndex, numbers: Ints) -> dict[str, Column]:
        """Reads these annotations. Points that an object lacks are zeros."""
        items: dict[str, Column] = {}
        if self.declared.box_format:
            items["bbox"] = index.take("bbox", 4 * numbers[:, None] + np.arange(4))
        if self.has_masks:
            items["mask"] = read_texts(index, "outline", numbers)
        if count := self.declared.count:
            stored = read_lists(index, "points", numbers)
            points = np.zeros((len(numbers), 3 * count))
            points[np.arange(3 * count) < stored.lengths[:, None]] = stored.values
            items["keypoints"] = points.reshape(-1, count, 3)
        return items


def first_flaws(flaws: NDArray[Any], offsets: Ints) -> list[tuple[int, int]]:
    """Returns each row that has a flawed annotation, with the place of its first one in `flaws`."""
    if not len(places := np.flatnonzero(flaws)):
        return []
    rows, firsts = np.unique(np.searchsorted(offsets, places, "right") - 1, return_index=True)
    return list(zip(rows.tolist(), places[firsts].tolist(), strict=True))
