"""Views that choose rows, or choose and rename fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stoker.columns import Ints
from stoker.dataset.node import Node, View
from stoker.dataset.request import Request, Shuffle, Table, check_fields
from stoker.errors import FieldError, OptionError, unknown_message
from stoker.features.base import Feature
from stoker.order.lanes import Blocks
from stoker.storage.files import digest


@dataclass(frozen=True, eq=False)
class Select(View):
    rows: Ints | range  # A range takes no memory, however long.

    def __len__(self) -> int:
        return len(self.rows)

    def beneath(self, chosen: Ints) -> Ints:
        """Rows of this node as rows of its child."""
        rows = self.rows
        return rows.start + chosen * rows.step if isinstance(rows, range) else rows[chosen]

    def forward(self, request: Request) -> Request:
        return replace(request, rows=self.beneath(request.rows), shuffle=None)

    @property
    def blended(self) -> bool:
        return False

    def identity(self) -> Any:
        rows = self.rows
        if isinstance(rows, range):
            return ["select", rows.start, rows.step, len(rows), self.child.identity()]
        return ["select", digest(rows.astype("<i8").tobytes()), self.child.identity()]

    @cached_property
    def blocks(self) -> Blocks | None:
        blocks, rows = self.child.blocks, self.rows
        if blocks is None:
            return None
        if isinstance(rows, range) and rows.step > 0:
            starts = np.clip(-((rows.start - blocks.starts) // rows.step), 0, len(rows))
        elif isinstance(rows, np.ndarray) and (np.diff(rows) >= 0).all():
            starts = np.searchsorted(rows, blocks.starts)
        else:
            return None
        return replace(blocks, starts=np.unique(starts))

    def rows_at(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        return Node.rows_at(self, positions, shuffle)


def as_range(rows: Ints | range) -> Ints | range:
    """Evenly spaced rows as a range, so that one selection has one identity however it is spelt."""
    if len(rows) < 2:
        return range(rows[0], rows[0] + 1) if len(rows) else range(0)
    step = int(rows[1] - rows[0])
    if isinstance(rows, range) or (step and (np.diff(rows) == step).all()):
        return range(rows[0], rows[-1] + step, step)
    return rows


@dataclass(frozen=True, eq=False)
class SelectColumns(View):
    names: Sequence[str]

    @property
    def features(self) -> Mapping[str, Feature]:
        known = self.child.features
        return {name: known[name] for name in self.names if name in known}

    def forward(self, request: Request) -> Request:
        if request.fields is None:
            return replace(request, fields=self.names)
        check_fields(request.fields, dict.fromkeys(self.names))
        return request

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        check_fields(overrides, dict.fromkeys(self.names))
        return super().with_overrides(overrides)


@dataclass(frozen=True, eq=False)
class Rename(View):
    new_names: Mapping[str, str]

    @cached_property
    def features(self) -> Mapping[str, Feature]:
        return self.renamed(self.child.features)

    def settings(self) -> Any:
        return self.new_names

    def renamed(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for name, value in fields.items():
            new = self.new_names.get(name, name)
            if new in result:
                raise OptionError(f"Two fields would be named {new!r}. Rename or leave out one.")
            result[new] = value
        return result

    def old_name(self, name: str) -> str:
        old = next((old for old, new in self.new_names.items() if new == name), None)
        if old is None and (name in self.new_names or not (self.maps or name in self.features)):
            raise FieldError(unknown_message("field", name, self.features))
        return name if old is None else old

    def forward(self, request: Request) -> Request:
        if request.fields is None:
            return request
        return replace(request, fields=[self.old_name(name) for name in request.fields])

    def fetch(self, request: Request) -> Table:
        table = super().fetch(request)
        if request.fields is None and len(table.slots):
            check_fields(self.new_names, table.columns)
        table.columns, table.features = self.renamed(table.columns), self.renamed(table.features)
        table.encoded = {self.new_names.get(name, name) for name in table.encoded}
        return table

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        return super().with_overrides({self.old_name(name): new for name, new in overrides.items()})
