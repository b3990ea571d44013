"""Tables in memory: pyarrow tables, Hugging Face datasets, data frames and dicts of arrays."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker import _native, columns
from stoker.columns import Blobs, Column, Ints, Nullable, Ragged, offsets_of
from stoker.errors import OptionError
from stoker.formats.arrow.chunks import chunk_of
from stoker.formats.arrow.extensions import (
    FIXED_TENSOR,
    NUMPY,
    VARIABLE_TENSOR,
    has_extensions,
    with_extension,
)
from stoker.formats.arrow.saved import choose_splits
from stoker.formats.arrow.schema import check_names, features_of
from stoker.formats.arrow.source import ArrowBlocks, ArrowSource, part_of
from stoker.formats.base import Reading
from stoker.formats.resident import Missing
from stoker.runtime import INLINE
from stoker.storage.files import digest

_SAMPLED_ROWS = 64


def open_table(table: Any, split: str | None = None) -> TableSource:
    if _is_instance(table, "datasets", "DatasetDict"):
        parts = [table[name] for name in choose_splits(list(table), split, "The DatasetDict")]
        table = sys.modules["datasets"].concatenate_datasets(parts) if parts[1:] else parts[0]
    elif split is not None:
        raise OptionError(f"A {type(table).__name__} has no splits. Leave out split=.")
    if _is_instance(table, "datasets", "Dataset"):
        if table.format["type"] == "custom":
            raise OptionError(
                "This dataset has a transform, which Stoker does not apply. Open "
                "dataset.with_format(None), and pass the function to Stoker's map."
            )
        indices = (
            None if table._indices is None else table._indices.column(0).to_numpy().astype(np.int64)
        )
        return TableSource(table.data, table.features.to_dict(), indices)
    try:
        return TableSource(_to_arrow(table))
    except (pa.ArrowException, OverflowError) as error:
        raise OptionError(
            f"This {type(table).__name__} cannot be read as a table: {error}."
        ) from None


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Checks `isinstance(value, module.name)` without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _to_arrow(table: Any) -> Any:
    if _is_instance(table, "pandas", "DataFrame"):
        index_names = [name for name in table.index.names if name is not None]
        frame = table.reset_index(index_names) if index_names else table
        return _from_columns(frame.items())
    if isinstance(table, Mapping):
        return _from_columns(table.items())
    if isinstance(table, list):
        return _from_rows(table)
    if hasattr(table, "__arrow_c_stream__"):
        return table if isinstance(table, pa.Table) else pa.table(table)
    raise OptionError(
        f"A {type(table).__name__} has no random access. Open its files, or load it into memory."
    )


def _from_rows(rows: list[Any]) -> Any:
    try:
        return pa.Table.from_struct_array(pa.array(rows))
    except pa.ArrowException:
        # pyarrow cannot convert tensors or multi-dimensional arrays.
        if not rows or not all(isinstance(row, Mapping) for row in rows):
            raise
    names = dict.fromkeys(chain.from_iterable(rows))
    return _from_columns((name, [row.get(name) for row in rows]) for name in names)


def _from_columns(named_columns: Iterable[tuple[Any, Any]]) -> Any:
    converted = [_column(str(name), values) for name, values in named_columns]
    return pa.table([array for _, array in converted], pa.schema([field for field, _ in converted]))


def _column(name: str, values: Any) -> tuple[Any, Any]:
    """Converts one column to an Arrow field and array."""
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise OptionError(f"The column {name!r} must hold one value a row, not {values!r}.")
    if getattr(values, "ndim", 1) == 1 and isinstance(next(iter(values), None), os.PathLike):
        values = [os.fspath(value) if isinstance(value, os.PathLike) else value for value in values]
    if isinstance(values, list) and values and hasattr(values[0], "shape"):
        values = columns.collate([_numpy(value) for value in values])
    values = _numpy(values)
    try:
        if isinstance(values, np.ndarray) and values.dtype != object:
            return _from_numpy(name, values)
        if _needs_array_conversion(values):
            return _from_arrays(name, list(values))
        if isinstance(values, np.ndarray):
            return _from_numpy(name, values)
        array = pa.array(values)
        return pa.field(name, array.type), array
    except (pa.ArrowException, OverflowError) as error:
        raise OptionError(f"The column {name!r} has no Arrow type: {error}.") from None


def _has_no_arrow_type(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith((*columns.ML_DTYPES, "complex"))


def _from_numpy(name: str, values: NDArray[Any]) -> tuple[Any, Any]:
    native_dtype = values.dtype if values.dtype.isnative else values.dtype.newbyteorder("=")
    values = values.astype(native_dtype, order="C", copy=False)
    flat, shape = values.reshape(-1), values.shape[1:]
    if _has_no_arrow_type(native_dtype) and not np.ma.isMaskedArray(values):
        buffers = [None, pa.py_buffer(flat.view(np.uint8))]
        items = pa.Array.from_buffers(pa.binary(native_dtype.itemsize), len(flat), buffers)
        item_field = with_extension(pa.field(name, items.type), NUMPY, native_dtype.name)
    else:
        items = pa.array(flat)  # A masked array gives nulls.
        item_field = pa.field(name, items.type)
    if not shape:
        return item_field, items
    type = pa.list_(item_field, math.prod(shape))
    field = with_extension(pa.field(name, type), FIXED_TENSOR, json.dumps({"shape": shape}))
    return field, pa.Array.from_buffers(type, len(values), [None], children=[items])


def _needs_array_conversion(values: Any) -> bool:
    """Returns whether these are arrays of one dtype that pyarrow cannot convert to lists."""
    first = next(iter(values), None) if getattr(values, "ndim", 1) == 1 else None
    if not isinstance(first, np.ndarray) or not (first.ndim > 1 or _has_no_arrow_type(first.dtype)):
        return False
    return all(isinstance(row, np.ndarray) and row.dtype == first.dtype for row in values)


def _from_arrays(name: str, arrays: list[NDArray[Any]]) -> tuple[Any, Any]:
    """Converts one array per row to a column of lists, or of tensors whose shapes vary."""
    item_field, items = _from_numpy("item", np.concatenate([row.reshape(-1) for row in arrays]))
    offsets = offsets_of([row.size for row in arrays])
    data = pa.LargeListArray.from_arrays(offsets, items, pa.large_list(item_field))
    if all(row.ndim == 1 for row in arrays):
        return pa.field(name, data.type), data
    shapes = pa.array([row.shape for row in arrays], pa.list_(pa.int64()))
    array = pa.StructArray.from_arrays([data, shapes], ["data", "shape"])
    return with_extension(pa.field(name, array.type), VARIABLE_TENSOR), array


def _numpy(values: Any) -> Any:
    """Converts tensors and numeric series to arrays, so that NaN does not become null."""
    if columns.is_tensor(values):
        return columns.to_numpy(values)
    dtype = getattr(values, "dtype", None)
    is_numeric = isinstance(dtype, np.dtype) and dtype.kind in "biufc"
    return (
        np.asarray(values)
        if is_numeric and not np.ma.isMaskedArray(values) and np.ndim(values)
        else values
    )


class TableSource(ArrowSource):
    """The rows of a table in memory.

    `table` is a pyarrow table, or Hugging Face's wrapper of one, which pickles memory-mapped files
    by name. `indices` maps each row to a row of the table, after a `select` or a `shuffle`.
    """

    def __init__(
        self, table: Any, declared: Mapping[str, Any] | None = None, indices: Ints | None = None
    ) -> None:
        check_names(table.schema, "The table")
        self._arguments = table, declared, indices
        self.schema, self._indices = table.schema, indices
        self.features = features_of(self.schema, declared)
        self._batches = table.to_batches()
        self.starts = offsets_of([len(batch) for batch in self._batches])

    def __reduce__(self) -> tuple[Any, ...]:
        table = self._arguments[0]
        if not isinstance(table, pa.Table) or not has_extensions(self.schema):
            return TableSource, self._arguments
        # Pickling the table would lose the metadata of extension types inside lists.
        with pa.ipc.new_stream(stream := pa.BufferOutputStream(), self.schema) as writer:
            writer.write_table(table)
        return _from_stream, (stream.getvalue(),)

    def __len__(self) -> int:
        return super().__len__() if self._indices is None else len(self._indices)

    def open_blocks(self, fields: Sequence[str]) -> ArrowBlocks:
        return _Batches(self, fields)

    def identity(self) -> Any:
        rows = np.linspace(0, len(self) - 1, min(len(self), _SAMPLED_ROWS)).astype(np.int64)
        sampled = self.stored(rows, self.schema.names, Reading(lambda *_, **__: None, INLINE))
        index_bytes = b"" if self._indices is None else self._indices.astype("<i8").tobytes()
        return [len(self), digest(index_bytes, *_column_bytes(sampled))]


class _Batches(ArrowBlocks):
    """Each record batch of a table is a block, which is kept once it has been used."""

    def __init__(self, source: TableSource, fields: Sequence[str]) -> None:
        super().__init__(source.schema, source.starts, fields)
        self._batches, self.row_numbers = source._batches, source._indices
        self._blocks: dict[int, _native.Block] = {}

    def load(self, block: Missing, wait: bool) -> _native.Block:
        batch = self._batches[block.number]
        chunks = [chunk_of(batch[field.name], field) for field in self.schema_fields]
        return self._blocks.setdefault(block.number, _native.Block([part_of(0, chunks)]))


def _from_stream(stream: Any) -> TableSource:
    return TableSource(pa.ipc.open_stream(stream).read_all())


def _column_bytes(column: Column) -> Iterator[bytes]:
    """Yields the bytes of a column, for hashing."""
    match column:
        case dict():
            for name, inner in column.items():
                yield name.encode()
                yield from _column_bytes(inner)
        case Ragged() | Nullable():
            yield (column.offsets if isinstance(column, Ragged) else column.valid).tobytes()
            yield from _column_bytes(column.values)
        case Blobs():
            yield from column
        case _:
            yield column.tobytes() if isinstance(column, np.ndarray) else repr(column).encode()
