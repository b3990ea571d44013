"""Measures whole samples for `pack`, from their tokens, from a field, or with a user's function."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Ints, Ragged
from stoker.dataset.node import Node, View, bad_sample
from stoker.dataset.ops.blend.schema import Member
from stoker.dataset.ops.mapping import Map
from stoker.dataset.ops.pack.options import PackOptions
from stoker.dataset.ops.pack.tokens import ends_in, token_lists
from stoker.dataset.request import Request, Table, check_fields
from stoker.dataset.scan import probed_features
from stoker.errors import OptionError, printable
from stoker.features.bad_rows import is_sample_error
from stoker.features.base import Feature, to_rows
from stoker.features.image.header import with_image_headers
from stoker.features.values import Value

# A function's fields are read for this many rows at a time, because each can hold large files.
_ROWS_PER_READ = 64
_MAX_SIZE = 1 << 40


def read_segments(
    node: Node, request: Request, table: Table, options: PackOptions
) -> tuple[list[dict[str, Ragged]], Ints, dict[int, Exception]]:
    """Finds the tokens in a table that the node returned for the request.

    Returns the packed fields of each segment, a matrix of sizes by row and segment, which include
    any separator, and the errors of the rows that cannot be packed, by index.
    """
    segments, sizes, errors = [], [], dict[int, Exception]()
    names = options.token_names
    for inputs in zip(*(options.segments[name] for name in names), strict=True):
        lists, rejected = token_lists(table, inputs)
        for index, (name, reason) in rejected.items():
            record = node.describe(int(request.rows[table.slots[index]]), request.shuffle)
            errors[index] = bad_sample(record, name, reason)
        segments.append({name: lists[part] for name, part in zip(names, inputs, strict=True)})
        tokens = lists[inputs[0]]
        sizes.append(tokens.lengths)
        if options.end_token is not None:
            sizes[-1] += (tokens.lengths > 0) & ~ends_in(tokens, options.end_token)
    return segments, np.stack(sizes, axis=1), errors


@dataclass(frozen=True, eq=False)
class SampleSizes(View):
    """Has one field, with the room that each sample takes in a pack. That is at least 1."""

    options: PackOptions

    @property
    def name(self) -> str:
        """The name of the field, which appears in messages."""
        size = self.options.size
        return size if isinstance(size, str) else "size" if size else self.options.inputs[0]

    @property
    def features(self) -> Mapping[str, Feature]:
        return {self.name: Value("int64")}

    @property
    def opaque(self) -> bool:
        size = self.options.size
        return callable(size) or (self.child if size is None else self._node_for(size)).opaque

    def cache_key(self) -> Any:
        return self.options.size, self.options.segments, self.options.end_token

    def config(self) -> dict[str, Any]:
        return self.child.config()

    def forward(self, request: Request) -> Request:
        size = self.options.size
        fields = None if callable(size) else self.options.inputs if size is None else [size]
        return replace(request, fields=fields)

    @cached_property
    def _stored(self) -> Node:
        """The child without its functions, and with headers in place of pictures."""
        node = _without_maps(self.child)
        headers = {name: with_image_headers(feature) for name, feature in node.features.items()}
        return node.with_overrides({n: f for n, f in headers.items() if f != node.features[n]})

    def _node_for(self, name: str) -> Node:
        return self._stored if name in self._stored.features else self.child

    def fetch(self, request: Request) -> Table:
        request, size = self.forward(request), self.options.size
        if size is None:
            table = self.child.fetch_decoded(request)
            _, by_segment, errors = read_segments(self.child, request, table, self.options)
            sizes = by_segment.sum(axis=1)
        else:
            table, values = (
                self._read(request, size) if isinstance(size, str) else self._call(request, size)
            )
            is_valid = (values >= 0) & (values <= _MAX_SIZE)
            errors = {
                index: bad_sample(
                    self.child.describe(int(request.rows[table.slots[index]])),
                    self.name,
                    "its size is null, negative or not finite",
                )
                for index in np.flatnonzero(~is_valid).tolist()
            }
            sizes = np.ceil(np.where(is_valid, values, 0)).astype(np.int64)
            if self.options.separator is not None and self.options.names:
                sizes += len(self.options.segments[self.options.names[0]])
        table.columns, table.features = {self.name: np.maximum(sizes, 1)}, dict(self.features)
        table.drop(errors)
        return table

    def _read(self, request: Request, name: str) -> tuple[Table, Any]:
        """Returns a table of the good rows, and their sizes as floats. A null is NaN."""
        table = self._node_for(name).fetch_decoded(request)
        if isinstance(column := table.columns[name], Ragged):
            return table, column.lengths.astype(np.float64)
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "iuf":
            return table, column.astype(np.float64)
        values = columns.split(column)
        return table, np.array(
            [_as_size(value, f"Field {name!r} holds") for value in values], float
        )

    def _call(self, request: Request, function: Callable[[Any], Any]) -> tuple[Table, Any]:
        """Works like `_read`, with the results of the user's function."""
        table, sizes = Table({}, {}, np.arange(len(request.rows))), np.zeros(len(request.rows))
        errors: dict[int, Exception] = {}
        for start in range(0, len(sizes), _ROWS_PER_READ):
            part = slice(start, start + _ROWS_PER_READ)
            rows = _Rows(self, replace(request, rows=request.rows[part], keys=request.keys[part]))
            for index, row in enumerate(rows.request.rows.tolist()):
                try:
                    size = function(_Sample(rows, index))
                except _BadRowError as error:
                    errors[start + index] = error.args[0]
                except Exception as error:
                    record = self.child.describe(row)
                    error.add_note(printable(f"Raised by the function given as size, on {record}."))
                    if not is_sample_error(error):
                        raise
                    errors[start + index] = error
                else:
                    sizes[start + index] = _as_size(size, "The function given as size returned")
        table.drop(errors)
        return table, sizes[table.slots]


