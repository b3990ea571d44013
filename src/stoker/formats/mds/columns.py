"""Maps each MDS encoding to a feature, and to the column that the feature decodes."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stoker.columns import Blobs, Column, Ints, Ragged, offsets_of, runs
from stoker.features import nested
from stoker.features.base import Feature, Raw
from stoker.features.mds import DTYPES, NumberText, PillowPixels, ShapedArray, read_fixed
from stoker.features.serialized import Serialized
from stoker.features.text import Json, Text
from stoker.features.values import Value

_ARRAY = re.compile(
    rf"ndarray(?::({'|'.join(DTYPES.values())})?(?::(\d{{1,10}}(?:,\d{{1,10}})*))?)?"
)


class Encoding(NamedTuple):
    """How one column is stored."""

    feature: Feature
    size: int = 0  # The bytes of each value, or 0 if each sample states them.
    # For a list of images, the offset in each value of the number of images.
    count_offset: int | None = None

    def column(self, values: Blobs, reject: Callable[[int, str], None]) -> Column:
        """Converts stored values to a column. Those of bad samples are empty."""
        if self.count_offset is not None:
            return _split_lists(values, self.count_offset, reject)
        if self.size and isinstance(feature := self.feature, Value):
            numbers = read_fixed(values, 0, self.size).view(feature.dtype)
            return numbers.reshape(len(values), *feature.shape)
        return values


def parse_encoding(name: str, image: Feature, allow_pickle: bool) -> Encoding | None:
    """Returns the encoding of this name, or None if it is unknown."""
    if (dtype := "int64" if name == "int" else name) in DTYPES.values():
        return Encoding(Value(dtype), np.dtype(dtype).itemsize)
    if match := _ARRAY.fullmatch(name.replace(" ", "")):
        if not match[2]:
            return Encoding(ShapedArray(match[1]))
        shape = tuple(map(int, match[2].split(",")))
        size = math.prod(shape) * np.dtype(match[1]).itemsize
        return Encoding(Value(match[1], shape), size) if match[1] and 0 < size < 1 << 32 else None
    images = {"jpeg": image, "png": image, "pil": PillowPixels(image)}
    if name in ("jpeg_array", "jpegarray"):
        return Encoding(nested.Sequence(image), count_offset=0)
    if (match := re.fullmatch(r"list\[(\w+)]", name)) and match[1] in images:
        return Encoding(nested.Sequence(images[match[1]]), count_offset=4)
    features: dict[str, Feature] = {
        **images,
        "bytes": Raw(),
        "str": Text(),
        "json": Json(),
        "pkl": Serialized("pickle") if allow_pickle else Raw(),
        "str_int": NumberText(integer=True),
        "str_float": Value("float64"),
        "str_decimal": NumberText(integer=False),
    }
    return Encoding(features[name]) if name in features else None


def read_uint32(values: Blobs, offset: int, count: int = 1) -> Ints:
    """Returns `count` numbers from this offset of each value. They are 0 if it is too short."""
    return read_fixed(values, offset, 4 * count).view("<u4").astype(np.int64)


def _split_lists(values: Blobs, count_offset: int, reject: Callable[[int, str], None]) -> Ragged:
    """Splits values that hold a count, the size of each item, and then the items."""
    counts = read_uint32(values, count_offset)[:, 0]
    head_sizes = count_offset + 4 + 4 * counts
    counts *= head_sizes <= values.lengths
    entries = (values.starts + count_offset + 4).repeat(counts) + 4 * runs(counts * 0, counts)
    sizes = read_uint32(Blobs(values.data, entries, np.full_like(entries, 4)), 0)[:, 0]
    before = offsets_of(sizes)
    totals = before[offsets_of(counts)]
    valid = head_sizes + np.diff(totals) == values.lengths
    for index in np.flatnonzero(~valid).tolist():
        reject(index, "the sizes of its images do not add up. Copy the shard again")
    starts = (values.starts + head_sizes - totals[:-1]).repeat(counts) + before[:-1]
    kept = valid.repeat(counts)
    return Ragged(Blobs(values.data, starts[kept], sizes[kept]), offsets_of(counts * valid))
