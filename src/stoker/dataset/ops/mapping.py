"""`Dataset.map`: a user's function in the chain."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Column
from stoker.dataset.node import Node, View
from stoker.dataset.request import Request, Table
from stoker.errors import OptionError, printable
from stoker.features.base import Context, Feature, Kind, Raw, is_data_error, is_sample_error
from stoker.order.keys import Keys, salted
from stoker.tensors.base import Formatter, format_fields
from stoker.tensors.casts import as_array


@dataclass(frozen=True)
class Mapped(Feature):
    """What a function returned. A field that kept its name stays the kind of thing that it was."""

    origin: Feature = field(default_factory=Raw)
    channels_first: bool = field(default=False, repr=False)

    @property
    def kind(self) -> Kind:
        return self.origin.kind

    def child(self, name: str) -> Feature:
        return Mapped(self.origin.child(name), self.channels_first)

    def decode(self, column: Column, context: Context) -> Column:
        if self.kind == "objects":
            return column
        turn = context.channels_first != self.channels_first
        if isinstance(column, list):
            return [self._tidy(value, turn, context) for value in column]
        return self._tidy(column, turn, context)

    def _tidy(self, value: Any, turn: bool, context: Context) -> Any:
        """Lists of numbers as arrays, and pictures with channels where the reader expects them."""
        if isinstance(value, dict):
            return {key: self.child(key).decode([item], context)[0] for key, item in value.items()}
        if isinstance(value, list | tuple):
            if value and not isinstance(value[0], int | float | str):
                value = [self._tidy(item, turn, context) for item in value]
            return columns.collate(list(value))
        if type(value).__module__.startswith(("jax", "PIL.")):
            value = np.asarray(value)
        if turn and self.kind == "pixels" and getattr(value, "ndim", 0) >= 3:
            old, new = (-3, -1) if self.channels_first else (-1, -3)
            if value.shape[old] <= 4:
                return np.ascontiguousarray(np.moveaxis(as_array(value), old, new))
        return value


@dataclass(frozen=True, eq=False)
class Map(View):
    function: Callable[..., Any]
    batched: bool
    random: bool
    formatter: Formatter  # The function sees the format that was set when it was added.
    overrides: Mapping[str, Feature] = field(default_factory=dict)

    @property
    def maps(self) -> int:
        return self.child.maps + 1

    @property
    def batchwise(self) -> bool:
        return self.batched or self.child.batchwise

    @property
    def sliceable(self) -> bool:
        """The function is to see one batch at a time, and no more ahead than was asked for."""
        return False

    @property
    def features(self) -> Mapping[str, Feature]:
        known = self.child.features
        return {name: self._feature(name, known) for name in {**known, **self.overrides}}

    def _feature(self, name: str, before: Mapping[str, Feature]) -> Feature:
        if name in self.overrides:
            return self.overrides[name]
        return Mapped(before.get(name, Raw()), self.formatter.channels_first)

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        known = self.child.features
        chosen = {name: self._feature(name, known).override(new) for name, new in overrides.items()}
        return replace(self, overrides={**self.overrides, **chosen})

    def forward(self, request: Request) -> Request:
        return replace(request, fields=None, channels_first=self.formatter.channels_first)

    def fetch(self, request: Request) -> Table:
        table = self.child.fetch_decoded(self.forward(request))
        before = table.features
        keys = salted(request.keys[table.slots], "map", self.maps)
        with request.runtime.timed("function"):
            if self.batched and len(table.slots):
                table.columns = self._map_batch(table, keys)
            else:
                self._map_rows(table, keys, request)
        if not len(table.slots):
            table.columns = {name: [] for name in request.fields or [*before, *self.overrides]}
        table.features = {name: self._feature(name, before) for name in table.columns}
        table.encoded = set(table.columns)
        if len(table.slots):
            table.keep([*table.columns, *self.overrides])
        table.keep(request.fields)
        return table

    def _call(self, given: dict[str, Any], keys: Keys) -> dict[str, Any]:
        extra = [np.random.Generator(np.random.PCG64(keys))] if self.random else []
        result = self.function(given, *extra)
        if not isinstance(result, Mapping):
            raise OptionError(
                f"The function given to map returned {type(result).__name__}. "
                "Return a dict of the fields to add or replace."
            )
        return {**given, **result}

    def _map_batch(self, table: Table, keys: Keys) -> dict[str, Column]:
        result = self._call(format_fields(self.formatter, table.batch(), table.features), keys)
        for name, column in result.items():
            sized = hasattr(column, "__len__") and getattr(column, "ndim", None) != 0
            if isinstance(column, str | bytes) or not sized or columns.length(column) != len(keys):
                raise OptionError(
                    f"The function given to map must return one value a row, {len(keys)} in "
                    f"all, but field {name!r} differs. Use filter to leave rows out."
                )
        return {name: list(c) if isinstance(c, tuple) else c for name, c in result.items()}

    def _map_rows(self, table: Table, keys: Keys, request: Request) -> None:
        samples = table.rows()
        errors: dict[int, Exception] = {}

        def work(start: int, stop: int) -> None:
            for index in range(start, stop):
                given = None
                try:
                    given = format_fields(self.formatter, samples[index], table.features)
                    samples[index] = self._call(given, keys[index : index + 1])
                except Exception as error:
                    record = self.describe(int(request.rows[table.slots[index]]), request.shuffle)
                    where = "before" if given is None else "by"
                    note = f"Raised {where} the function given to map, on {record}."
                    error.add_note(printable(note))
                    if not (is_data_error if given is None else is_sample_error)(error):
                        raise
                    errors[index], samples[index] = error, {}

        request.runtime.spread(len(samples), work, 8)
        names = dict.fromkeys(name for sample in samples for name in sample)
        table.columns = {name: [sample.get(name) for sample in samples] for name in names}
        table.drop(errors)
        table.columns = {name: _with_nulls(column) for name, column in table.columns.items()}


def _with_nulls(values: list[Any]) -> Column:
    valid = np.array([value is not None for value in values], bool)
    return columns.with_nulls([value for value in values if value is not None], valid)
