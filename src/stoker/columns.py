"""The shapes that a column of values takes on its way from a file to a batch.

A column is one of:

- a NumPy array (or a device tensor) whose first axis runs over the values;
- `Blobs`, byte strings in one buffer;
- `Ragged`, lists cut from one inner column;
- `Nullable`, a column with gaps;
- a dict of columns of equal length;
- a list of Python objects.

All of them can be cut and joined without knowing what they hold.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker.errors import OptionError

Column: TypeAlias = Any
Ints: TypeAlias = NDArray[np.int64]
Bytes: TypeAlias = NDArray[np.uint8]
Selection: TypeAlias = Ints | slice

ML_DTYPES = ("bfloat16", "float8_")  # How the names of the floats that NumPy lacks start.


def offsets_of(lengths: Any) -> Ints:
    """Where each of consecutive pieces starts, followed by where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def runs(starts: Ints, lengths: Ints) -> Ints:
    """The ranges `start ... start + length - 1`, one after another."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def groups(labels: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct label, in rising order, with the places where it stands."""
    order = np.argsort(labels, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if len(places):
            yield int(labels[places[0]]), places


@dataclass(frozen=True, slots=True, eq=False)
class Blobs:
    """Byte strings that lie anywhere in one buffer, so that choosing among them copies nothing.

    All three arrays are contiguous, as the native kernels require.
    """

    data: Bytes
    starts: Ints
    lengths: Ints

    @classmethod
    def packed(cls, data: Bytes, offsets: Ints) -> Blobs:
        return cls(data, offsets[:-1], np.diff(offsets))

    @classmethod
    def of(cls, values: Blobs | Iterable[bytes | str]) -> Blobs:
        if isinstance(values, Blobs):
            return values
        items = [value.encode() if isinstance(value, str) else value for value in values]
        with suppress(TypeError):
            data, offsets = b"".join(items), offsets_of([len(item) for item in items])
            # Arrays join too, but their length counts bytes only if they are flat bytes.
            if len(data) == offsets[-1] and not isinstance(values, dict):
                return cls.packed(np.frombuffer(data, np.uint8), offsets)
        raise OptionError(
            "This feature decodes bytes or text, but the field does not hold bytes. If map has "
            "seen it, it is decoded already: call decode before map."
        )

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> bytes:
        return self.view(index).tobytes()

    def __iter__(self) -> Iterator[bytes]:
        data = self.data.data
        for start, length in zip(self.starts.tolist(), self.lengths.tolist(), strict=True):
            yield data[start : start + length].tobytes()

    def view(self, index: int) -> Bytes:
        start = self.starts[index]
        return self.data[start : start + self.lengths[index]]


@dataclass(frozen=True, slots=True, eq=False)
class Ragged:
    """List i holds `values[offsets[i] : offsets[i + 1]]`. The offsets span all of `values`."""

    values: Column
    offsets: Ints

    @classmethod
    def of(cls, column: Column) -> Ragged:
        """Any column of lists in this form."""
        if isinstance(column, Ragged):
            return column
        if isinstance(column, np.ndarray):
            count, width, *rest = column.shape
            return cls(column.reshape(count * width, *rest), np.arange(count + 1) * width)
        items = [item if hasattr(item, "shape") else collate(list(item)) for item in column]
        filled = [item for item in items if len(item)] or items[:1]
        return cls(concat(filled), offsets_of([len(item) for item in items]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)


@dataclass(frozen=True, slots=True, eq=False)
class Nullable:
    """`values` holds only the values that are present, in order; `valid` says where they stand."""

    values: Column
    valid: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.valid)


def with_nulls(present: Column, valid: NDArray[np.bool_]) -> Column:
    """A column with gaps where `valid` is false; the plain column if there are none."""
    return present if valid.all() else Nullable(present, valid)


def nullable(present: Column, valid: NDArray[np.bool_]) -> Nullable:
    """A column with gaps where `valid` is false, and where the `present` values have their own."""
    if not isinstance(present, Nullable):
        return Nullable(present, valid)
    both = valid.copy()
    both[valid] = present.valid
    return Nullable(present.values, both)


def length(column: Column) -> int:
    if isinstance(column, dict):
        return length(next(iter(column.values()))) if column else 0
    return len(column)


def take(column: Column, rows: Selection) -> Column:
    """Some of a column's values. A slice must have no step and no negative bound."""
    match column:
        case np.ndarray():
            return column[rows]
        case Blobs():
            return Blobs(column.data, column.starts[rows], column.lengths[rows])
        case Ragged() if isinstance(rows, slice):
            offsets = column.offsets[rows.start : rows.stop + 1]
            return Ragged(take(column.values, slice(offsets[0], offsets[-1])), offsets - offsets[0])
        case Ragged():
            starts = column.offsets[:-1][rows]
            lengths = column.offsets[1:][rows] - starts
            return Ragged(take(column.values, runs(starts, lengths)), offsets_of(lengths))
        case Nullable():
            valid = column.valid[rows]
            inner = (np.cumsum(column.valid) - 1)[rows][valid]
            return with_nulls(take(column.values, inner), valid)
        case dict():
            return {name: take(inner, rows) for name, inner in column.items()}
        case list() if not isinstance(rows, slice):
            return [column[row] for row in rows.tolist()]
    return column[rows]


def concat(parts: Sequence[Column]) -> Column:
    """Columns end to end. Parts that differ in form, shape or dtype are joined as a list."""
    if len(parts) <= 1:
        return parts[0] if parts else []
    if any(isinstance(part, Nullable) for part in parts):
        full = [
            part if isinstance(part, Nullable) else Nullable(part, np.ones(length(part), bool))
            for part in parts
        ]
        present = [part.values for part in full if part.valid.any()] or [full[0].values]
        return Nullable(concat(present), np.concatenate([part.valid for part in full]))
    first = parts[0]
    if all(type(part) is type(first) for part in parts):
        if isinstance(first, Blobs):
            bases = offsets_of([len(part.data) for part in parts])
            return Blobs(
                np.concatenate([part.data for part in parts]),
                np.concatenate([part.starts + bases[i] for i, part in enumerate(parts)]),
                np.concatenate([part.lengths for part in parts]),
            )
        if isinstance(first, Ragged):
            lengths = np.concatenate([part.lengths for part in parts])
            return Ragged(concat([part.values for part in parts]), offsets_of(lengths))
        if isinstance(first, dict) and all(part.keys() == first.keys() for part in parts):
            return {name: concat([part[name] for part in parts]) for name in first}
        if _agree(parts, from_axis=1):
            return np.concatenate(parts) if isinstance(first, np.ndarray) else _torch().cat(parts)
    return list(chain.from_iterable(map(split, parts)))


def split(column: Column) -> list[Any]:
    """A column as a list with one Python object for each value."""
    match column:
        case list():
            return column
        case Ragged():
            bounds = column.offsets.tolist()
            pieces = (take(column.values, slice(*pair)) for pair in pairwise(bounds))
            return [piece if hasattr(piece, "shape") else split(piece) for piece in pieces]
        case Nullable():
            return scatter(split(column.values), column.valid)
        case dict():
            rows = zip(*map(split, column.values()), strict=True)
            return [dict(zip(column, row, strict=True)) for row in rows]
    return list(column)


def scatter(present: Iterable[Any], valid: NDArray[np.bool_]) -> list[Any]:
    """The `present` values where `valid` is true, and None elsewhere."""
    values = iter(present)
    return [next(values) if flag else None for flag in valid.tolist()]


def collate(values: list[Any]) -> Any:
    """One array if all values are numbers or arrays of one shape and dtype, else the list."""
    if not values or any(type(value) is not type(values[0]) for value in values):
        return values
    first = values[0]
    if isinstance(first, bool | float | np.number | np.bool_):
        return np.array(values)
    if isinstance(first, int):
        fits = min(values) >= -(2**63) and max(values) < 2**63
        return np.array(values, np.int64) if fits else values
    if isinstance(first, np.generic) and (first.dtype.kind in "mM" or is_float(first.dtype)):
        return np.array(values)
    if _agree(values, from_axis=0):
        return np.stack(values) if isinstance(first, np.ndarray) else _torch().stack(values)
    return values


def is_tensor(value: object) -> bool:
    """Whether `value` is a torch tensor, without importing torch."""
    return isinstance(value, getattr(_torch(), "Tensor", ()))


def to_numpy(tensor: Any) -> NDArray[Any]:
    """A torch tensor as an array. bfloat16 and float8 become the types of `ml_dtypes`."""
    name = str(tensor.dtype).removeprefix("torch.")
    if not name.startswith(ML_DTYPES):
        return tensor.numpy(force=True)
    bits = tensor.detach().view(getattr(_torch(), f"int{8 * tensor.element_size()}"))
    return bits.numpy(force=True).view(as_dtype(name))


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """`np.dtype`, which also knows bfloat16 and the float8 types by name."""
    if isinstance(dtype, str) and dtype.startswith(ML_DTYPES):
        import ml_dtypes  # noqa: F401  Importing it registers the names with NumPy.
    return np.dtype(dtype)


def is_float(dtype: np.dtype[Any]) -> bool:
    """NumPy gives most floats of `ml_dtypes` the kind "V"."""
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def nbytes(value: Any) -> int:
    """Roughly the memory that a column or a batch holds."""
    match value:
        case Blobs():
            return value.data.nbytes
        case Ragged() | Nullable():
            return nbytes(value.values) + 8 * len(value)
        case dict():
            return sum(map(nbytes, value.values()))
        case list() | tuple():
            sampled = value[:: len(value) // 8 + 1]
            return sum(map(nbytes, sampled)) * len(value) // max(len(sampled), 1)
        case np.ndarray():
            return value.nbytes
    return value.numel() * value.element_size() if is_tensor(value) else sys.getsizeof(value)


def _torch() -> Any:
    return sys.modules.get("torch")


def _agree(arrays: Sequence[Any], from_axis: int) -> bool:
    """Whether these are arrays that match in dtype, device and shape from an axis on."""
    if not (isinstance(arrays[0], np.ndarray) or is_tensor(arrays[0])):
        return False
    return len({(array.shape[from_axis:], array.dtype, array.device) for array in arrays}) == 1
