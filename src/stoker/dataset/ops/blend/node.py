"""The node that mixes several others."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from stoker.columns import Ints
from stoker.dataset.config import to_json_data
from stoker.dataset.merge import merge
from stoker.dataset.node import Node, View, tree
from stoker.dataset.ops.blend.draws import Draws, Name, Route, Router, pass_shuffle
from stoker.dataset.ops.blend.fused import FusedPacks
from stoker.dataset.ops.blend.schema import Member, Schema, merge_features
from stoker.dataset.ops.blend.shared import SharedReads
from stoker.dataset.request import PlannedRead, Request, Shuffle, Table, check_fields
from stoker.errors import OptionError
from stoker.features.base import Feature
from stoker.order.blend import Phase, Schedule, shares
from stoker.order.lanes import Blocks
from stoker.order.recent import Recent

_MAX_BLOCKS = 1 << 18


class Proportions(NamedTuple):
    """The options that determine how many rows each source gives in an epoch."""

    amounts: Sequence[Fraction] | None  # Weights or repetitions. None means the sources' sizes.
    are_repetitions: bool
    length: int | None

    def counts(self, sizes: Sequence[int]) -> list[int]:
        if self.amounts and self.are_repetitions:
            return [int(times * size) for times, size in zip(self.amounts, sizes, strict=True)]
        return shares(self.amounts or sizes, self.length or sum(sizes))


@dataclass(frozen=True, eq=False)
class Blend(Node):
    """Mixes the rows of several sources.

    A blend's rows are always read in order. Instead of permuting them, the shuffle decides which
    source, and which of its rows, fills each one. A source that is read in several phases is a
    child once for each, under the same name.
    """

    sources: tuple[Node, ...]
    shares: tuple[int, ...]  # The number of rows that each source contributes to an epoch.
    names: tuple[Name, ...]
    phases: tuple[Phase, ...]
    proportions: Proportions | None = None  # What gave the shares, unless there are phases.

    def __len__(self) -> int:
        return sum(phase.length for phase in self.phases)

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        """For each child, the number by which batches know its source."""
        numbers = {name: number for number, name in enumerate(dict.fromkeys(self.names))}
        return tuple(numbers[name] for name in self.names)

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

    @property
    def uses_shuffle(self) -> bool:
        return True

    def first_position(self, shuffle: Shuffle) -> int:
        return shuffle.epoch * len(self) if len(self.phases) == 1 else 0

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

    @cached_property
    def _schedules(self) -> Recent[tuple[int, int | None], Schedule]:
        return Recent(8)

    def _schedule(self, shuffle: Shuffle | None) -> Schedule:
        # Sources are mixed even without a shuffle. Otherwise a rank might see only one source.
        key = (shuffle.lanes, shuffle.seed) if shuffle else (0, None)
        return self._schedules.get(key, lambda key: Schedule(self.phases, self.numbers, *key))

    def drawn(self, position: int, shuffle: Shuffle | None) -> dict[Name, int]:
        """Counts the rows that each source has given before a position of the shuffle's epoch."""
        counts = self._schedule(shuffle).drawn(shuffle.epoch if shuffle else 0, position)
        return dict(zip(dict.fromkeys(self.names), counts, strict=True))

    def pass_shuffle(self, source: int, number: int, shuffle: Shuffle) -> Shuffle:
        """Returns the shuffle of one pass over a source."""
        return pass_shuffle(self.names[source], number, shuffle)

    @cached_property
    def _routers(self) -> Recent[Shuffle | None, Router]:
        return Recent(8)

    def _router(self, shuffle: Shuffle | None) -> Router:
        return Router(self.sources, self.names, self._schedule(shuffle), shuffle)

    def draws(self, rows: Ints, shuffle: Shuffle | None) -> Draws:
        """Finds what fills some rows of the blend. Rows past `len` continue the sequence."""
        return self._routers.get(shuffle, self._router).draws(rows)

    def routes(self, rows: Ints, shuffle: Shuffle | None) -> Iterator[Route]:
        """Divides rows of the blend among the sources."""
        return self.draws(rows, shuffle).routes()

    @cached_property
    def _fused_packs(self) -> FusedPacks | None:
        return FusedPacks.of(self.sources)

    @cached_property
    def _reads(self) -> Recent[tuple[str, ...] | None, SharedReads]:
        return Recent(8)

    @cached_property
    def _number_array(self) -> Ints:
        return np.array(self.numbers)

    def fetch(self, request: Request) -> Table:
        draws = self.draws(request.rows, request.shuffle)
        origins = np.array([self._number_array[draws.sources], draws.rows])
        if (fused := self._fused_packs) is not None:
            table = fused.fetch(request, draws, origins[0])
        elif not len(request.rows):
            table = self.aligned_source(0).fetch(replace(request, shuffle=None))
        else:
            fields = None if request.fields is None else tuple(request.fields)
            reads = self._reads.get(fields, partial(SharedReads, self.sources, self._schema))
            parts = reads.fetch(request, draws)
            table = parts[0][0] if len(parts) == 1 else merge(parts, request.runtime)
        table.origins = origins
        return table

    def planned_reads(self, request: Request) -> Iterator[PlannedRead]:
        for route in self.routes(request.rows, request.shuffle):
            yield from self.aligned_source(route.source).planned_reads(route.request(request))

    def identity(self) -> Any:
        return ["blend", self.names, self.phases, [source.identity() for source in self.sources]]

    def config(self) -> dict[str, Any]:
        sources = [source.config() for source in self.sources]
        description = {"format": "blend", "sources": sources, "shares": to_json_data(self.shares)}
        if isinstance(self.names[0], str):
            description["names"] = to_json_data(self.names)
        if len(self.phases) > 1:
            description["phases"] = [phase.length for phase in self.phases]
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
        # A source that is read in several phases counts once, with its largest share.
        fractions = [
            (weight / sum(phase.weights), member)
            for phase in self.phases
            for member, weight in zip(phase.members, phase.weights, strict=True)
        ]
        largest = {self.names[member]: (fraction, member) for fraction, member in sorted(fractions)}
        blocks = []
        for fraction, member in largest.values():
            source = self.sources[member]
            all_fields = fields is None or source.opaque
            names = (
                None if all_fields else [name for name in fields or () if name in source.features]
            )
            blocks += [replace(b, share=b.share * fraction) for b in source.blocks_in_use(names)]
        return blocks


def blend_of(node: Node) -> Blend | None:
    """Returns the blend whose rows this node has, if there is one."""
    while node.blended and isinstance(node, View):
        node = node.child
    return node if isinstance(node, Blend) else None


def check_fully_drawn(node: Node, operation: str) -> None:
    """Raises if the unshuffled rows of a node leave out part of a source of a blend."""
    for blend in (step for step in tree(node) if isinstance(step, Blend)):
        drawn = blend.drawn(len(blend), None)
        for name, source, share in zip(blend.names, blend.sources, blend.shares, strict=True):
            if share and drawn[name] < len(source):
                raise OptionError(
                    f"{operation} fixes the rows of one unshuffled epoch, in which the blend reads "
                    f"only {drawn[name]:,} rows of source {name!r}, so the rest would never be "
                    f"read. Call {operation} on the sources, and blend the results."
                )
