"""`Dataset.map`: the node that applies a user's function to rows as they are read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Column, Nullable
from stoker.dataset.config import with_view
from stoker.dataset.linked_reads import load_beside_rows
from stoker.dataset.node import Node, View
from stoker.dataset.ops.follow import with_followers
from stoker.dataset.request import Request, Table, check_fields
from stoker.errors import OptionError, printable
from stoker.features.audio import padding
from stoker.features.bad_rows import is_data_error, is_sample_error, try_each
from stoker.features.base import Context, Feature, Kind, Raw, reads_on_demand
from stoker.features.file_places import Places, places_of, with_files
from stoker.features.follow.overrides import override
from stoker.features.image.views import MappedViews, ViewLists, as_column
from stoker.features.wrapper import unwrapped
from stoker.order.keys import Keys, salted
from stoker.tensors.base import Formatter, format_fields
from stoker.tensors.casts import as_array


@dataclass(frozen=True)
class Mapped(Feature):
    """The feature of a value that a user's function returned.

    `origin` is the field's feature before the function. A field that keeps its name also keeps
    that feature's `kind`, so an image is still treated as an image.
    """

    origin: Feature = field(default_factory=Raw)
    channels_first: bool = field(default=False, repr=False)

    @property
    def kind(self) -> Kind:
        return self.origin.kind

    @property
    def keeps_lists(self) -> bool:
        return self.origin.keeps_lists

    @property
    def pads(self) -> bool:
        """Whether the field held padded audio, which stays padded while it keeps its form."""
        return getattr(unwrapped(self.origin), "pads", False)

    def batch(self, column: Column) -> Any:
        if self.pads and padding.holds_rows(column):
            return self.origin.batch(column)
        return super().batch(column)

    def batch_with_nulls(self, column: Nullable) -> Any:
        if self.pads and padding.holds_rows(column):
            return self.origin.batch_with_nulls(column)
        return super().batch_with_nulls(column)

    def child(self, name: str) -> Feature:
        return Mapped(self.origin.child(name), self.channels_first)

    def decode(self, column: Column, context: Context) -> Column:
        if self.kind == "objects":
            return column
        move_channels = context.channels_first != self.channels_first
        if isinstance(column, list):
            return [self._normalize(value, move_channels, context) for value in column]
        return self._normalize(column, move_channels, context)

    def _normalize(self, value: Any, move_channels: bool, context: Context) -> Any:
        """Converts lists of numbers to arrays, and moves an image's channel axis if asked to."""
        if isinstance(value, dict):
            return {key: self.child(key).decode([item], context)[0] for key, item in value.items()}
        if isinstance(value, list | tuple):
            is_batch = self.keeps_lists and bool(value) and getattr(value[0], "ndim", 0) > 0
            if value and not isinstance(value[0], int | float | str):
                value = [self._normalize(item, move_channels, context) for item in value]
            return list(value) if is_batch else columns.collate(list(value))
        if type(value).__module__.startswith(("jax", "PIL.")):
            value = np.asarray(value)
        if move_channels and self.kind == "pixels" and getattr(value, "ndim", 0) >= 3:
            from_axis, to_axis = (-3, -1) if self.channels_first else (-1, -3)
            if value.shape[from_axis] <= 4:  # A longer axis cannot be an image's channels.
                return np.ascontiguousarray(np.moveaxis(as_array(value), from_axis, to_axis))
        return value


def has_random_map(node: Node) -> bool:
    return (isinstance(node, Map) and node.random) or any(map(has_random_map, node.children))


