"""Order algorithm 1, in which the states that release 0.1.0 saved go on.

`in_released_order` rewrites a dataset's nodes when such a state is loaded. Nothing else uses this
module. Saved states depend on these exact results, so they must not change.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stoker import _native
from stoker.columns import Ints, groups, offsets_of
from stoker.dataset.node import Node, View, tree
from stoker.dataset.ops.blend.draws import Draws, Name, Route
from stoker.dataset.ops.blend.node import Blend, blend_of
from stoker.dataset.ops.bucket import Bucket, SelectedLengths, bucket, preserve_bucketing
from stoker.dataset.ops.exclude import Exclude
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.ops.pack.node import Pack
from stoker.dataset.ops.views import Select, as_range
from stoker.dataset.request import Request, Shuffle
from stoker.order.keys import key_of, mix, permute
from stoker.order.lanes import Blocks, shuffled_blocks


def in_released_order(node: Node) -> Node:
    """Returns a node with the identity and the order that release 0.1.0 gave this one."""
    match node:
        case Leaf():
            return _Shuffled(node)
        case Blend():
            return _blend(node)
        case Pack():
            return _Shuffled(node.as_released(in_released_order(node.child)))
        case Select():
            return _Shuffled(_select(node))
        case Exclude():
            return _Shuffled(replace(node, child=in_released_order(node.child)))
        case Bucket():
            return _bucket(node)
        case View():
            return replace(node, child=in_released_order(node.child))
    return node


def selection_difference(node: Node) -> str | None:
    """Says why `select` or `filter` may have chosen other rows in that release."""
    for select in (step for step in tree(node) if isinstance(step, Select)):
        for step in tree(select):
            if isinstance(step, Pack) and step.digest() != in_released_order(step).digest():
                return (
                    "it added a separator to rows that already end in one, and so had other packs"
                )
        if any(isinstance(step, Blend) for step in tree(select)):
            return "it had the unshuffled rows of a blend in another order"
    return None


def selects_from_blend(node: Node) -> bool:
    """Whether `select` chose rows of a blend by their numbers, which were other rows then."""
    selects = (step for step in tree(node) if isinstance(step, Select) and not step.filtered)
    return any(isinstance(step, Blend) for select in selects for step in tree(select))


def _blend(node: Blend) -> _Blend:
    """Works out the shares again, because a packed source may have had more rows."""
    sources = tuple(map(in_released_order, node.sources))
    if node.proportions is None:
        return _Blend(sources, node.shares, node.names, node.phases)
    counts = node.proportions.counts([len(source) for source in sources])
    phase = node.phases[0]._replace(length=sum(counts))
    return _Blend(sources, tuple(counts), node.names, (phase,))


def _select(node: Select) -> Select:
    """Renumbers what `filter` chose from a blend, whose unshuffled rows were in another order."""
    child = in_released_order(node.child)
    if not (node.filtered and (blend := blend_of(node.child)) and (released := blend_of(child))):
        return replace(node, child=child)
    kept = np.zeros(len(released), bool)
    chosen = {route.source: route.rows for route in blend.routes(np.asarray(node.rows), None)}
    for route in released.routes(np.arange(len(released)), None):
        kept[route.indices] = np.isin(route.rows, chosen.get(route.source, ()))
    return replace(node, child=child, rows=as_range(np.flatnonzero(kept)))


def _bucket(node: Bucket) -> Node:
    if isinstance(node.lengths, SelectedLengths):
        result = preserve_bucketing(_select(node.lengths.select))
        assert isinstance(result, Bucket)
        return replace(result, child=_Shuffled(result.child))
    child = in_released_order(node.child)
    if any(isinstance(step, Blend | Pack) for step in tree(node)):
        return bucket(child, node.column, node.window, node.group, node.key)
    return replace(node, child=child)


@dataclass(frozen=True, eq=False)
class _Shuffled(View):
    """Shuffles the child's unshuffled rows, in lanes that lie one after another."""

    preserves_values = True

    @property
    def uses_shuffle(self) -> bool:
        return False

    def config(self) -> dict[str, Any]:
        return self.child.config()

    def forward(self, request: Request) -> Request:
        return replace(request, shuffle=None)

    @cached_property
    def blocks(self) -> Blocks | None:
        if (blocks := self.child.blocks) is None or blocks.released_starts is None:
            return blocks
        return replace(blocks, starts=blocks.released_starts, released_starts=None)

    def rows_at(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        if shuffle is None:
            return positions
        if not shuffle.lanes or (blocks := self.blocks) is None:
            return permute(positions, len(self), shuffle.key)
        order, starts = shuffled_blocks(blocks, shuffle.key)
        lane_length, remainder = divmod(int(starts[-1]), shuffle.lanes)
        turn, lane = np.divmod(positions, shuffle.lanes)
        lane_start = lane * lane_length + np.minimum(lane, remainder)
        lane_stop = lane_start + lane_length + (lane < remainder)
        index = lane_start + turn
        block = np.searchsorted(starts, index, "right") - 1
        start = np.maximum(starts[block], lane_start)
        stop = np.minimum(starts[block + 1], lane_stop)
        index = start + permute(index - start, stop - start, mix(shuffle.key, start))
        return blocks.starts[order[block]] + index - starts[block]


@dataclass(frozen=True, eq=False)
class _Blend(Blend):
    """A blend in which each epoch has exactly the sources' shares."""

    def identity(self) -> Any:
        return ["blend", self.shares, [source.identity() for source in self.sources]]

    def drawn(self, position: int, shuffle: Shuffle | None) -> dict[Name, int]:
        """Estimates the draws from the shares."""
        rows = (shuffle.epoch if shuffle else 0) * len(self) + position
        shares = zip(self.names, self.shares, strict=True)
        return {name: rows * share // len(self) for name, share in shares}

    def draws(self, rows: Ints, shuffle: Shuffle | None) -> Draws:
        return Draws.of(self.routes(rows, shuffle), len(rows))

    def routes(self, rows: Ints, shuffle: Shuffle | None) -> Iterator[Route]:
        key, lanes = (shuffle.key, shuffle.lanes) if shuffle else (0, 0)
        sources, numbers = _native.released_blend_draws(
            np.ascontiguousarray(rows), offsets_of(self.shares), max(lanes, 1), key_of("blend", key)
        )
        for source, indices in groups(sources):
            node = self.sources[source]
            if shuffle is None:
                yield Route(source, indices, node.rows_at(numbers[indices] % len(node), None), None)
            else:
                yield from self._shuffled_routes(source, indices, numbers[indices], shuffle)

    def _shuffled_routes(
        self, source: int, indices: Ints, numbers: Ints, shuffle: Shuffle
    ) -> Iterator[Route]:
        """Finds a source's rows, given their `numbers` among the rows that it gives this epoch.

        Each epoch first makes as many complete passes as fit, which form the series "whole". The
        other draws come from the series "rest", which continues where the last epoch stopped.
        """
        node, epoch = self.sources[source], shuffle.epoch
        whole_passes, rest_rows = divmod(self.shares[source], size := len(node))
        rest_passes, rest_offset = divmod(epoch * rest_rows, size)
        numbers = np.where(numbers < whole_passes * size, numbers, numbers + rest_offset)
        passes, positions = np.divmod(numbers, size)
        rows = np.empty_like(numbers)
        for number, in_pass in groups(passes):
            series, first = (
                ("whole", epoch * whole_passes)
                if number < whole_passes
                else ("rest", rest_passes - whole_passes)
            )
            seed = key_of(shuffle.seed, source, series)
            pass_shuffle = Shuffle.of(seed, first + number, shuffle.lanes)
            rows[in_pass] = node.rows_at(positions[in_pass], pass_shuffle)
            if node.blended:
                yield Route(source, indices[in_pass], rows[in_pass], pass_shuffle)
        if not node.blended:
            yield Route(source, indices, rows, None)
