"""The representations of a column of values, from the file to the batch.

A column is one of:

- a NumPy array (or a device tensor) whose first axis runs over the values;
- `Blobs`, byte strings in one buffer;
- `Ragged`, lists whose items are stored in one inner column;
- `Nullable`, a column with nulls;
- a dict of columns of equal length;
- a list of Python objects, such as `UnreadFile`s.

The functions here slice and concatenate any of them, without knowing what the values mean.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker.errors import OptionError

Column: TypeAlias = Any
Ints: TypeAlias = NDArray[np.int64]
Bytes: TypeAlias = NDArray[np.uint8]
Selection: TypeAlias = Ints | slice

ML_DTYPES = ("bfloat16", "float8_")  # Name prefixes of the float types that NumPy lacks.


def offsets_of(lengths: Any) -> Ints:
    """Returns the offset of each consecutive piece of these lengths, followed by their total."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def runs(starts: Ints, lengths: Ints) -> Ints:
    """Concatenates `range(start, start + length)` for each start and length."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def groups(labels: Ints) -> Iterator[tuple[int, Ints]]:
    """Yields each distinct label in ascending order, with the indices at which it occurs."""
    order = np.argsort(labels, kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if len(indices):
            yield int(labels[indices[0]]), indices


@dataclass(frozen=True, slots=True, eq=False)
class Blobs:
    """A column of byte strings that share one buffer, so that selecting rows copies no bytes.

    It supports `len`, iteration and indexing, which return `bytes`. `Files.read` returns one, and
    `Blobs.of` makes one from a list. All three arrays must be contiguous.

    Args:
        data: The buffer, as a uint8 array.
        starts: An int64 array with each value's offset in `data`.
        lengths: An int64 array with each value's size in bytes.

    Example:
        >>> from stoker import extend
        >>> blobs = extend.Blobs.of([b"one", "three"])
        >>> len(blobs), blobs[1]
        (2, b'three')
    """

    data: Bytes
    starts: Ints
    lengths: Ints

    @classmethod
    def packed(cls, data: Bytes, offsets: Ints) -> Blobs:
        """Returns the column in which value i is `data[offsets[i] : offsets[i + 1]]`."""
        return cls(data, offsets[:-1], np.diff(offsets))

    @classmethod
    def of(cls, values: Blobs | Iterable[bytes | str]) -> Blobs:
        """Copies byte strings into one buffer.

        Args:
            values: The values, as `bytes` or `str`. Text is encoded as UTF-8.

        Returns:
            The column. If `values` is already a `Blobs`, it is returned as it is.

        Raises:
            ValueError: If a value is neither bytes nor text.

        Example:
            >>> from stoker import extend
            >>> list(extend.Blobs.of(["a", b"bc"]))
            [b'a', b'bc']
        """
        if isinstance(values, Blobs):
            return values
        listed = split(values) if isinstance(values, Ragged) else values
        items = [_as_bytes(value) for value in listed]
        with suppress(TypeError):
            data, offsets = b"".join(items), offsets_of([len(item) for item in items])
            # `join` also accepts arrays of numbers, and a dict of columns yields its keys. The
            # check below rejects both.
            if len(data) == offsets[-1] and not isinstance(values, dict):
                return cls.packed(np.frombuffer(data, np.uint8), offsets)
        raise OptionError(
            "This feature decodes bytes or text, but the field does not hold bytes. If it has "
            "passed through map, it is already decoded: call decode before map."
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
        """Returns one value as a uint8 array, without copying it."""
        start = self.starts[index]
        return self.data[start : start + self.lengths[index]]


class FileList(Protocol):
    """The part of `storage.files.Files` that an `UnreadFile` needs."""

    @property
    def remote(self) -> bool: ...

    @property
    def stamps(self) -> Ints: ...

    def path(self, number: int) -> str: ...

    def read(self, numbers: Ints, starts: Ints, lengths: Ints) -> Blobs: ...


@dataclass(frozen=True, slots=True, eq=False)
class UnreadFile:
    """A file that is read on demand: the `size` bytes at `offset` of file `number` in `files`.

    A source may give a list of these, in place of `Blobs`, to a feature with `reads_on_demand`.
    """

    files: FileList
    number: int
    offset: int
    size: int

    @property
    def version(self) -> tuple[str, int, int, int]:
        """A key that differs between files, and changes when the file does."""
        stamp = int(self.files.stamps[self.number])
        return self.files.path(self.number), stamp, self.offset, self.size

    def read(self, start: int, stop: int) -> Bytes:
        """Returns a range of the bytes, which must lie within the file."""
        extent = np.array([[self.number], [self.offset + start], [stop - start]])
        return self.files.read(*extent).data


def unread_files(files: FileList, numbers: Ints, starts: Ints, lengths: Ints) -> list[UnreadFile]:
    """Returns the column that stands for `files.read(numbers, starts, lengths)`."""
    extents = zip(numbers.tolist(), starts.tolist(), lengths.tolist(), strict=True)
    return [UnreadFile(files, *extent) for extent in extents]


def _as_bytes(value: Any) -> Any:
    if isinstance(value, UnreadFile):
        return value.read(0, value.size)
    return value.encode() if isinstance(value, str) else value


@dataclass(frozen=True, slots=True, eq=False)
class Ragged:
    """A column of lists, in which list i is `values[offsets[i] : offsets[i + 1]]`.

    A source returns one for a field whose feature is `stoker.Sequence`.

    Args:
        values: The items of all the lists, as one column of any type.
        offsets: An int64 array with the start of each list, followed by the end of the last one.
            It must start at 0 and end at the length of `values`.

    Example:
        >>> from stoker import extend
        >>> lists = extend.Ragged(np.array([1, 2, 3]), np.array([0, 2, 2, 3]))
        >>> len(lists), lists.lengths
        (3, array([2, 0, 1]))
    """

    values: Column
    offsets: Ints

    @classmethod
    def of(cls, column: Column) -> Ragged:
        """Converts any column of lists to a `Ragged`."""
        if isinstance(column, Ragged):
            return column
        if isinstance(column, np.ndarray):
            count, width, *rest = column.shape
            return cls(column.reshape(count * width, *rest), np.arange(count + 1) * width)
        items = [item if hasattr(item, "shape") else collate(list(item)) for item in column]
        non_empty = [item for item in items if len(item)] or items[:1]
        return cls(concat(non_empty), offsets_of([len(item) for item in items]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Ints:
        """The number of items in each list."""
        return np.diff(self.offsets)


@dataclass(frozen=True, slots=True, eq=False)
class Nullable:
    """A column with nulls. `values` holds the non-null values, and `valid` marks their rows."""

    values: Column
    valid: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.valid)


def with_nulls(present: Column, valid: NDArray[np.bool_]) -> Column:
    """Makes a column that has nulls, for `Source.read` to return.

    Args:
        present: A column of the non-null values only, in order.
        valid: A boolean array with one entry for each row, which is false for a null.

    Returns:
        The column with nulls, or `present` itself if there are none.

    Example:
        >>> from stoker import extend
        >>> len(extend.with_nulls(np.array([5, 7]), np.array([True, False, True])))
        3
    """
    return present if valid.all() else Nullable(present, valid)


def nullable(present: Column, valid: NDArray[np.bool_]) -> Nullable:
    """Returns a column with nulls where `valid` is false, in addition to any in `present`."""
    if not isinstance(present, Nullable):
        return Nullable(present, valid)
    combined = valid.copy()
    combined[valid] = present.valid
    return Nullable(present.values, combined)


def length(column: Column) -> int:
    """Returns the number of rows in a column of any type."""
    if isinstance(column, dict):
        return length(next(iter(column.values()))) if column else 0
    return len(column)


def take(column: Column, rows: Selection) -> Column:
    """Selects rows of a column. A slice must have no step and no negative bound."""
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
            value_indices = (np.cumsum(column.valid) - 1)[rows][valid]
            return with_nulls(take(column.values, value_indices), valid)
        case dict():
            return {name: take(inner, rows) for name, inner in column.items()}
        case list() if not isinstance(rows, slice):
            return [column[row] for row in rows.tolist()]
    return column[rows]


def concat(parts: Sequence[Column]) -> Column:
    """Concatenates columns. If they differ in type, shape or dtype, the result is a list."""
    if len(parts) <= 1:
        return parts[0] if parts else []
    if any(isinstance(part, Nullable) for part in parts):
        nullables = [
            part if isinstance(part, Nullable) else Nullable(part, np.ones(length(part), bool))
            for part in parts
        ]
        present = [part.values for part in nullables if part.valid.any()] or [nullables[0].values]
        return Nullable(concat(present), np.concatenate([part.valid for part in nullables]))
    first = parts[0]
    if all(type(part) is type(first) for part in parts):
        if isinstance(first, Blobs):
            buffer_offsets = offsets_of([len(part.data) for part in parts])
            return Blobs(
                np.concatenate([part.data for part in parts]),
                np.concatenate([part.starts + buffer_offsets[i] for i, part in enumerate(parts)]),
                np.concatenate([part.lengths for part in parts]),
            )
        if isinstance(first, Ragged):
            lengths = np.concatenate([part.lengths for part in parts])
            return Ragged(concat([part.values for part in parts]), offsets_of(lengths))
        if isinstance(first, dict) and all(part.keys() == first.keys() for part in parts):
            return {name: concat([part[name] for part in parts]) for name in first}
        if _are_compatible(parts, from_axis=1):
            return np.concatenate(parts) if isinstance(first, np.ndarray) else _torch().cat(parts)
    return list(chain.from_iterable(map(split, parts)))


def split(column: Column) -> list[Any]:
    """Converts a column to a list with one Python object for each row."""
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
    """Returns a list with the `present` values where `valid` is true, and None elsewhere."""
    values = iter(present)
    return [next(values) if flag else None for flag in valid.tolist()]


def collate(values: list[Any]) -> Any:
    """Stacks numbers, or arrays of one shape and dtype. Other lists are returned as they are."""
    if not values or isinstance(values[0], str | bytes) or len(set(map(type, values))) > 1:
        return values
    first = values[0]
    if isinstance(first, bool | float | np.number | np.bool_):
        return np.array(values)
    if isinstance(first, int):
        fits_int64 = min(values) >= -(2**63) and max(values) < 2**63
        return np.array(values, np.int64) if fits_int64 else values
    if isinstance(first, np.generic) and (first.dtype.kind in "mM" or is_float(first.dtype)):
        return np.array(values)
    if _are_compatible(values, from_axis=0):
        return np.stack(values) if isinstance(first, np.ndarray) else _torch().stack(values)
    return values


def is_tensor(value: object) -> bool:
    """Whether `value` is a torch tensor, without importing torch."""
    return isinstance(value, getattr(_torch(), "Tensor", ()))


def to_numpy(tensor: Any) -> NDArray[Any]:
    """Converts a torch tensor to an array. bfloat16 and float8 use the types of `ml_dtypes`."""
    name = str(tensor.dtype).removeprefix("torch.")
    if not name.startswith(ML_DTYPES):
        return tensor.numpy(force=True)
    bits = tensor.detach().view(getattr(_torch(), f"int{8 * tensor.element_size()}"))
    return bits.numpy(force=True).view(as_dtype(name))


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """Like `np.dtype`, but also accepts the names of bfloat16 and the float8 types."""
    if isinstance(dtype, str) and dtype.startswith(ML_DTYPES):
        import ml_dtypes  # noqa: F401  Importing it registers the names with NumPy.
    return np.dtype(dtype)


def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether this is a float type, including those of `ml_dtypes`, which mostly have kind "V"."""
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def nbytes(value: Any) -> int:
    """Estimates the bytes that a column or a batch holds. Long lists are only sampled."""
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
    """Returns the torch module if it has been imported, and otherwise None."""
    return sys.modules.get("torch")


def _are_compatible(arrays: Sequence[Any], from_axis: int) -> bool:
    """Whether these are arrays that match in dtype, device and shape from an axis on."""
    if not (isinstance(arrays[0], np.ndarray) or is_tensor(arrays[0])):
        return False
    return len({(array.shape[from_axis:], array.dtype, array.device) for array in arrays}) == 1