@dataclass(frozen=True, eq=False)
class Map(View):
    """Applies a function to each decoded row, or to each batch."""

    function: Callable[..., Any]
    batched: bool
    random: bool
    formatter: Formatter  # The format that was set when `map` was called, which the function sees.
    overrides: Mapping[str, Feature] = field(default_factory=dict)

    @property
    def opaque(self) -> bool:
        return True

    @property
    def maps(self) -> int:
        return self.child.maps + 1

    @property
    def depends_on_batch(self) -> bool:
        return self.batched or self.child.depends_on_batch

    @property
    def sliceable(self) -> bool:
        """False, as the function must see one batch at a time, and stay within `prefetch`."""
        return False

    @property
    def features(self) -> Mapping[str, Feature]:
        input_features = self.child.features
        return {
            name: self._feature(name, input_features)
            for name in {**input_features, **self.overrides}
        }

    def _feature(self, name: str, input_features: Mapping[str, Feature]) -> Feature:
        if name in self.overrides:
            return self.overrides[name]
        origin, channels_first = input_features.get(name, Raw()), self.formatter.channels_first
        if isinstance(origin, ViewLists):
            return MappedViews(Mapped(origin.item, channels_first))
        return Mapped(origin, channels_first)

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        input_features = self.child.features
        overridden = {
            name: override(self._feature(name, input_features), new)
            for name, new in overrides.items()
        }
        return with_followers(replace(self, overrides={**self.overrides, **overridden}))

    def config(self) -> dict[str, Any]:
        return with_view(
            self.child.config(),
            "map",
            function=self.function,
            batched=self.batched,
            random=self.random,
            formatter=self.formatter,
            overrides=self.overrides,
        )

    def forward(self, request: Request) -> Request:
        return replace(request, fields=None, channels_first=self.formatter.channels_first)

    def fetch(self, request: Request) -> Table:
        table = self.child.fetch_decoded(self.forward(request))
        input_features = table.features
        keys = salted(request.keys[table.slots], "map", self.maps)
        with request.runtime.timed("function"):
            if self.batched and len(table.slots):
                table.columns = self._map_batch(table, keys)
            else:
                self._map_rows(table, keys, request)
        if not len(table.slots):
            table.columns = {
                name: [] for name in request.fields or [*input_features, *self.overrides]
            }
        table.features = {name: self._feature(name, input_features) for name in table.columns}
        table.encoded = set(table.columns)
        if len(table.slots):
            check_fields(self.overrides, table.columns)
        table.keep(request.fields)
        if self._places:
            self._read_files(table, request)
        return table

    @cached_property
    def _places(self) -> Mapping[str, Places]:
        """Where the function's results may hold paths, because they are decoded as media."""
        found = {name: places_of(None, feature) for name, feature in self.overrides.items()}
        return {name: places for name, places in found.items() if places}

    def _read_files(self, table: Table, request: Request) -> None:
        errors: dict[int, Exception] = {}
        with request.runtime.timed("read"):
            for name, column in table.columns.items():
                if places := self._places.get(name):
                    load = partial(
                        load_beside_rows,
                        self.child,
                        self.forward(request),
                        on_demand=reads_on_demand(self.overrides[name]),
                    )
                    context = self._context(request, table, name, errors)
                    table.columns[name] = with_files(places, column, table.slots, context, load)
        table.drop(errors)

    def _call(self, inputs: dict[str, Any], keys: Keys) -> dict[str, Any]:
        """Calls the function on a row or a batch, and merges its result into the input."""
        rng_args = [np.random.Generator(np.random.PCG64(keys))] if self.random else []
        result = self.function(inputs, *rng_args)
        if not isinstance(result, Mapping):
            raise OptionError(
                f"The function given to map returned {type(result).__name__}. "
                "Return a dict of the fields to add or replace."
            )
        return {**inputs, **result}

    def _map_batch(self, table: Table, keys: Keys) -> dict[str, Column]:
        result = self._call(format_fields(self.formatter, table.batch(), table.features), keys)
        for name, feature in table.features.items():
            if isinstance(feature, ViewLists) and name in result:
                result[name] = as_column(result[name], len(keys))
        for name, column in result.items():
            has_length = hasattr(column, "__len__") and getattr(column, "ndim", None) != 0
            if (
                isinstance(column, str | bytes)
                or not has_length
                or columns.length(column) != len(keys)
            ):
                raise OptionError(
                    f"The function given to map must return one value a row, {len(keys)} in "
                    f"all, but field {name!r} does not have that many. Use filter to leave "
                    "rows out."
                )
        return {
            name: list(column) if isinstance(column, tuple) else column
            for name, column in result.items()
        }

    def _map_rows(self, table: Table, keys: Keys, request: Request) -> None:
        rows = table.rows()
        reached_function = [False] * len(rows)

        def map_row(index: int) -> dict[str, Any]:
            inputs = format_fields(self.formatter, rows[index], table.features)
            # Clearing the row lets the values that the function replaces be freed early.
            rows[index], reached_function[index] = {}, True
            return self._call(inputs, keys[index : index + 1])

        def on_error(index: int, error: Exception) -> Exception | None:
            record = self.describe(int(request.rows[table.slots[index]]), request.shuffle)
            preposition = "by" if reached_function[index] else "before"
            error.add_note(
                printable(f"Raised {preposition} the function given to map, on {record}.")
            )
            is_bad_row_error = is_sample_error if reached_function[index] else is_data_error
            return error if is_bad_row_error(error) else None

        results, errors = try_each(
            map_row, range(len(rows)), on_error, runtime=request.runtime, grain=8
        )
        samples = [result or {} for result in results]
        names = dict.fromkeys(name for sample in samples for name in sample)
        table.columns = {name: [sample.get(name) for sample in samples] for name in names}
        table.drop(errors)
        table.columns = {name: _with_nulls(column) for name, column in table.columns.items()}


def _with_nulls(values: list[Any]) -> Column:
    """Returns a list as a column in which each None is a null."""
    valid = np.array([value is not None for value in values], bool)
    return columns.with_nulls([value for value in values if value is not None], valid)
