"""`Dataset`, the public face of a tree of nodes."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from stoker import tensors
from stoker.columns import Ints
from stoker.dataset.config import config_of
from stoker.dataset.features import Features, features_of
from stoker.dataset.node import Node
from stoker.dataset.ops.bucket import bucket, keeping_buckets
from stoker.dataset.ops.mapping import Map
from stoker.dataset.ops.pack.plan import Method, Overlong, Token, pack
from stoker.dataset.ops.stack import stack
from stoker.dataset.ops.views import Rename, Select, SelectColumns, as_range
from stoker.dataset.request import Request, Table, check_fields
from stoker.dataset.scan import probe, scan, scan_keys
from stoker.dataset.seek import build_seek_indexes
from stoker.errors import OptionError, printable
from stoker.storage.cache import progress
from stoker.tensors.base import Formatter, format_fields

# Rows read at a time by a plain loop. Few, because a row can be a video.
_CHUNK_ROWS = 64
_NOTEBOOK_ROWS = 6


class Dataset:
    """Rows with random access. Every method returns a new view; `stoker.open` makes the first."""

    def __init__(self, node: Node, formatter: Formatter | None = None) -> None:
        self._node = node
        self._formatter = formatter or Formatter()

    def _with(self, node: Node) -> Dataset:
        return Dataset(node, self._formatter)

    def __len__(self) -> int:
        return len(self._node)

    @property
    def features(self) -> Features:
        """Each field's feature. After `map`, asking runs the function on the first good row."""
        if not self._node.maps or not len(self):
            return features_of(self._node, self._node.features)
        table = probe(self._node, self._formatter.channels_first)
        table.raise_first_error()
        return features_of(self._node, table.features)

    def __getitem__(self, key: Any) -> Any:
        """A row by its number, a column by its name, or a batch by a slice or row numbers."""
        if isinstance(key, str):
            return self.select_columns([key])[:][key]
        if not isinstance(key, slice | Iterable) or getattr(key, "ndim", 1) == 0:
            return self.__getitems__([operator.index(key)])[0]
        table = self._read(np.asarray(self._rows(key), np.int64))
        return format_fields(self._formatter, table.batch(), table.features)

    def __getitems__(self, rows: Iterable[int]) -> list[dict[str, Any]]:
        """Several rows at once. torch's `DataLoader` looks for this method."""
        table = self._read(np.asarray(self._rows(rows), np.int64))
        return [format_fields(self._formatter, row, table.features) for row in table.rows()]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self), _CHUNK_ROWS):
            yield from self.__getitems__(range(start, min(start + _CHUNK_ROWS, len(self))))

    def _read(self, rows: Ints) -> Table:
        # The system's entropy, unlike any generator's state, is not copied by `fork`.
        keys = np.frombuffer(os.urandom(8 * len(rows)), np.uint64)
        channels_first = self._formatter.channels_first
        table = self._node.fetch_decoded(Request(rows, keys, channels_first=channels_first))
        table.raise_first_error()
        return table

    def _rows(self, key: slice | Iterable[int]) -> Ints | range:
        count = len(self)
        if isinstance(key, slice):
            return range(count)[key]
        if not isinstance(key, Iterable):
            raise OptionError(f"Rows are a list, a range or a slice, not {key!r}.")
        if isinstance(key, range) and key and 0 <= key[0] < count and 0 <= key[-1] < count:
            return key
        rows = np.asarray(key if hasattr(key, "__array__") else list(key))
        if rows.dtype == bool and rows.shape == (count,):
            return np.flatnonzero(rows)
        if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise OptionError("Rows are whole numbers, a slice, or one boolean for every row.")
        if rows.size and not -count <= int(rows.min()) <= int(rows.max()) < count:
            worst = rows.max() if rows.max() >= count else rows.min()
            raise IndexError(f"Row {worst} is out of range for {count:,} rows.")
        return rows.astype(np.int64) % max(count, 1)

    def _names(self, names: str | Iterable[str]) -> list[str]:
        chosen = [names] if isinstance(names, str) else list(dict.fromkeys(names))
        if not self._node.maps:  # A function may add fields, so those are checked when it runs.
            check_fields(chosen, self._node.features)
        return chosen

    def select(self, rows: slice | Iterable[int]) -> Dataset:
        """These rows, in this order."""
        return self._with(keeping_buckets(Select(self._node, as_range(self._rows(rows)))))

    def select_columns(self, names: str | Iterable[str]) -> Dataset:
        """These fields. The others are not read."""
        return self._with(SelectColumns(self._node, self._names(names)))

    def rename_columns(self, mapping: Mapping[str, str]) -> Dataset:
        if not isinstance(mapping, Mapping):
            raise OptionError(f"Pass a dict from old names to new ones, not {mapping!r}.")
        self._names(mapping)
        node = Rename(self._node, dict(mapping))
        node.renamed(dict.fromkeys(mapping if self._node.maps else self._node.features))
        return self._with(node)

    def decode(self, fields: Mapping[str, Any] | None = None, /, **named: Any) -> Dataset:
        """Overrides how fields decode, each with a feature, a function or a dict of those."""
        if not isinstance(fields, Mapping | None):
            raise OptionError(f"Name the field, as in decode(image={fields!r}).")
        return self._with(self._node.with_overrides({**(fields or {}), **named}))

    def filter(
        self,
        fn: Callable[[dict[str, Any]], Any],
        columns: Sequence[str] | None = None,
        *,
        batched: bool = False,
    ) -> Dataset:
        """The rows for which `fn` is true. It runs now, on a dict of `columns` alone."""
        _check_function("filter", fn)
        data = self if columns is None else self.select_columns(columns)
        kept = []
        with progress("Filtering", len(self), " rows") as bar:
            for table in scan(data._node, self._formatter.channels_first):
                table.raise_first_error()
                if batched:
                    verdicts = fn(format_fields(self._formatter, table.batch(), table.features))
                else:
                    rows = (format_fields(self._formatter, r, table.features) for r in table.rows())
                    verdicts = [bool(fn(row)) for row in rows]
                kept.append(np.asarray(verdicts, bool))
                if kept[-1].shape != table.slots.shape:
                    raise OptionError("A batched filter must return one boolean a row.")
                bar.update(len(table.slots))
        return self.select(np.concatenate(kept) if kept else [])

    def map(self, fn: Callable[..., Any], batched: bool = False, random: bool = False) -> Dataset:
        """Calls `fn` on each row, or each batch, as it is read; its dict updates the fields.

        With `random=True` the call is `fn(sample, rng)`, with a NumPy generator of its own.
        """
        _check_function("map", fn)
        return self._with(Map(self._node, fn, batched, random, self._formatter))

    def stack(
        self,
        name: str,
        columns: Iterable[str],
        dtype: Any = "float32",
        *,
        fill: float | None = None,
    ) -> Dataset:
        """Replaces these columns with one row-major matrix. A null is a bad row, or `fill`."""
        return self._with(stack(self._node, name, self._names(columns), dtype, fill))

    def build_index(self, *, jpeg: bool = True) -> Dataset:
        """Adds the JPEG seek index to the cache, in one pass, and returns this dataset.

        It makes crops quicker to decode, changes no pixel, and later opens use it unasked.
        """
        if jpeg:
            build_seek_indexes(self._node)
        return self

    def pack(
        self,
        column: str | Sequence[str],
        length: int,
        *,
        method: Method = "concat",
        overlong: Overlong | None = None,
        pad: Token = 0,
        separator: Token | None = None,
        key: str | None = None,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> Dataset:
        """Rows of exactly `length` tokens, with "position_ids", "segment_ids" and "mask".

        "concat" joins all rows and cuts them; "best_fit" keeps rows whole, and refuses one that is
        too long unless `overlong` says what to do. `separator` is a token to end each row with.
        Lengths are measured once and cached; after `map`, only under a `key` of your choice.
        """
        options = method, overlong, pad, separator, key, on_error
        return self._with(pack(self._node, self._names(column), length, *options))

    def bucket(
        self, column: str, *, window: int = 8192, group: int | None = None, key: str | None = None
    ) -> Dataset:
        """The same rows, which a loader sorts by the length of `column` within each `window`.

        With `group`, the batch size over all ranks, a shuffle then mixes groups of that many rows.
        `key` is as for `pack`.
        """
        self._names([column])
        return self._with(bucket(self._node, column, window, group, key))

    def with_format(self, type: str | None = "numpy", **tensor_kwargs: Any) -> Dataset:
        """Gives arrays as "numpy", "torch" or "jax"."""
        return Dataset(self._node, tensors.formatter(type or "numpy", tensor_kwargs))

    def config(self) -> dict[str, Any]:
        """The source, options, views and features as JSON data, with no credentials, for logs."""
        return config_of(self._node, self._formatter)

    def __repr__(self) -> str:
        fields = "".join(f"\n    {name}: {kind!r}" for name, kind in self._node.features.items())
        if self._node.maps:  # Printing a dataset must not run the user's function.
            fields += "\n    and any fields that map adds, which `features` lists"
        return printable(f"Dataset of {len(self):,} rows, as {self._formatter.name}:{fields}")

    def _repr_html_(self) -> str:
        """The notebook view: the fields, and the first few rows."""
        from stoker.dataset.samples import samples_of
        from stoker.preview import html

        rows = np.arange(min(len(self), _NOTEBOOK_ROWS))
        return html.fragment(
            repr(self), list(samples_of(self._node, Request(rows, scan_keys(rows))))
        )


def _check_function(method: str, fn: object) -> None:
    if not callable(fn):
        raise OptionError(f"{method} takes a function of a dict of fields, not {fn!r}.")
