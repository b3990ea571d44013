"""The node that mixes several others."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from stoker.columns import Ints, groups, offsets_of
from stoker.dataset.merge import merge
from stoker.dataset.node import Node
from stoker.dataset.ops.blend.schema import Member, Schema, unite
from stoker.dataset.ops.pack.node import Pack
from stoker.dataset.request import PlannedRead, Request, Shuffle, Table, check_fields
from stoker.features.base import Feature
from stoker.order.blend import draws, passes
from stoker.order.keys import key_of
from stoker.order.lanes import Blocks

_MOST_BLOCKS = 1 << 18


class Route(NamedTuple):
    """Some slots of a blend as rows of one source."""

    source: int
    places: Ints
    rows: Ints
    shuffle: Shuffle | None

    def request(self, whole: Request) -> Request:
        return replace(whole, rows=self.rows, keys=whole.keys[self.places], shuffle=self.shuffle)


@lru_cache(4096)
def _shuffle_of(seed: int, source: int, series: str, number: int, lanes: int) -> Shuffle:
    """The shuffle of one pass over a source, which every batch asks for."""
    return Shuffle.of(key_of(seed, source, series), number, lanes)


@dataclass(frozen=True, eq=False)
class Blend(Node):
    """Its rows are slots. What fills one depends on the shuffle, so a shuffle moves no slot."""

    sources: tuple[Node, ...]
    shares: tuple[int, ...]  # The slots that each source fills in an epoch.

    def __len__(self) -> int:
        return int(self._offsets[-1])

    @cached_property
    def _offsets(self) -> Ints:
        return offsets_of(self.shares)

    @property
    def children(self) -> Sequence[Node]:
        return self.sources

    @cached_property
    def maps(self) -> int:
        return super().maps

    @cached_property
    def sliceable(self) -> bool:
        """Where sources differ, the form of a column depends on which of them it draws on."""
        first = self.sources[0].features
        return super().sliceable and all(source.features == first for source in self.sources)

    @property
    def blended(self) -> bool:
        return True

    @cached_property
    def features(self) -> Mapping[str, Feature]:
        return unite([source.features for source in self.sources])

    @cached_property
    def _schema(self) -> Schema:
        return Schema.of(self.sources)

    def member(self, source: int) -> Member:
        """One source, with the fields of the blend."""
        return Member(self.sources[source], self._schema, source)

    def rows_at(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        return positions

    def routes(self, slots: Ints, shuffle: Shuffle | None) -> Iterator[Route]:
        # Without a shuffle the windows are still mixed, or a rank might see one source only.
        key, lanes = (shuffle.key, shuffle.lanes) if shuffle else (0, 0)
        sources, numbers = draws(slots, self._offsets, lanes, key_of("blend", key))
        for source, places in groups(sources):
            yield from self._passes(source, places, numbers[places], shuffle)

    def _passes(
        self, source: int, places: Ints, numbers: Ints, shuffle: Shuffle | None
    ) -> Iterator[Route]:
        node = self.sources[source]
        if shuffle is None:
            yield Route(source, places, node.rows_at(numbers % len(node), None), None)
            return
        rows = np.empty_like(numbers)
        for series, number, inside, positions in passes(
            numbers, self.shares[source], len(node), shuffle.epoch
        ):
            own = _shuffle_of(shuffle.seed, source, series, number, shuffle.lanes)
            rows[inside] = node.rows_at(positions, own)
            if node.blended:
                yield Route(source, places[inside], rows[inside], own)
        if not node.blended:
            yield Route(source, places, rows, None)

    @cached_property
    def _packs(self) -> list[Pack]:
        """The sources, if all are packs of one form."""
        packs = [source for source in self.sources if isinstance(source, Pack)]
        return packs if packs and all(map(packs[0].alike, self.sources)) else []

    def fetch(self, request: Request) -> Table:
        nothing = [Route(0, request.rows, request.rows, None)]
        routes = list(self.routes(request.rows, request.shuffle)) or nothing
        if packs := self._packs:
            parts = [(packs[route.source], route.rows, route.places) for route in routes]
            table = packs[0].fetch_together(request, parts)
        else:
            tables = (self.member(route.source).fetch(route.request(request)) for route in routes)
            table = merge(
                [(part, route.places) for part, route in zip(tables, routes, strict=True)]
            )
        table.origins = np.empty((2, len(request.rows)), np.int64)
        for source, places, rows, _ in routes:
            table.origins[0, places], table.origins[1, places] = source, rows
        return table

    def planned_reads(self, request: Request) -> Iterator[PlannedRead]:
        for route in self.routes(request.rows, request.shuffle):
            yield from self.member(route.source).planned_reads(route.request(request))

    def identity(self) -> Any:
        return ["blend", self.shares, [source.identity() for source in self.sources]]

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        check_fields(overrides, self._schema.features)
        sources = (
            source.with_overrides({name: new for name, new in overrides.items() if name in own})
            for source, own in zip(self.sources, self._schema.own, strict=True)
        )
        return replace(self, sources=tuple(sources))

    @cached_property
    def blocks(self) -> Blocks | None:
        """Stretches of the unshuffled blend in which no source advances by more than a block."""
        used = [
            (blocks, share * (len(blocks.starts) - 1) // len(source))
            for source, share in zip(self.sources, self.shares, strict=True)
            if share and (blocks := source.blocks) is not None and len(blocks.starts) > 2
        ]
        if not used:
            return None
        count = min(max(1, *(crossed for _, crossed in used)), _MOST_BLOCKS)
        starts = np.append(np.arange(0, len(self), -(-len(self) // count)), len(self))
        largest = sum(blocks.largest_bytes for blocks, _ in used)
        total = sum(blocks.total_bytes for blocks, _ in used)
        held, remote = any(b.in_memory for b, _ in used), any(b.remote for b, _ in used)
        return Blocks(starts, 2 * largest, total, held, remote)

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        found = []
        for source, share in zip(self.sources, self.shares, strict=True):
            every = fields is None or source.maps
            own = None if every else [name for name in fields or () if name in source.features]
            found += source.blocks_in_use(own) if share else []
        return found
