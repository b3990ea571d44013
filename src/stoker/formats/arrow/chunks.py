"""Gathers rows from many Arrow arrays into a column, in any order and with a single copy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker import _native, columns, memory
from stoker.columns import Blobs, Bytes, Column, Ints, Ragged, nullable, offsets_of, runs
from stoker.formats.arrow.extensions import number_dtype

types = pa.types
_EMPTY: Bytes = np.empty(0, np.uint8)
_BOOL, _BYTE = np.dtype(bool), np.dtype(np.uint8)
_CODES = "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"
# The dtype of each type of number, by the type's `id`.
_NUMBERS = {pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, _CODES)}


@dataclass(slots=True, eq=False)
class Chunk:
    """NumPy views of an Arrow array's buffers, validated so that any row can be gathered safely.

    `data` holds the bytes of items of `dtype`. Depending on `form`, the items are the values
    themselves, offsets into `inner[0]` ("bytes" and "lists"), or indices into it ("indices").
    """

    form: Literal["values", "bytes", "lists", "indices", "struct", "objects"]
    data: Bytes = field(default_factory=lambda: _EMPTY)
    dtype: np.dtype[Any] = _BYTE
    # Child chunks: a dict of them for "struct", and Python values instead for "objects".
    inner: Any = ()
    valid: Bytes | None = None  # One byte for each row, or None if no row is null.

    def buffers(self) -> Iterator[Bytes]:
        yield self.data
        if self.valid is not None:
            yield self.valid
        if self.form != "objects":
            for inner in self.inner.values() if self.form == "struct" else self.inner:
                yield from inner.buffers()


class RowRuns(NamedTuple):
    """Runs of rows to gather.

    Run `i` is `counts[i]` rows of chunk `which[i]`, from row `starts[i]` on. If `counts` is None,
    each run is one row.
    """

    which: Ints
    starts: Ints
    counts: Ints | None = None

    def as_single_rows(self) -> RowRuns:
        if self.counts is None:
            return self
        return RowRuns(np.repeat(self.which, self.counts), runs(self.starts, self.counts))


def to_column(array: Any) -> Column:
    """Copies a whole pyarrow `Array` or `ChunkedArray` into an encoded column."""
    arrays = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
    arrays = arrays or [pa.nulls(0, array.type)]
    which = np.arange(len(arrays))
    counts = np.array([len(part) for part in arrays], np.int64)
    return gather([chunk_of(part) for part in arrays], RowRuns(which, which * 0, counts))


def is_text(type: Any) -> bool:
    return types.is_string(type) or types.is_large_string(type) or types.is_string_view(type)


def is_bytes(type: Any) -> bool:
    checks = (
        types.is_binary,
        types.is_large_binary,
        types.is_binary_view,
        types.is_fixed_size_binary,
    )
    return any(check(type) for check in checks)


def is_list(type: Any) -> bool:
    return types.is_nested(type) and not (types.is_struct(type) or types.is_union(type))


def has_objects(type: Any) -> bool:
    """Returns whether a type has values, such as unions, that a `Chunk` holds as Python objects."""
    type = getattr(type, "storage_type", type)
    if types.is_dictionary(type):
        return has_objects(type.value_type)
    if types.is_union(type) or types.is_interval(type):
        return True
    inner = [has_objects(type.field(i).type) for i in range(type.num_fields)]
    return any(inner) if inner else types.is_struct(type)


def numpy_dtype(type: Any) -> np.dtype[Any] | None:
    """Returns the dtype that holds an Arrow type's values without loss, or None."""
    if (dtype := _NUMBERS.get(type.id)) is not None:
        return dtype
    if types.is_boolean(type):
        return _BOOL
    if types.is_date(type):
        return np.dtype("M8[D]" if types.is_date32(type) else "M8[ms]")
    if types.is_timestamp(type):
        return np.dtype(f"M8[{type.unit}]")
    if types.is_time(type) or types.is_duration(type):
        return np.dtype(f"m8[{type.unit}]")
    return None


def chunk_of(array: Any, field: Any = None) -> Chunk:
    """Wraps an Arrow array. Raises `ValueError` if offsets or indices are out of bounds.

    `field` is the array's field, whose metadata describes any extension type.
    """
    dtype = _NUMBERS.get(array.type.id)
    if dtype is not None and not array.null_count and not (field is not None and field.metadata):
        return _chunk("values", _items(array, dtype, len(array)))  # Wide tables have thousands.
    if field is None and isinstance(array.type, pa.BaseExtensionType):
        field = pa.field("", array.type)
    array = _simplified(array)
    if field is None or (dtype := number_dtype(field)) is None:
        chunk = _values_chunk(array)
    else:
        stored = _items(array, np.int8 if dtype == _BOOL else dtype, len(array))
        chunk = _chunk("values", stored.astype(dtype, copy=False))
    if array.null_count:
        bits = array.buffers()[0]
        chunk.valid = np.zeros(len(array), np.uint8) if bits is None else _bits(bits, array)
    return chunk