def _as_size(value: Any, finding: str) -> float:
    if value is None or isinstance(value, Real) or getattr(value, "shape", None) == ():
        return math.nan if value is None else float(value)
    if isinstance(value, list) or hasattr(value, "shape"):
        return len(value)
    raise OptionError(f"{finding} {type(value).__name__}, but a size is a number of tokens.")


def _without_maps(node: Node) -> Node:
    if isinstance(node, Map | Member):
        return _without_maps(node.child)
    if isinstance(node, View) and node.preserves_values:
        return replace(node, child=_without_maps(node.child))
    return node


class _BadRowError(Exception):
    """Carries the error of a row that cannot be read through the user's function."""


class _Rows:
    """Some rows, of which a field is read when one of them is first asked for it."""

    def __init__(self, sizes: SampleSizes, request: Request) -> None:
        self.sizes, self.request = sizes, request
        self._fields: dict[str, tuple[dict[int, Any], dict[int, Exception]]] = {}

    def value(self, name: str, index: int) -> Any:
        if name not in self._fields:
            if not (node := self.sizes._node_for(name)).opaque:
                check_fields([name], node.features)
            table = node.fetch_decoded(replace(self.request, fields=[name]))
            values = to_rows(table.features[name], table.columns[name])
            self._fields[name] = dict(zip(table.slots.tolist(), values, strict=True)), table.errors
        good, errors = self._fields[name]
        if index in errors:
            raise _BadRowError(errors[index])
        return good[index]


class _Sample(Mapping[str, Any]):
    """One row, as the user's function sees it."""

    def __init__(self, rows: _Rows, index: int) -> None:
        self._rows, self._index = rows, index

    def __getitem__(self, name: str) -> Any:
        return self._rows.value(name, self._index)

    def __iter__(self) -> Iterator[str]:
        return iter(probed_features(self._rows.sizes.child))

    def __len__(self) -> int:
        return sum(1 for _ in self)
