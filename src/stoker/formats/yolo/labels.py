"""The index of YOLO's label files.

Besides the arrays of `formats/annotated.py`, it has the `category` and the `line` of each
annotation, and `ends`, which holds the number of annotations before each file and after the last.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from stoker import _native
from stoker.columns import Blobs, offsets_of, runs
from stoker.errors import DataError
from stoker.formats.annotated import ListWriter
from stoker.runtime import check_stopped
from stoker.storage.cache import progress
from stoker.storage.files import Files
from stoker.storage.index import Index, IndexWriter, MemoryIndex, open_index

_VERSION = 1
_FILES_PER_STEP = 2048
_STEP_BYTES = 8 << 20
_MAX_FILE_BYTES = 64 << 20
# Boxes often reach a little beyond their picture, but a larger number must be in pixels.
_MAX_FRACTION = 1.5
FLAWS = (
    "",
    "has a word that is not a number",
    "does not start with a class number",
    "is not a class with a box of four numbers, or with a polygon. For poses, pass kpt_shape=",
    "is not a class, a box of four numbers and the keypoints of kpt_shape",
    "has coordinates that are not fractions of the picture's size",
)


def index_of(files: Files, shape: tuple[int, int] | None) -> Index | MemoryIndex:
    """Returns the index of label files, whose lines are poses if there is a `kpt_shape`."""
    options = {"shape": shape and list(shape)}
    if not len(files):
        return MemoryIndex(files, _build, options)  # type: ignore[arg-type]
    return open_index("yolo", _VERSION, files, _build, options)


def _build(files: Files, writer: IndexWriter, shape: list[int] | None) -> dict[str, Any]:
    if len(files) and files.sizes.max() > _MAX_FILE_BYTES:
        label = files.label(int(files.sizes.argmax()))
        raise DataError(f"{label} exceeds the limit of 64 MiB for a label file.")
    outlines, points = ListWriter(writer, "outline"), ListWriter(writer, "points", np.float64)
    numbers = np.arange(len(files))
    steps = numbers // _FILES_PER_STEP + np.cumsum(files.sizes) // _STEP_BYTES
    counts = []
    with progress("Indexing", len(files), " files") as bar:
        for step in np.split(numbers, np.flatnonzero(np.diff(steps)) + 1):
            counts.append(_add(files.read_whole(step), shape, writer, outlines, points))
            bar.update(len(step))
            check_stopped()
    writer.append("ends", offsets_of(np.concatenate(counts)))
    return {"has_polygons": outlines.total > 0}


def _add(
    texts: Blobs,
    shape: list[int] | None,
    writer: IndexWriter,
    outlines: ListWriter,
    points: ListWriter,
) -> Any:
    """Appends the lines of some files, and returns the number of lines in each."""
    values, (counts, lines, lengths, rest_starts, rest_lengths) = _native.parse_labels(texts)
    starts = offsets_of(lengths)[:-1]
    classes, has_words = values[starts], ~np.logical_and.reduceat(np.isfinite(values), starts)
    is_class = (classes >= 0) & (classes < 1 << 31) & (classes == np.floor(classes))
    is_polygon = (lengths >= 7) & (lengths % 2 == 1) & (shape is None)
    has_box = lengths == 5 + (shape[0] * shape[1] if shape else 0)
    is_polygon &= ~has_words
    has_box &= ~has_words

    boxes = np.zeros((len(lines), 4))
    boxes[has_box] = values[starts[has_box, None] + np.arange(1, 5)]
    vertices = values[runs(starts[is_polygon] + 1, lengths[is_polygon] - 1)].reshape(-1, 2)
    firsts = offsets_of(lengths[is_polygon] // 2)[:-1]
    low, high = np.minimum.reduceat(vertices, firsts), np.maximum.reduceat(vertices, firsts)
    boxes[is_polygon] = np.hstack([low / 2 + high / 2, high - low])
    in_pixels = (np.abs(boxes) > _MAX_FRACTION).any(axis=1)
    flaws = np.select(
        [has_words, ~is_class, ~(has_box | is_polygon), in_pixels], [1, 2, 4 if shape else 3, 5]
    )
    writer.append("bbox", boxes.reshape(-1))
    writer.append("flaw", flaws.astype(np.uint8))
    writer.append("category", np.where(is_class, classes, 0).astype(np.int64))
    writer.append("line", lines)

    rest_starts += np.repeat(texts.starts, counts)
    rest_lengths *= is_polygon
    outlines.append(texts.data[runs(rest_starts, rest_lengths)], rest_lengths)
    count, width = shape or (0, 3)
    stored = values[starts[has_box, None] + np.arange(5, 5 + count * width)].reshape(-1, width)
    if width == 2:  # A point that is not labelled has a negative coordinate.
        stored = np.column_stack([stored, (stored >= 0).all(axis=1)])
    points.append(stored.reshape(-1), 3 * count * has_box)
    return counts