def _simplified(array: Any) -> Any:
    """Converts an array to one of the few layouts that `Chunk` supports."""
    type = array.type
    if isinstance(type, pa.FixedShapeTensorType) and type.permutation:
        # Reorder the items of each tensor from the stored order of its axes to the logical one.
        item_numbers = np.arange(type.storage_type.list_size).reshape(type.shape)
        row_starts = (np.arange(len(array)) + array.offset) * item_numbers.size
        indices = (row_starts[:, None] + item_numbers.transpose(type.permutation).ravel()).ravel()
        values = array.storage.values.take(indices)
        return pa.FixedSizeListArray.from_arrays(values, item_numbers.size, mask=array.is_null())
    if isinstance(type, pa.BaseExtensionType):
        return _simplified(array.storage)
    if types.is_decimal(type):
        return array.cast(pa.large_string())
    if types.is_string_view(type) or types.is_binary_view(type):
        array.validate(full=True)
        return array.cast(pa.large_binary())
    plain = without_views(array)
    return array if plain is array else _simplified(plain)


def without_views(array: Any) -> Any:
    """Converts list views to lists and decodes run-end encoding. Returns other arrays unchanged."""
    type = array.type
    if types.is_list_view(type) or types.is_large_list_view(type):
        array.validate(full=True)
        offsets = offsets_of(array.value_lengths().fill_null(0).to_numpy())
        return pa.LargeListArray.from_arrays(offsets, array.flatten(), mask=array.is_null())
    if types.is_run_end_encoded(type):
        import pyarrow.compute

        # As a field of a null struct, the array has a null bitmap, which its type does not allow.
        children = [array.run_ends, array.values]
        array = pa.Array.from_buffers(type, len(array), [None], 0, array.offset, children)
        array.validate(full=True)
        return pyarrow.compute.run_end_decode(array)
    return array


def _values_chunk(array: Any) -> Chunk:
    type, count = array.type, len(array)
    if (dtype := numpy_dtype(type)) is not None:
        if dtype == _BOOL:
            return Chunk("values", _bits(array.buffers()[1], array), dtype)
        values = _items(array, dtype if dtype.kind not in "mM" else f"i{type.byte_width}", count)
        return _chunk("values", values.astype(dtype, copy=False))
    if is_text(type) or is_bytes(type):
        buffer = array.buffers()[-1]
        data = _EMPTY if buffer is None else np.frombuffer(buffer, np.uint8)
        return _chunk("bytes", _offsets(array, len(data)), Chunk("values", data))
    if is_list(type):
        items = chunk_of(array.values, type.field(0))
        return _chunk("lists", _offsets(array, len(array.values)), items)
    if types.is_dictionary(type):
        indices = _items(array, numpy_dtype(type.index_type), count)
        used = indices[_bits(array.buffers()[0], array).view(bool)] if array.null_count else indices
        if len(used) and not 0 <= used.min() <= used.max() < len(array.dictionary):
            raise ValueError("an index lies outside its dictionary")
        return _chunk("indices", indices, chunk_of(array.dictionary))
    if types.is_struct(type) and type.num_fields:
        parts = {part.name: chunk_of(array.field(i), part) for i, part in enumerate(type)}
        return Chunk("struct", inner=parts)
    if types.is_null(type):
        return Chunk("objects")
    array.validate(full=True)
    return Chunk("objects", inner=array.to_pylist())


def _chunk(form: Any, items: NDArray[Any], *inner: Chunk) -> Chunk:
    return Chunk(form, items.view(np.uint8), items.dtype, inner)


def _items(array: Any, dtype: Any, count: int) -> NDArray[Any]:
    """Returns the array's second buffer, which holds its values, offsets or indices."""
    if not len(array):
        return np.zeros(count, dtype)
    return np.frombuffer(array.buffers()[1], dtype, count, array.offset * np.dtype(dtype).itemsize)


