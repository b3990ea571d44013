"""NumPy's `.npy` files, as streams of tokens, as shards of samples, or as one sample each."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from stoker.columns import Blobs, Column, Ints, offsets_of
from stoker.errors import DataError, OptionError, check_choice
from stoker.features.base import Feature, Raw
from stoker.features.serialized import Serialized
from stoker.features.text import Text
from stoker.features.values import Value
from stoker.formats.base import Reading, RecordSource, Source, locate_rows
from stoker.formats.folder import FolderSource
from stoker.formats.layout.plan import Layout
from stoker.formats.tokens.flat import DEFAULT_LENGTH, FlatTokens
from stoker.formats.tokens.headers import Arrays, find_arrays
from stoker.formats.tokens.items import read_items
from stoker.storage.compression import expand, plain_name
from stoker.storage.files import Extents, Files

_PARTITION_FOLDER = re.compile(r"[^/]*=[^/]*/")


def open_npy(
    files: Files,
    *,
    layout: Layout,
    explicit: frozenset[str],
    rows: Literal["tokens", "samples", "files"] | None = None,
    dtype: Any = None,
    length: int | None = None,
    classes: Sequence[str] | None = None,
) -> Source:
    check_choice("rows", rows, [None, "tokens", "samples", "files"])
    if rows == "files":
        _check_unused(explicit, {"dtype", "length"}, rows)
        for name in files.each_name():
            if plain_name(name) != name.lower():
                raise OptionError(f'rows="files" cannot read {name}, because it is compressed.')
        return FolderSource(layout, "array", Serialized("npy"), classes)
    arrays = find_arrays(expand(files), dtype)
    is_stream = not arrays.shape and arrays.dtype.kind in "iu"
    if rows == "tokens" or (rows is None and (is_stream or length is not None)):
        _check_unused(explicit, {"classes"}, "tokens")
        return FlatTokens(arrays, DEFAULT_LENGTH if length is None else length)
    folders = {_PARTITION_FOLDER.sub("", name).rpartition("/")[0] for name in files.each_name()}
    if rows is None and len(folders) > 1:
        raise OptionError(
            f'{files.root} has arrays in several folders. Pass rows="files" if each file is one '
            'sample and the folders are classes, or rows="samples" if the files are shards whose '
            "first axis runs over samples."
        )
    _check_unused(explicit, {"classes", "length"}, "samples")
    return ArraySource(arrays)


def _check_unused(explicit: frozenset[str], options: set[str], rows: str) -> None:
    if unused := sorted(explicit & options):
        raise OptionError(f"{unused[0]} does not apply to rows={rows!r}. Leave it out.")


class ArraySource(RecordSource):
    """One row for each entry along the arrays' first axis. A structured array has named fields."""

    def __init__(self, arrays: Arrays) -> None:
        self.files, self._arrays, self._starts = arrays.files, arrays, offsets_of(arrays.counts)
        dtype = arrays.dtype
        dtypes = {name: dtype[name] for name in dtype.names} if dtype.names else {"array": dtype}
        self.features = {name: self._feature(name, stored) for name, stored in dtypes.items()}

    def _feature(self, name: str, stored: np.dtype[Any]) -> Feature:
        dtype, shape = stored.base.newbyteorder("="), self._arrays.shape + stored.shape
        if dtype.kind in "biufcmM":
            return Value(dtype, shape)
        if dtype.kind in "US" and not shape:
            return Text() if dtype.kind == "U" else Raw()
        raise DataError(
            f"{self.files.label(0)}: field {name!r} holds {dtype} of shape {shape}. A field must "
            "hold numbers, times, or one string for each row."
        )

    @property
    def file_starts(self) -> Ints:
        return self._starts

    def __len__(self) -> int:
        return int(self._starts[-1])

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents:
        numbers, places = locate_rows(self._starts, rows)
        size = math.prod(self._arrays.shape) * self._arrays.dtype.itemsize
        starts = self._arrays.offsets[numbers] + places * size
        return Extents(numbers, starts, np.full_like(rows, size))

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        if not fields:
            return {}
        dtype, shape = self._arrays.dtype, self._arrays.shape
        values = read_items(self.files, self.extents(rows, fields), dtype, reading.runtime)
        values = values.reshape(len(rows), *shape)
        columns: dict[str, Column] = {}
        for name in fields:
            column = np.ascontiguousarray(values[name]) if dtype.names else values
            columns[name] = Blobs.of(column.tolist()) if column.dtype.kind in "US" else column
        return columns

    def describe(self, row: int) -> str:
        (number,), (place,) = locate_rows(self._starts, np.array([row]))
        return f"{self.files.label(number)}, row {place}"
