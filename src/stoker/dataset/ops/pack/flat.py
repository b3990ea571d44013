"""Packs of a flat stream of tokens, which are windows on its files and need no index.

The rows of such a source are arbitrary cuts, so they are not packed as documents. Each file is one
document instead, and pack k starts at token `k * (length - overlap)` of the joined files.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from stoker import _native
from stoker.dataset.node import Node, View, unwrap_views
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.ops.pack.layout import OrderedPlan
from stoker.dataset.ops.pack.node import Pack
from stoker.dataset.ops.pack.options import PackOptions
from stoker.dataset.ops.views import Rename, Select
from stoker.dataset.request import Request, Shuffle
from stoker.errors import OptionError
from stoker.formats.base import locate_rows
from stoker.formats.partitions import Partitioned
from stoker.formats.tokens.flat import DEFAULT_LENGTH, FlatTokens
from stoker.order.lanes import Blocks
from stoker.order.recent import Recent


def flat_pack(node: Node, options: PackOptions) -> Pack | None:
    """Returns packs of a flat stream or of a range of its rows, or None for any other node."""
    views, leaf = unwrap_views(node)
    if not isinstance(leaf, Leaf) or (options.method, options.overlong) != ("concat", "split"):
        return None
    if (source := _stream_of(leaf)) is None or not len(node):
        return None
    request = Request(np.array([0, len(node) - 1]), np.zeros(2, np.uint64), options.names)
    for view in views:
        if isinstance(view, Select) and not (isinstance(view.rows, range) and view.rows.step == 1):
            return None
        request = view.forward(request)
    if [*(request.fields or ())] != ["input_ids"]:
        return None
    if leaf.field_features["input_ids"] != source.features["input_ids"]:
        return None
    start, stop = source.before(request.rows + np.arange(2)).tolist()
    stride = options.length - options.overlap
    windows = source.windows(start, stop, options.length, stride, options.end_token)
    child: Node = Leaf.of(windows, leaf.origin)
    if (name := options.names[0]) != "input_ids":
        child = Rename(child, {"input_ids": name})
    packed = options.packed({name: (source.dtype.name, ())})
    plan = WindowPlan(windows, options.length, stride)
    return FlatPack(child, options, packed, plan, options.features(packed))


def check_rows_are_documents(node: Node, fields: Sequence[str] | None) -> None:
    """Raises if these fields come from a stream that Stoker cut into rows at arbitrary places.

    Packs of those rows would stop attention, and put a separator, in the middle of documents.
    """
    if isinstance(node, Leaf):
        if (
            (source := _stream_of(node)) is not None
            and (fields is None or "input_ids" in fields)
            and node.origin.get("options", {}).get("length") is None
            and (np.diff(source.file_starts) > 1).any()
        ):
            raise OptionError(
                f"{source.files.label(0)} is one stream of tokens, but this pack would end a "
                f"document after every {DEFAULT_LENGTH:,} of them. Pack the opened dataset, or a "
                'range of its rows, with method="concat", and then map, filter or blend the packs. '
                "If the file holds samples of one length, pass length= to open."
            )
    elif not isinstance(node, Pack):
        for child in node.children:
            check_rows_are_documents(
                child, node.child_fields(fields) if isinstance(node, View) else fields
            )


def _stream_of(leaf: Leaf) -> FlatTokens | None:
    source = leaf.source.inner if isinstance(leaf.source, Partitioned) else leaf.source
    return source if isinstance(source, FlatTokens) else None


@dataclass(frozen=True, eq=False)
class WindowPlan(OrderedPlan):
    """Each pack is one window. It has a piece for each file that the window touches."""

    windows: FlatTokens
    length: int
    stride: int
    _orders: Recent[None, _native.PackOrder] = field(default_factory=lambda: Recent(1))

    def __len__(self) -> int:
        beyond_first = int(self.windows.token_starts[-1]) - self.length
        return 1 + max(-(-beyond_first // self.stride), 0)

    def order(self, shuffle: Shuffle | None) -> _native.PackOrder:
        return self._orders.get(None, self._order)

    def _order(self, _: None) -> _native.PackOrder:
        windows = self.windows
        numbers = np.flatnonzero(np.diff(windows.token_starts))  # The files that have tokens.
        starts = windows.token_starts[np.append(numbers, -1)]
        ends = starts[:-1] + windows.arrays.counts[numbers]
        rows = windows.file_starts[numbers] - windows.first_windows[numbers]
        sizes = len(self), self.length, self.stride
        return _native.PackOrder.of_files(sizes, (starts, ends, rows))


@dataclass(frozen=True, eq=False)
class FlatPack(Pack):
    """Packs whose child has one row for each piece."""

    plan: WindowPlan

    def as_released(self, child: Node) -> Node:
        return self  # Release 0.1.0 did not read token files.

    def identity(self) -> Any:
        return ["flat pack", self.child.identity()]

    @cached_property
    def blocks(self) -> Blocks | None:
        if (blocks := self.child.blocks) is None:
            return None
        windows = self.plan.windows
        numbers, places = locate_rows(windows.file_starts, blocks.starts[:-1])
        starts = np.minimum(windows.first_windows[numbers] + places, len(self))
        return replace(blocks, starts=np.union1d(starts, [0, len(self)]))

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        return [] if self.blocks is None else [self.blocks]