def _bits(buffer: Any, array: Any) -> Bytes:
    """Unpacks a bitmap of the array into one byte for each row."""
    if not len(array):
        return _EMPTY
    first_byte, skipped_bits = divmod(array.offset, 8)
    packed = np.frombuffer(buffer, np.uint8, (skipped_bits + len(array) + 7) // 8, first_byte)
    return np.unpackbits(packed, bitorder="little")[skipped_bits : skipped_bits + len(array)]


def _offsets(array: Any, limit: int) -> NDArray[Any]:
    """Returns the bounds of each row's items, which must be in order and within `limit`."""
    type, count = array.type, len(array) + 1
    if types.is_fixed_size_list(type) or types.is_fixed_size_binary(type):
        width = type.list_size if types.is_fixed_size_list(type) else type.byte_width
        offsets = (np.arange(count) + array.offset) * width
    else:
        is_large = types.is_large_list(type) or type in (pa.large_string(), pa.large_binary())
        offsets = _items(array, np.int64 if is_large else np.int32, count)
    if offsets[0] < 0 or offsets[-1] > limit or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("the offsets of its values are out of order")
    return offsets


def gather(chunks: Sequence[Chunk], row_runs: RowRuns) -> Column:
    """Copies rows of chunks that all have one Arrow type into an encoded column."""
    if not [chunk for chunk in chunks if chunk.valid is not None]:
        return _gather_valid(chunks, row_runs)
    masks = [chunk.valid for chunk in chunks]
    which, rows, _ = row_runs.as_single_rows()
    has_mask = np.array([mask is not None for mask in masks])[which]
    valid = np.ones(len(rows), bool)
    parts = [_EMPTY if mask is None else mask for mask in masks]
    valid[has_mask] = _copy(parts, RowRuns(which[has_mask], rows[has_mask]), _BOOL)
    if valid.all():
        return _gather_valid(chunks, row_runs)
    return nullable(_gather_valid(chunks, RowRuns(which[valid], rows[valid])), valid)


def _gather_valid(chunks: Sequence[Chunk], row_runs: RowRuns) -> Column:
    """Gathers rows that are known not to be null."""
    first = chunks[0]
    if first.form == "struct":
        return {
            name: gather([chunk.inner[name] for chunk in chunks], row_runs) for name in first.inner
        }
    parts = [chunk.data for chunk in chunks]
    if first.form == "values":
        return _copy(parts, row_runs, first.dtype)
    which, rows, _ = row_runs = row_runs.as_single_rows()
    if first.form == "objects":
        return [chunks[i].inner[row] for i, row in zip(which.tolist(), rows.tolist(), strict=True)]
    inner = [chunk.inner[0] for chunk in chunks]
    if first.form == "indices":
        return gather(inner, RowRuns(which, _copy(parts, row_runs, first.dtype).astype(np.int64)))
    starts, lengths = _spans(chunks, row_runs)
    values, offsets = gather(inner, RowRuns(which, starts, lengths)), offsets_of(lengths)
    return (
        Ragged(values, offsets) if first.form == "lists" else Blobs(values, offsets[:-1], lengths)
    )


def interleave(parts: Sequence[Column], positions: Sequence[Ints]) -> Column:
    """Merges columns of one type, so that the rows of `parts[i]` end up at `positions[i]`."""
    return columns.take(columns.concat(parts), np.argsort(np.concatenate(positions)))


def chunk_like(model: Chunk, column: Column) -> Chunk | None:
    """Wraps a gathered column so that it can be gathered together with `model`, if it can be."""
    match column, model.form:
        case np.ndarray(), "values":
            return _chunk("values", column)
        case Blobs(), "bytes" if len(column.data) <= np.iinfo(model.dtype).max:
            offsets = offsets_of(column.lengths).astype(model.dtype)
            return _chunk("bytes", offsets, Chunk("values", column.data))
        case Ragged(), "lists" if column.offsets[-1] <= np.iinfo(model.dtype).max:
            items = chunk_like(model.inner[0], column.values)
            return items and _chunk("lists", column.offsets.astype(model.dtype), items)
        case dict(), "struct":
            parts = {name: chunk_like(model.inner[name], part) for name, part in column.items()}
            return Chunk("struct", inner=parts) if all(parts.values()) else None
    return None


def _spans(chunks: Sequence[Chunk], row_runs: RowRuns) -> tuple[Ints, Ints]:
    """Returns the start and length of each row of lists or bytes within the inner values."""
    offset_pairs = RowRuns(row_runs.which, row_runs.starts, np.full(len(row_runs.which), 2))
    bounds = _copy([chunk.data for chunk in chunks], offset_pairs, chunks[0].dtype)
    starts = bounds[::2].astype(np.int64)
    return starts, bounds[1::2] - starts


def _copy(parts: list[Bytes], row_runs: RowRuns, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Copies runs of items of `dtype` from the buffers in `parts` into one new array."""
    out = memory.empty(
        (len(row_runs.which) if row_runs.counts is None else row_runs.counts.sum(),), dtype
    )
    _native.gather(parts, *row_runs, dtype.itemsize, out.view(np.uint8))
    return out
