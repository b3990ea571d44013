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
from stoker.columns import Ints, Ragged, offsets_of, runs
from stoker.dataset.derived import Held
from stoker.dataset.node import Node, Reach, Request, Table, bad_sample, check_fields
from stoker.dataset.scan import scan_keys
from stoker.dataset.tokens import lists_of
from stoker.errors import OptionError
from stoker.features.base import Feature
from stoker.features.nested import override_fields
from stoker.order.lanes import Blocks
from stoker.storage.index import Index

ADDED_FIELDS = {"position_ids": "int32", "segment_ids": "int32", "mask": "bool"}
# Packs at a block's edge also read the neighbouring block. Joining small blocks makes that rare.
_BLOCK_TOKENS = 1 << 22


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
    plan: Index | Held
    chosen: Mapping[str, Feature]
    options: Mapping[str, Any]  # What the plan was made with, for `Dataset.config`.

    def __len__(self) -> int:
        return len(self.plan["firsts"]) - 1

    @property
    def features(self) -> Mapping[str, Feature]:
        return self.chosen

    @property
    def children(self) -> Sequence[Node]:
        return (self.child,)

    def _layout(self, numbers: Ints, packs: Ints) -> Layout:
        firsts = self.plan["firsts"][numbers]
        counts = self.plan["firsts"][numbers + 1] - firsts
        packs, pieces = np.repeat(packs, counts), runs(firsts, counts)
        rows, starts, sizes, lengths = self.plan["pieces"].reshape(-1, 4)[pieces].T.copy()
        segments = pieces - np.repeat(firsts, counts)
        before = offsets_of(sizes)[:-1]
        places = packs * self.length + before - before[np.arange(len(pieces)) - segments]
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
        faults: dict[int, Exception] = {}
        for node, numbers, places in parts:
            faults |= node._write(request, node._layout(numbers, places), places, columns)
        if "mask" in columns:
            np.greater(columns["segment_ids"], 0, out=columns["mask"])
        features = {name: self.chosen[name] for name in names}
        slots = np.arange(len(request.rows))
        table = Table({name: columns[name] for name in names}, features, slots, {}, set(names))
        table.drop(faults)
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
        forms = {name: self._forms[name] for name in [*names, *["segment_ids"] * ("mask" in names)]}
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
        self, request: Request, layout: Layout, places: Ints, columns: dict[str, NDArray[Any]]
    ) -> dict[int, Exception]:
        rows, of_piece = np.unique(layout.rows, return_inverse=True)
        lists, indices, bad = self._read(self._forward(request, rows))
        faults: dict[int, Exception] = {}
        if bad:  # A pack is as bad as any row in it.
            spoilt = np.isin(of_piece, list(bad))
            faults = {int(layout.packs[i]): bad[of_piece[i]] for i in np.flatnonzero(spoilt)[::-1]}
            layout, of_piece = Layout(*(array[~spoilt] for array in layout)), of_piece[~spoilt]
        with request.runtime.timed("decode"):
            filled = np.bincount(layout.packs, layout.sizes, len(request.rows))
            if len(short := places[filled[places] < self.length]):
                for name, out in columns.items():
                    out[short] = self.packed[name].pad if name in self.packed else 0
            for name, tokens in lists.items():
                self._fill(name, tokens, indices[of_piece], layout, columns[name])
            for name, firsts, step in (
                ("position_ids", np.zeros_like(layout.sizes), 1),
                ("segment_ids", layout.segments, 0),
            ):
                if name in columns:
                    _native.count_runs(
                        firsts, step, layout.sizes, layout.places, columns[name].ravel()
                    )
        return faults

    def _read(self, request: Request) -> tuple[dict[str, Ragged], Ints, dict[int, Exception]]:
        """The tokens of the good rows, each row's index among those, and the others' faults."""
        indices = np.zeros(len(request.rows), np.int64)
        if not (request.fields and len(request.rows)):
            nothing = Ragged(np.empty(0), np.zeros(1, np.int64))
            return dict.fromkeys(request.fields or (), nothing), indices, {}
        table = self.child.decoded(request)
        lists, unfit = lists_of(table, request.fields)
        for index, (name, reason) in unfit.items():
            slot = int(table.slots[index])
            table.faults[slot] = bad_sample(self.child.describe(request.rows[slot]), name, reason)
        indices[table.slots] = np.arange(len(table.slots))
        return lists, indices, table.faults

    def _fill(
        self, name: str, tokens: Ragged, indices: Ints, layout: Layout, out: NDArray[Any]
    ) -> None:
        dtype, shape, _, separator = self.packed[name]
        firsts = tokens.offsets[indices]
        if (changed := tokens.offsets[indices + 1] - firsts != layout.lengths).any():
            raise OptionError(
                f"{self.child.describe(layout.rows[changed][0])}: field {name!r} is not as long "
                "as when the packs were planned. If a function has changed, give pack a new key. "
                "A function must not let a row's length depend on chance or on its batch."
            )
        out = out.reshape(len(out) * self.length, *shape)
        # A piece that goes past the end of its row ends with the separator.
        sizes = np.minimum(layout.sizes, layout.lengths - layout.starts)
        width = out.itemsize * math.prod(shape)
        _native.copy_runs(
            np.ascontiguousarray(tokens.values, dtype).reshape(-1).view(np.uint8),
            (firsts + layout.starts) * width,
            sizes * width,
            layout.places * width,
            out.reshape(-1).view(np.uint8),
        )
        if separator is not None:
            out[(layout.places + sizes)[sizes < layout.sizes]] = separator

    def reach(self, request: Request) -> Iterator[Reach]:
        rows = self._layout(request.rows, request.rows).rows
        return self.child.reach(self._forward(request, np.unique(rows)))

    def identity(self) -> Any:
        return ["pack", self.length, self.plan.meta["digest"], self.child.identity()]

    def decoding(self, overrides: Mapping[str, Any]) -> Node:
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
