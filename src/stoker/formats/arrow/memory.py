"""Tables in memory: pyarrow's, Hugging Face's, data frames, and dicts of arrays."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from stoker import columns
from stoker.columns import Blobs, Column, Ints, Nullable, Ragged, offsets_of
from stoker.errors import OptionError
from stoker.formats.arrow.chunks import chunk_of
from stoker.formats.arrow.saved import choose_splits
from stoker.formats.arrow.schema import check_names, features_of
from stoker.formats.arrow.source import ArrowSource, Block
from stoker.formats.base import Lent, Reading
from stoker.runtime import INLINE
from stoker.storage.files import digest

_SAMPLED_ROWS = 64

log = logging.getLogger("stoker")


def open_table(table: Any, split: str | None = None) -> TableSource:
    if _is(table, "datasets", "DatasetDict"):
        parts = [table[name] for name in choose_splits(list(table), split, "The DatasetDict")]
        table = sys.modules["datasets"].concatenate_datasets(parts) if parts[1:] else parts[0]
    elif split is not None:
        raise OptionError(f"A {type(table).__name__} has no splits. Leave out split=.")
    if _is(table, "datasets", "Dataset"):
        if table.format["type"] == "custom":
            log.warning("The dataset's transform is not applied. Use Stoker's map for it.")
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


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _to_arrow(table: Any) -> Any:
    if _is(table, "pandas", "DataFrame"):
        named = [name for name in table.index.names if name is not None]
        frame = table.reset_index(named) if named else table
        arrays = [_array(name, series) for name, series in frame.items()]
        return pa.Table.from_arrays(arrays, [str(name) for name in frame.columns])
    if isinstance(table, Mapping):
        return pa.table({str(name): _array(name, values) for name, values in table.items()})
    if isinstance(table, list):
        return pa.Table.from_struct_array(pa.array(table))
    if hasattr(table, "__arrow_c_stream__"):
        return table if isinstance(table, pa.Table) else pa.table(table)
    raise OptionError(
        f"A {type(table).__name__} has no random access. Open its files, or load it into memory."
    )


def _array(name: Any, values: Any) -> Any:
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise OptionError(f"The column {name!r} must hold one value a row, not {values!r}.")
    if isinstance(values, list) and values and hasattr(values[0], "shape"):
        values = columns.collate([_numpy(value) for value in values])
    values = _numpy(values)
    try:
        if not isinstance(values, np.ndarray):
            return pa.array(values)
        values = values.astype(values.dtype.newbyteorder("="), order="C", copy=False)
        flat = pa.array(values.reshape(-1))  # A masked array gives nulls.
        if values.ndim == 1:
            return flat
        storage = pa.FixedSizeListArray.from_arrays(flat, int(np.prod(values.shape[1:])))
        return pa.fixed_shape_tensor(flat.type, values.shape[1:]).wrap_array(storage)
    except (pa.ArrowException, OverflowError) as error:
        raise OptionError(f"The column {name!r} has no Arrow type: {error}.") from None


def _numpy(values: Any) -> Any:
    """Tensors and plain float series as arrays, so that a NaN stays a number. Others as given."""
    if columns.is_tensor(values):
        return values.numpy(force=True)
    dtype = getattr(values, "dtype", None)
    plain = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
    return (
        np.asarray(values)
        if plain and not np.ma.isMaskedArray(values) and np.ndim(values)
        else values
    )


class TableSource(ArrowSource):
    """`table` is pyarrow's, or Hugging Face's wrapper of it, which pickles mapped files by name."""

    def __init__(
        self, table: Any, declared: Mapping[str, Any] | None = None, indices: Ints | None = None
    ) -> None:
        check_names(table.schema, "The table")
        self._recipe = table, declared, indices
        self.schema, self._indices = table.schema, indices
        self.features = features_of(self.schema, declared)
        self._batches = table.to_batches()
        self.starts = offsets_of([len(batch) for batch in self._batches])
        self._blocks: dict[tuple[str, ...], dict[int, Block]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return TableSource, self._recipe

    def __len__(self) -> int:
        return super().__len__() if self._indices is None else len(self._indices)

    def _beneath(self, rows: Ints) -> Ints:
        return rows if self._indices is None else self._indices[rows]

    def stored(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        return super().stored(self._beneath(rows), fields, reading)

    def lend(self, rows: Ints, fields: Sequence[str], reading: Reading) -> list[Lent] | None:
        return super().lend(self._beneath(rows), fields, reading)

    def fetch(
        self, numbers: Ints, rows: Ints, fields: Sequence[str], reading: Reading
    ) -> list[Block]:
        known = self._blocks.setdefault(tuple(fields), {})
        for number in set(numbers.tolist()).difference(known):
            chunks = [chunk_of(self._batches[number][name]) for name in fields]
            known[number] = Block([chunks], [int(self.starts[number])])
        return [known[number] for number in numbers.tolist()]

    def identity(self) -> Any:
        rows = np.linspace(0, len(self) - 1, min(len(self), _SAMPLED_ROWS)).astype(np.int64)
        sampled = self.stored(rows, self.schema.names, Reading(lambda *_, **__: None, INLINE))
        order = b"" if self._indices is None else self._indices.astype("<i8").tobytes()
        return [len(self), digest(order, *_content(sampled))]


def _content(column: Column) -> Iterator[bytes]:
    match column:
        case dict():
            for name, inner in column.items():
                yield name.encode()
                yield from _content(inner)
        case Ragged() | Nullable():
            yield (column.offsets if isinstance(column, Ragged) else column.valid).tobytes()
            yield from _content(column.values)
        case Blobs():
            yield from column
        case _:
            yield column.tobytes() if isinstance(column, np.ndarray) else repr(column).encode()
