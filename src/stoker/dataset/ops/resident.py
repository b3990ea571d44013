"""Reads the stored values of several nodes at once, past the views that leave them unchanged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stoker.columns import Ints, groups
from stoker.dataset.node import Node, View, unwrap_views
from stoker.dataset.ops.leaf import Leaf
from stoker.formats.resident import Resident, Together, resident_of


class RowMaps:
    """Translates the row numbers of several nodes. `steps[n]` has node n's functions, in order."""

    def __init__(self, steps: Sequence[Sequence[Callable[[Ints], Ints]]]) -> None:
        self._steps, self._any = steps, any(steps)

    def __call__(self, nodes: Ints | None, rows: Ints) -> Ints:
        if not self._any:
            return rows
        rows = rows.copy()
        for number, at in [(0, slice(None))] if nodes is None else groups(nodes):
            for step in self._steps[number]:
                rows[at] = step(rows[at])
        return rows


def row_steps(views: Sequence[View]) -> list[Callable[[Ints], Ints]]:
    """Returns the functions with which these views translate rows, if they do."""
    return [view.child_rows for view in views if type(view).child_rows is not View.child_rows]


class StoredFields(NamedTuple):
    """Where some fields of a node are stored."""

    leaf: Leaf
    names: Sequence[str]  # The leaf's names for them.
    resident: Resident
    steps: list[Callable[[Ints], Ints]]  # From the node's rows to those of the blocks.

    @classmethod
    def of(cls, node: Node, fields: Sequence[str]) -> StoredFields | None:
        """Returns None unless these are fields of a source that keeps its blocks in memory."""
        views, leaf = unwrap_views(node)
        if not (type(leaf) is Leaf and fields):
            return None
        names = fields
        for view in views:
            if not view.has_valid_names():
                return None
            names = view.child_fields(names) or ()
        if len(names) != len(fields) or not leaf.source.features.keys() >= set(names):
            return None
        if any(name in leaf.linked.places for name in names):
            return None
        if (resident := resident_of(leaf.source, names)) is None:
            return None
        renumbered = [] if resident.row_numbers is None else [resident.row_numbers.take]
        return cls(leaf, names, resident, [*row_steps(views), *renumbered])


class StoredGroup:
    """The fields of several nodes. A node that is None is never asked for."""

    def __init__(self, nodes: Sequence[StoredFields | None]) -> None:
        first = next(filter(None, nodes))
        self.together = Together([(node or first).resident for node in nodes])
        self._row_maps = RowMaps([node.steps if node else [] for node in nodes])

    def rows(self, nodes: Ints | None, rows: Ints) -> Ints:
        """Translates rows of the nodes into those that `together` takes."""
        return np.ascontiguousarray(self._row_maps(nodes, rows), np.int64)
