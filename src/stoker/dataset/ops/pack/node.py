"""The node whose rows are packs of its child's tokens."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker import _native, memory
from stoker.columns import Bytes, Ints, offsets_of
from stoker.dataset.node import Node, bad_sample
from stoker.dataset.ops.pack.tokens import lists_of, read_token_views, stale
from stoker.dataset.request import PlannedRead, Request, Table, check_fields
from stoker.dataset.scan import scan_keys
from stoker.features.base import Feature
from stoker.features.nested import override_fields
from stoker.formats.base import ListViews
from stoker.order.lanes import Blocks
from stoker.storage.index import Index, MemoryIndex

ADDED_FIELDS = {"position_ids": "int32", "segment_ids": "int32", "mask": "bool"}
# Packs at a block's edge also read the neighbouring block. Joining small blocks makes that rare.
_BLOCK_TOKENS = 1 << 22
# Added to places in a plan, these reach a pack's two bounds and a piece's four numbers.
_BOUNDS, _PIECE_FIELDS = np.arange(2)[:, None], np.arange(4)[:, None]


class Packed(NamedTuple):
    """How one field is packed."""

    dtype: str
    shape: tuple[int, ...]  # Of one token.
    pad: float
    separator: float | None


class Layout(NamedTuple):
    """The pieces of some packs."""

    packs: Ints  # The place in the request of each piece's pack.
    segments: Ints  # Its number in that pack, from 1.
    places: Ints  # Of its first token, among the tokens of all the packs.
    sizes: Ints
    rows: Ints
    starts: Ints  # Of the piece in its row.
    lengths: Ints  # Of the whole row, as it was measured.


@dataclass(frozen=True, eq=False)
class Pack(Node):
    child: Node
    length: int
    packed: Mapping[str, Packed]
    plan: Index | MemoryIndex
    chosen: Mapping[str, Feature]
    options: Mapping[str, Any]  # What the plan was made with, for `Dataset.config`.

    def __len__(self) -> int:
        return self.plan.length("firsts") - 1

    @property
    def features(self) -> Mapping[str, Feature]:
        return self.chosen

    @property
    def children(self) -> Sequence[Node]:
        return (self.child,)

    def _layout(self, numbers: Ints, packs: Ints) -> Layout:
        firsts, stops = self.plan.take("firsts", numbers + _BOUNDS)
        counts = stops - firsts
        leads = (counts.cumsum() - counts).repeat(counts)  # The first piece of each piece's pack.
        segments = np.arange(len(leads)) - leads
        pieces = firsts.repeat(counts) + segments
        rows, starts, sizes, lengths = self.plan.take("pieces", 4 * pieces + _PIECE_FIELDS)
        packs, before = packs.repeat(counts), sizes.cumsum() - sizes
        places = packs * self.length + before - before[leads]
        return Layout(packs, segments + 1, places, sizes, rows, starts, lengths)

    def _forward(self, request: Request, rows: Ints) -> Request:
        """Rows are read just as they were when measured, whatever the epoch."""
        fields = request.fields
        check_fields(fields or (), self.chosen)
        names = [name for name in self.packed if fields is None or name in fields]
        return Request(rows, scan_keys(rows), names, runtime=request.runtime)

    def fetch(self, request: Request) -> Table:
        return self.fetch_together(request, [(self, request.rows, np.arange(len(request.rows)))])

    def fetch_together(self, request: Request, parts: Iterable[tuple[Pack, Ints, Ints]]) -> Table:
        """One table from nodes that are `alike`, each with its packs and their places in it.

        Tokens are written straight to where they belong, which spares a blend most of its work.
        """
        names = list(self.chosen) if request.fields is None else request.fields
        check_fields(names, self.chosen)
        columns = self._blank(len(request.rows), names)
        errors: dict[int, Exception] = {}
        layouts = [(node, node._layout(numbers, places), places) for node, numbers, places in parts]
        for node, layout, _ in layouts:
            errors |= node._write(request, layout, columns)
        with request.runtime.timed("decode"):
            self._finish(len(request.rows), layouts, columns)
        features = {name: self.chosen[name] for name in names}
        slots = np.arange(len(request.rows))
        table = Table({name: columns[name] for name in names}, features, slots, {}, set(names))
        table.drop(errors)
        return table

    def alike(self, other: Node) -> bool:
        return isinstance(other, Pack) and (self._forms, self.chosen) == (
            other._forms,
            other.chosen,
        )

    @cached_property
    def _forms(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and the shape of each field of a pack."""
        forms = {name: (one.dtype, (self.length, *one.shape)) for name, one in self.packed.items()}
        return forms | {name: (dtype, (self.length,)) for name, dtype in ADDED_FIELDS.items()}

    def _blank(self, count: int, names: Sequence[str]) -> dict[str, NDArray[Any]]:
        """The arrays share one allocation, which is large enough to be used again."""
        forms = {name: self._forms[name] for name in names}
        sizes = [
            count * math.prod(shape) * np.dtype(kind).itemsize for kind, shape in forms.values()
        ]
        starts = offsets_of([size + -size % 64 for size in sizes]).tolist()
        whole = memory.empty((starts[-1],), np.uint8)
        return {
            name: whole[start : start + size].view(dtype).reshape(count, *shape)
            for (name, (dtype, shape)), start, size in zip(
                forms.items(), starts, sizes, strict=False
            )
        }

    def _write(
        self, request: Request, layout: Layout, columns: dict[str, NDArray[Any]]
    ) -> dict[int, Exception]:
        """Copies the pieces' tokens into the columns, and gives the faults of bad packs."""
        names = [name for name in self.packed if name in columns]
        if not (names and len(layout.rows)):
            return {}
        errors: dict[int, Exception] = {}
        lists = self._borrow(request, layout, names)
        if lists is None:
            lists, layout, errors = self._read(request, layout, names)
        with request.runtime.timed("decode"):
            for name, tokens in zip(names, lists, strict=True):
                self._fill(name, tokens, layout, columns[name])
        return errors

    def _borrow(self, request: Request, layout: Layout, names: list[str]) -> list[ListViews] | None:
        """The row of each piece in place, so that its tokens are copied once."""
        # Nothing that lends draws random numbers, so any keys will do.
        asked = Request(layout.rows, layout.rows.view(np.uint64), names, runtime=request.runtime)
        lists = read_token_views(self.child, asked)
        if lists is None:
            return None
        for name, tokens in zip(names, lists, strict=True):
            if tokens.dtype != self.packed[name].dtype or (tokens.lengths != layout.lengths).any():
                return None
        return lists

    def _read(
        self, request: Request, layout: Layout, names: list[str]
    ) -> tuple[list[ListViews], Layout, dict[int, Exception]]:
        """The decoded row of each good piece, those pieces, and the faults of the other packs."""
        rows, of_piece = np.unique(layout.rows, return_inverse=True)
        table = self.child.fetch_decoded(self._forward(request, rows))
        lists, unfit = lists_of(table, names)
        bad, errors = table.errors, {}
        for index, (name, reason) in unfit.items():
            slot = int(table.slots[index])
            bad[slot] = bad_sample(self.child.describe(rows[slot]), name, reason)
        if bad:  # A pack is as bad as any row in it.
            spoilt = np.isin(of_piece, list(bad))
            errors = {int(layout.packs[i]): bad[of_piece[i]] for i in np.flatnonzero(spoilt)[::-1]}
            layout, of_piece = Layout(*(array[~spoilt] for array in layout)), of_piece[~spoilt]
        indices, found = np.searchsorted(table.slots, of_piece), []
        for name, tokens in lists.items():
            lengths = tokens.lengths[indices]
            if (changed := lengths != layout.lengths).any():
                record = self.child.describe(layout.rows[changed][0])
                raise stale(f"{record}: field {name!r} is not as long as when measured", "pack")
            values = np.ascontiguousarray(tokens.values, self.packed[name].dtype)
            kept = values.dtype == tokens.values.dtype
            if not (kept or np.array_equal(values, tokens.values, equal_nan=True)):
                raise stale(f"Field {name!r} does not fit {values.dtype}, as measured", "pack")
            starts = tokens.offsets[indices]
            found.append(ListViews([_bytes(values)], values.dtype, starts * 0, starts, lengths))
        return found, layout, errors

    def _fill(self, name: str, tokens: ListViews, layout: Layout, out: NDArray[Any]) -> None:
        _, shape, _, separator = self.packed[name]
        sizes = layout.sizes
        if separator is not None:  # It ends each piece that goes past the end of its row.
            sizes = np.minimum(sizes, layout.lengths - layout.starts)
            flat = out.reshape(len(out) * self.length, *shape)
            flat[(layout.places + sizes)[sizes < layout.sizes]] = separator
        runs = tokens.starts + layout.starts, sizes, layout.places
        width = out.itemsize * math.prod(shape)
        _native.copy_runs(tokens.buffers, tokens.which, runs, width, _bytes(out))

    def _finish(
        self, count: int, layouts: list[tuple[Pack, Layout, Ints]], columns: dict[str, NDArray[Any]]
    ) -> None:
        """Writes the added fields and the padding, each place once."""
        heads = zip(*(layout[:4] for _, layout, _ in layouts), strict=True)
        packs, segments, places, sizes = map(np.concatenate, heads)
        if "position_ids" in columns:
            counting = np.arange(self.length, dtype=np.int32)
            _repeat(counting, sizes, places, columns["position_ids"])
        if "segment_ids" in columns:
            _native.fill_runs(segments, sizes, places, columns["segment_ids"].reshape(-1))
        if "mask" in columns:
            columns["mask"].fill(True)
        gaps = self.length - np.bincount(packs, sizes, count).astype(np.int64)
        for node, _, own in layouts if gaps.any() else ():
            if len(short := own[gaps[own] > 0]):
                sizes = gaps[short]
                for name, out in columns.items():
                    pad = node.packed[name].pad if name in node.packed else 0
                    padding = np.full((sizes.max(), *out.shape[2:]), pad, out.dtype)
                    _repeat(padding, sizes, (short + 1) * self.length - sizes, out)

    def planned_reads(self, request: Request) -> Iterator[PlannedRead]:
        rows = self._layout(request.rows, request.rows).rows
        return self.child.planned_reads(self._forward(request, np.unique(rows)))

    def identity(self) -> Any:
        return ["pack", self.length, self.plan.meta["digest"], self.child.identity()]

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        return replace(self, chosen=override_fields(self.chosen, overrides))

    @cached_property
    def blocks(self) -> Blocks | None:
        if (inner := self.child.blocks) is None:
            return None
        starts = np.searchsorted(self.plan["leads"], inner.starts[:-1])
        _, kept = np.unique(starts * self.length // _BLOCK_TOKENS, return_index=True)
        return self._widened(inner, np.union1d(starts[kept], [0, len(self)]))

    def _widened(self, inner: Blocks, starts: Ints) -> Blocks:
        """Blocks of packs, each of which needs some of the inner blocks and a neighbour."""
        needed = -(-(len(inner.starts) - 1) // (len(starts) - 1)) + 1
        return replace(inner, starts=starts, largest_bytes=inner.largest_bytes * needed)

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        found = self.child.blocks_in_use(list(self.packed))
        own = self.blocks
        return found if own is None else [self._widened(inner, own.starts) for inner in found]


def _bytes(array: NDArray[Any]) -> Bytes:
    return array.reshape(-1).view(np.uint8)


def _repeat(tokens: NDArray[Any], sizes: Ints, places: Ints, out: NDArray[Any]) -> None:
    """Writes the first `sizes[i]` of the tokens at each of the places."""
    runs = np.zeros_like(sizes), sizes, places
    _native.copy_runs([_bytes(tokens)], None, runs, tokens[:1].nbytes, _bytes(out))
