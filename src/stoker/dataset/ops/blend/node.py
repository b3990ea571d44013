"""The node that mixes several others."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from stoker.columns import Ints, groups, offsets_of
from stoker.dataset.config import to_json_data
from stoker.dataset.merge import merge
from stoker.dataset.node import Node
from stoker.dataset.ops.blend.fused import FusedPacks
from stoker.dataset.ops.blend.schema import Member, Schema, merge_features
from stoker.dataset.request import PlannedRead, Request, Shuffle, Table, check_fields
from stoker.features.base import Feature
from stoker.order.blend import draws, passes
from stoker.order.keys import key_of
from stoker.order.lanes import Blocks

_MAX_BLOCKS = 1 << 18


class Route(NamedTuple):
    """The part of a request to a blend that one source serves."""

    source: int
    indices: Ints  # The positions in the blend's request.
    rows: Ints  # The source's row for each of those positions.
    shuffle: Shuffle | None

    def request(self, parent: Request) -> Request:
        """Returns this route's part of the request to the blend."""
        return replace(parent, rows=self.rows, keys=parent.keys[self.indices], shuffle=self.shuffle)


@lru_cache(4096)
def _shuffle_of(seed: int, source: int, series: str, number: int, lanes: int) -> Shuffle:
    """Returns the shuffle of one pass over a source. It is cached because every batch needs it."""
    return Shuffle.of(key_of(seed, source, series), number, lanes)


@dataclass(frozen=True, eq=False)
class Blend(Node):
    """Mixes the rows of several sources.

    A blend's rows are always read in order. Instead of permuting them, the shuffle decides which
    source, and which of its rows, fills each one.
    """

    sources: tuple[Node, ...]
    shares: tuple[int, ...]  # The number of rows that each source contributes to an epoch.

    def __len__(self) -> int:
        return int(self._offsets[-1])

    @cached_property
    def _offsets(self) -> Ints:
        return offsets_of(self.shares)

    @property
    def children(self) -> Sequence[Node]:
        return self.sources

    @cached_property
    def opaque(self) -> bool:
        return super().opaque

    @cached_property
    def maps(self) -> int:
        return super().maps

    @cached_property
    def sliceable(self) -> bool:
        """False if features differ, as a column's type then depends on the sources it includes."""
        first = self.sources[0].features
        return super().sliceable and all(source.features == first for source in self.sources)

    @property
    def blended(self) -> bool:
        return True

    @cached_property
    def features(self) -> Mapping[str, Feature]:
        return merge_features([source.features for source in self.sources])

    @cached_property
    def _schema(self) -> Schema:
        return Schema.of(self.sources)

    def aligned_source(self, source: int) -> Member:
        """Returns one source as a node that has the blend's fields."""
        return Member(self.sources[source], self._schema, source)

    def rows_at(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        return positions

    def routes(self, rows: Ints, shuffle: Shuffle | None) -> Iterator[Route]:
        """Divides the given rows of the blend among the sources that fill them."""
        # Sources are mixed even without a shuffle. Otherwise a rank might see only one source.
        key, lanes = (shuffle.key, shuffle.lanes) if shuffle else (0, 0)
        sources, numbers = draws(rows, self._offsets, lanes, key_of("blend", key))
        for source, indices in groups(sources):
            yield from self._passes(source, indices, numbers[indices], shuffle)

    def _passes(
        self, source: int, indices: Ints, numbers: Ints, shuffle: Shuffle | None
    ) -> Iterator[Route]:
        """Finds a source's rows, given their `numbers` among the rows that it gives this epoch."""
        node = self.sources[source]
        if shuffle is None:
            yield Route(source, indices, node.rows_at(numbers % len(node), None), None)
            return
        rows = np.empty_like(numbers)
        for series, number, in_pass, positions in passes(
            numbers, self.shares[source], len(node), shuffle.epoch
        ):
            pass_shuffle = _shuffle_of(shuffle.seed, source, series, number, shuffle.lanes)
            rows[in_pass] = node.rows_at(positions, pass_shuffle)
            if node.blended:
                yield Route(source, indices[in_pass], rows[in_pass], pass_shuffle)
        if not node.blended:
            yield Route(source, indices, rows, None)

    @cached_property
    def _fused_packs(self) -> FusedPacks | None:
        return FusedPacks.of(self.sources)

    def fetch(self, request: Request) -> Table:
        # An empty request still needs one route, to give the table its columns.
        empty_route = Route(0, request.rows, request.rows, None)
        routes = list(self.routes(request.rows, request.shuffle)) or [empty_route]
        origins = np.empty((2, len(request.rows)), np.int64)
        for source, indices, rows, _ in routes:
            origins[0, indices], origins[1, indices] = source, rows
        if (fused := self._fused_packs) is not None:
            table = fused.fetch(
                request, [(r.source, r.rows, r.indices) for r in routes], origins[0]
            )
        else:
            parts = [
                (self.aligned_source(route.source).fetch(route.request(request)), route.indices)
                for route in routes
            ]
            table = merge(parts, request.runtime)
        table.origins = origins
        return table

    def planned_reads(self, request: Request) -> Iterator[PlannedRead]:
        for route in self.routes(request.rows, request.shuffle):
            yield from self.aligned_source(route.source).planned_reads(route.request(request))

    def identity(self) -> Any:
        return ["blend", self.shares, [source.identity() for source in self.sources]]

    def config(self) -> dict[str, Any]:
        sources = [source.config() for source in self.sources]
        description = {"format": "blend", "sources": sources, "shares": to_json_data(self.shares)}
        return {"source": description, "views": []}

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        check_fields(overrides, self._schema.features)
        sources = (
            source.with_overrides(
                {name: override for name, override in overrides.items() if name in known}
            )
            for source, known in zip(self.sources, self._schema.source_features, strict=True)
        )
        return replace(self, sources=tuple(sources))

    @cached_property
    def blocks(self) -> Blocks | None:
        """Runs of the unshuffled blend in which no source advances by more than one block."""
        # For each source with two or more blocks: its blocks, and how many of them an epoch reads.
        used = [
            (blocks, share * (len(blocks.starts) - 1) // len(source))
            for source, share in zip(self.sources, self.shares, strict=True)
            if share and (blocks := source.blocks) is not None and len(blocks.starts) > 2
        ]
        if not used:
            return None
        block_count = min(max(1, *(blocks_read for _, blocks_read in used)), _MAX_BLOCKS)
        starts = np.append(np.arange(0, len(self), -(-len(self) // block_count)), len(self))
        largest = sum(blocks.largest_bytes for blocks, _ in used)
        total = sum(blocks.total_bytes for blocks, _ in used)
        in_memory, remote = any(b.in_memory for b, _ in used), any(b.remote for b, _ in used)
        return Blocks(starts, 2 * largest, total, in_memory, remote)

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        blocks = []
        for source, share in zip(self.sources, self.shares, strict=True):
            all_fields = fields is None or source.opaque
            names = (
                None if all_fields else [name for name in fields or () if name in source.features]
            )
            blocks += source.blocks_in_use(names) if share else []
        return blocks
