"""The views that select rows, select fields and rename fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stoker.columns import Ints
from stoker.dataset.config import with_view
from stoker.dataset.node import Node, View
from stoker.dataset.request import Request, Shuffle, Table, check_fields
from stoker.errors import FieldError, OptionError, unknown_message
from stoker.features.base import Feature
from stoker.features.follow.base import has_followers
from stoker.features.follow.overrides import with_renamed_references
from stoker.order.lanes import Blocks
from stoker.storage.files import digest


@dataclass(frozen=True, eq=False)
class Select(View):
    """The given rows of the child, in the given order."""

    rows: Ints | range  # A range needs no memory for each row.
    filtered: bool = False  # Whether `filter` chose the rows by their values.

    preserves_values = True

    def __len__(self) -> int:
        return len(self.rows)

    def child_rows(self, rows: Ints) -> Ints:
        return _take(self.rows, rows)

    def forward(self, request: Request) -> Request:
        return replace(request, rows=self.child_rows(request.rows), shuffle=None)

    @property
    def blended(self) -> bool:
        return False

    @property
    def uses_shuffle(self) -> bool:
        return False

    def first_position(self, shuffle: Shuffle) -> int:
        return 0

    def as_stream(self) -> Node | None:
        return None

    def identity(self) -> Any:
        rows = self.rows
        if isinstance(rows, range):
            return ["select", rows.start, rows.step, len(rows), self.child.identity()]
        return ["select", digest(rows.astype("<i8").tobytes()), self.child.identity()]

    def config(self) -> dict[str, Any]:
        return with_view(self.child.config(), "select", rows=self.rows)

    @cached_property
    def blocks(self) -> Blocks | None:
        """The child's blocks carry over only if the selected rows are in ascending order."""
        blocks, rows = self.child.blocks, self.rows
        if blocks is None or not _is_ascending(rows):
            return None
        if isinstance(rows, range):
            # This counts the selected rows before each block, by a division that rounds up.
            starts = np.clip(-((rows.start - blocks.starts) // rows.step), 0, len(rows))
        else:
            starts = np.searchsorted(rows, blocks.starts)
        window_rows = (
            blocks.window_rows
            and len(rows)
            and (-(-blocks.window_rows * len(rows) // (int(rows[-1] - rows[0]) + 1)))
        )
        return replace(blocks, starts=np.unique(starts), window_rows=window_rows)

    @cached_property
    def _sorted(self) -> tuple[Select, Ints | range] | None:
        """Returns the same rows in the order of their blocks, and the place of each in this node.

        The result is None if the rows are in that order already, or if they have no blocks.
        """
        if self.blocks is not None:
            return None
        # A selection further down may have hidden the blocks.
        selections, node = [self], self.child
        while node.blocks is None:
            if not isinstance(node, View):
                return None
            if isinstance(node, Select):
                selections.append(node)
            node = node.child
        rows = self.rows
        if isinstance(rows, range) and len(selections) == 1:
            return Select(node, rows[::-1]), range(len(rows))[::-1]
        rows = np.arange(len(self))
        for selection in selections:
            rows = selection.child_rows(rows)
        places = np.argsort(rows, kind="stable")
        return Select(node, rows[places]), places

    def in_block_order(self) -> tuple[Blocks, Ints | range] | None:
        """Returns the blocks beneath the rows, and this node's row at each place in them."""
        ascending, places = self._sorted or (self, range(len(self)))
        return None if ascending.blocks is None else (ascending.blocks, places)

    def rows_at(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        if shuffle and shuffle.lanes and self._sorted:
            # A shuffle discards the order of the selection, so it can keep the blocks beneath it.
            ascending, places = self._sorted
            return _take(places, ascending.rows_at(positions, shuffle))
        return Node.rows_at(self, positions, shuffle)


def unshuffled(node: Node) -> Node:
    """Returns a node whose rows are those of `node[i]`, whatever the shuffle."""
    return Select(node, range(len(node))) if node.uses_shuffle or node.blended else node


def _is_ascending(rows: Ints | range) -> bool:
    return rows.step > 0 if isinstance(rows, range) else bool((np.diff(rows) >= 0).all())


def _take(rows: Ints | range, indices: Ints) -> Ints:
    return rows.start + indices * rows.step if isinstance(rows, range) else rows[indices]


def as_range(rows: Ints | range) -> Ints | range:
    """Converts evenly spaced rows to a range, so that equal selections have the same identity."""
    if len(rows) < 2:
        return range(rows[0], rows[0] + 1) if len(rows) else range(0)
    step = int(rows[1] - rows[0])
    if isinstance(rows, range) or (step and (np.diff(rows) == step).all()):
        return range(rows[0], rows[-1] + step, step)
    return rows


@dataclass(frozen=True, eq=False)
class SelectColumns(View):
    """The given fields of the child."""

    names: Sequence[str]

    preserves_values = True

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

    def has_valid_names(self) -> bool:
        return self.child.features.keys() >= set(self.names)

    def with_child_field(self, child: Node, field: str) -> Node:
        return replace(self, child=child, names=[*self.names, field])

    def config(self) -> dict[str, Any]:
        return with_view(self.child.config(), "select_columns", names=self.names)


@dataclass(frozen=True, eq=False)
class Rename(View):
    """The child's fields, some of them under new names."""

    new_names: Mapping[str, str]  # From each old name to the new one.

    preserves_values = True

    @cached_property
    def features(self) -> Mapping[str, Feature]:
        return self._renamed_features(self.child.features)

    @cached_property
    def _has_followers(self) -> bool:
        return has_followers(self.child.features)

    def _renamed_features(self, features: Mapping[str, Feature]) -> dict[str, Feature]:
        if self._has_followers:
            names = [*self.child.features, *self.new_names]
            features = with_renamed_references(features, names, lambda n: self.new_names.get(n, n))
        return self.renamed(features)

    def cache_key(self) -> Any:
        return self.new_names

    def config(self) -> dict[str, Any]:
        return with_view(self.child.config(), "rename_columns", new_names=self.new_names)

    def has_valid_names(self) -> bool:
        return self.child.features.keys() >= set(self.new_names)

    def renamed(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the mapping with its keys renamed, and raises if two keys would collide."""
        result: dict[str, Any] = {}
        for name, value in fields.items():
            new_name = self.new_names.get(name, name)
            if new_name in result:
                raise OptionError(
                    f"Two fields would be named {new_name!r}. Rename or leave out one."
                )
            result[new_name] = value
        return result

    def old_name(self, name: str) -> str:
        """Returns the child's name for one of this node's fields."""
        old = next((old for old, new in self.new_names.items() if new == name), None)
        if old is None and (name in self.new_names or not (self.opaque or name in self.features)):
            raise FieldError(unknown_message("field", name, self.features))
        return name if old is None else old

    def forward(self, request: Request) -> Request:
        if request.fields is None:
            return request
        return replace(request, fields=[self.old_name(name) for name in request.fields])

    def fetch(self, request: Request) -> Table:
        final_names = {
            old: request.final_names.get(new, new) for old, new in self.new_names.items()
        }
        table = super().fetch(replace(request, final_names={**request.final_names, **final_names}))
        if request.fields is None and len(table.slots):
            check_fields(self.new_names, table.columns)
        table.columns = self.renamed(table.columns)
        table.features = self._renamed_features(table.features)
        table.encoded = {self.new_names.get(name, name) for name in table.encoded}
        return table

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        names = [*self.features, *self.new_names.values()]
        overrides = with_renamed_references(overrides, names, self.old_name)
        return super().with_overrides(
            {self.old_name(name): override for name, override in overrides.items()}
        )
