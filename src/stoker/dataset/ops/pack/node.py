"""The node whose rows are packs of its child's tokens."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Bytes, Ints
from stoker.dataset.config import with_view
from stoker.dataset.node import Node, bad_sample
from stoker.dataset.ops.pack.layout import Layout, Plan
from stoker.dataset.ops.pack.options import (
    ADDED_FIELDS,
    IGNORED_LABEL,
    PackedField,
    PackOptions,
    holds_labels,
)
from stoker.dataset.ops.pack.tokens import (
    read_token_views,
    stale_lengths_error,
    stored_tokens,
    token_lists,
)
from stoker.dataset.ops.resident import StoredFields, StoredGroup
from stoker.dataset.request import PlannedRead, Request, Shuffle, Table, check_fields
from stoker.dataset.scan import scan_keys
from stoker.features.base import Feature
from stoker.features.nested import override_fields
from stoker.formats.base import ListViews
from stoker.order.lanes import Blocks
from stoker.order.recent import Recent
from stoker.runtime import Runtime


@dataclass(frozen=True, eq=False)
class Pack(Node):
    """Rows of `length` tokens, assembled from the child's rows according to a plan."""

    child: Node
    options: PackOptions
    packed: Mapping[str, PackedField]
    plan: Plan
    field_features: Mapping[str, Feature]

    # Whether `fill` gives all the fields.
    fusable: ClassVar[bool] = True

    @property
    def length(self) -> int:
        return self.options.length

    @abstractmethod
    def as_released(self, child: Node) -> Node:
        """Returns these packs as release 0.1.0 planned them over `child`."""

    def __len__(self) -> int:
        return len(self.plan)

    @property
    def features(self) -> Mapping[str, Feature]:
        return self.field_features

    @property
    def children(self) -> Sequence[Node]:
        return (self.child,)

    def child_shuffle(self, shuffle: Shuffle | None) -> Shuffle | None:
        """Returns the shuffle under which the plan's rows are those of the child."""
        return None

    def _forward(self, request: Request, rows: Ints) -> Request:
        """Returns the request for the child's rows, with the keys that they were measured with."""
        fields, shuffle = request.fields, self.child_shuffle(request.shuffle)
        check_fields(fields or (), self.field_features)
        names = [name for name in self.packed if fields is None or name in fields]
        return Request(
            rows, scan_keys(rows), names, shuffle, runtime=request.runtime, for_pack=True
        )

    def fetch(self, request: Request) -> Table:
        names = list(self.field_features) if request.fields is None else request.fields
        check_fields(names, self.field_features)
        slots = np.arange(len(request.rows))
        columns = self.allocate(len(slots), names, request.runtime)
        errors = self.fill(request, request.rows, slots, request.shuffle, columns)
        features = {name: self.field_features[name] for name in names}
        table = Table(columns, features, slots, {}, set(names))
        table.drop(errors)
        return table

    def fill(
        self,
        request: Request,
        packs: Ints,
        slots: Ints,
        shuffle: Shuffle | None,
        columns: dict[str, NDArray[Any]],
    ) -> dict[int, Exception]:
        """Writes some packs into these slots of the columns, and returns the bad slots' errors."""
        names = [name for name in self.packed if name in columns]
        lists, layout, errors = self.read_packs(request, packs, slots, shuffle, names)
        self.write(names, lists, layout, columns, request.runtime)
        return errors

    @cached_property
    def field_types(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and the shape of each field of a pack."""
        types = {
            name: (spec.dtype, (self.length, *spec.shape)) for name, spec in self.packed.items()
        }
        return types | {name: (dtype, (self.length,)) for name, dtype in ADDED_FIELDS.items()}

    @cached_property
    def _row_types(self) -> dict[str, tuple[np.dtype[Any], tuple[int, ...], int]]:
        return {
            name: (np.dtype(dtype), shape, math.prod(shape) * np.dtype(dtype).itemsize)
            for name, (dtype, shape) in self.field_types.items()
        }

    def allocate(
        self, count: int, names: Sequence[str], runtime: Runtime
    ) -> dict[str, NDArray[Any]]:
        """Allocates the output arrays in one buffer, so that it is large enough to be recycled."""
        arrays, end = {}, 0
        for name in names:
            dtype, shape, row_bytes = self._row_types[name]
            arrays[name] = (count, *shape), dtype, end
            end += -(-count * row_bytes // 64) * 64  # Each array starts at a multiple of 64 bytes.
        buffer = runtime.empty((end,), np.uint8)
        return {
            name: np.ndarray(shape, dtype, buffer, start)
            for name, (shape, dtype, start) in arrays.items()
        }

    def read_packs(
        self, request: Request, packs: Ints, slots: Ints, shuffle: Shuffle | None, names: list[str]
    ) -> tuple[list[ListViews], Layout, dict[int, Exception]]:
        """Lays out some packs, and returns what `read_tokens` does for their pieces."""
        layout = self.plan.layout(packs, slots, shuffle)
        if not (names and len(layout.rows)):
            return [], layout, {}
        if shuffle != request.shuffle and self.child.uses_shuffle:
            request = replace(request, shuffle=shuffle)
        return self.read_tokens(request, layout, names)

    def read_tokens(
        self, request: Request, layout: Layout, names: list[str]
    ) -> tuple[list[ListViews], Layout, dict[int, Exception]]:
        """Reads the pieces' rows.

        Returns, for each field, the tokens of each good piece's row in the packed dtype. Then come
        the layout of the good pieces, and the errors of the bad packs by slot.
        """
        group = self._stored_groups.get(tuple(names), self._stored_group)
        if group and (lists := read_token_views(group, None, layout, request.runtime)):
            return lists, layout, {}
        return self._read_decoded(request, layout, names)

    def stored(self, names: Sequence[str]) -> StoredFields | None:
        """Returns where the tokens of these fields are stored, if they need no decoding."""
        return stored_tokens(self.child, {name: self.packed[name].dtype for name in names})

    @cached_property
    def _stored_groups(self) -> Recent[tuple[str, ...], StoredGroup | None]:
        return Recent(8)

    def _stored_group(self, names: Sequence[str]) -> StoredGroup | None:
        return (stored := self.stored(names)) and StoredGroup([stored])

    def _read_decoded(
        self, request: Request, layout: Layout, names: list[str]
    ) -> tuple[list[ListViews], Layout, dict[int, Exception]]:
        """Does the work of `read_tokens` by decoding the rows."""
        rows, piece_rows = np.unique(layout.rows, return_inverse=True)
        table = self.child.fetch_decoded(request := self._forward(request, rows))
        lists, rejected = token_lists(table, names)
        row_errors, pack_errors = table.errors, {}
        for index, (name, reason) in rejected.items():
            slot = int(table.slots[index])
            record = self.child.describe(rows[slot], request.shuffle)
            row_errors[slot] = bad_sample(record, name, reason)
        if row_errors:
            # A pack is bad if any of its rows is, and reports the first such row's error.
            is_bad = np.isin(piece_rows, list(row_errors))
            pack_errors = {
                int(layout.packs[i]): row_errors[piece_rows[i]]
                for i in np.flatnonzero(is_bad)[::-1]
            }
            layout, piece_rows = Layout(*(array[~is_bad] for array in layout)), piece_rows[~is_bad]
        indices, views = np.searchsorted(table.slots, piece_rows), []
        for name, tokens in lists.items():
            lengths = tokens.lengths[indices]
            if (changed := lengths != layout.lengths).any():
                record = self.child.describe(layout.rows[changed][0], request.shuffle)
                raise stale_lengths_error(
                    f"{record}: field {name!r} is not as long as when it was measured", "pack"
                )
            buffer, starts = self.as_packed_bytes(name, tokens.values), tokens.offsets[indices]
            dtype = np.dtype(self.packed[name].dtype)
            views.append(ListViews([buffer], dtype, starts * 0, starts, lengths))
        return views, layout, pack_errors

    def as_packed_bytes(self, name: str, tokens: NDArray[Any]) -> Bytes:
        """Converts one field's tokens to its packed dtype, and raises if that would change them."""
        dtype, shape, _, _ = self.packed[name]
        values = np.ascontiguousarray(tokens, dtype)
        is_equal = values.dtype == tokens.dtype or np.array_equal(values, tokens, equal_nan=True)
        if len(tokens) and not (is_equal and tokens.shape[1:] == shape):
            raise stale_lengths_error(
                f"Field {name!r} does not fit {dtype}, its measured dtype, or has another shape",
                "pack",
            )
        return _as_bytes(values)

    @cached_property
    def special_tokens(self) -> dict[str, tuple[bytes, bytes | None, bytes | None]]:
        """The bytes of each field's padding, its separator, and the first token of a segment."""
        tokens = {}
        for name, (dtype, shape, pad, separator) in self.packed.items():
            # A segment's first token must not be predicted from the segment before it.
            first = IGNORED_LABEL if holds_labels(name, dtype, shape) else None
            padding, *others = (
                None if value is None else np.full(shape, value, dtype).tobytes()
                for value in (pad, separator, first)
            )
            tokens[name] = padding or b"", others[0], others[1]
        return tokens

    def write(
        self,
        names: list[str],
        lists: list[ListViews],
        layout: Layout,
        columns: dict[str, NDArray[Any]],
        runtime: Runtime,
    ) -> None:
        """Writes the pieces' tokens, the added fields and the padding into the columns."""
        if len(layout.rows):
            fields = [
                (tokens, self.special_tokens[name], _as_bytes(columns[name]))
                for name, tokens in zip(names, lists, strict=True)
            ]
            with runtime.timed("decode"):
                _native.write_packs(layout, self.length, fields, *map(columns.get, ADDED_FIELDS))

    def planned_reads(self, request: Request) -> Iterator[PlannedRead]:
        rows = self.plan.layout(request.rows, request.rows, request.shuffle).rows
        return self.child.planned_reads(self._forward(request, np.unique(rows)))

    def config(self) -> dict[str, Any]:
        return with_view(self.child.config(), "pack", **self.settings())

    def settings(self) -> dict[str, Any]:
        """Returns this view's entries in `Dataset.config`."""
        settings = {"length": self.length, "packed": self.packed, "chosen": self.field_features}
        names = ["method", "overlong", "key", "on_error"] + ["overlap"] * self.options.overlap
        options = {name: getattr(self.options, name) for name in names}
        return {**settings, "options": options}

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        return replace(self, field_features=override_fields(self.field_features, overrides))

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        return self.child.blocks_in_use(list(self.packed))


def _as_bytes(array: NDArray[Any]) -> Bytes:
    return array.reshape(-1).view(np.uint8)
