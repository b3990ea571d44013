"""`Dataset.pack`: checks the options, and plans which tokens go into each pack.

The plan is an index with three arrays. A piece is a run of consecutive tokens from one row.

- "pieces" has four numbers for each piece: its row, its start in the row, its size, and the
  length of the row.
- "firsts" has the first piece of each pack, followed by the number of pieces.
- "leads" has, for each pack, a lower bound on the rows that it and all later packs read.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stoker.columns import Ints, runs
from stoker.dataset.cached_index import FieldSelection, cached_index
from stoker.dataset.node import Node, bad_sample
from stoker.dataset.ops.lengths import (
    BlendLengths,
    Measure,
    common_token_types,
    fields_to_measure,
    lengths_of,
)
from stoker.dataset.ops.pack.layout import Layout
from stoker.dataset.ops.pack.node import Pack
from stoker.dataset.ops.pack.options import Method, Overlong, PackOptions
from stoker.dataset.request import Shuffle
from stoker.errors import OptionError
from stoker.order import packs
from stoker.order.lanes import Blocks
from stoker.storage.index import Index, IndexWriter, MemoryIndex

log = logging.getLogger("stoker")

_CHUNK_ROWS = 1 << 18
# A pack at the edge of a block also reads the neighbouring block. To make that rare, small blocks
# are joined until they have about this many tokens.
_BLOCK_TOKENS = 1 << 22
# Offsets into the plan's arrays. `_BOUNDS` selects a pack's first piece and the next pack's in
# "firsts". `_PIECE_FIELDS` selects the four numbers of a piece in "pieces".
_BOUNDS, _PIECE_FIELDS = np.arange(2)[:, None], np.arange(4)[:, None]


@dataclass(frozen=True, eq=False)
class CountedPlan:
    index: Index | MemoryIndex
    length: int

    def __len__(self) -> int:
        return self.index.length("firsts") - 1

    def layout(self, packs: Ints, slots: Ints, shuffle: Shuffle | None) -> Layout:
        firsts, stops = self.index.take("firsts", packs + _BOUNDS)
        pieces = self.index.take("pieces", 4 * runs(firsts, stops - firsts) + _PIECE_FIELDS)
        return Layout.of(slots, stops - firsts, self.length, tuple(pieces))


@dataclass(frozen=True, eq=False)
class CountedPack(Pack):
    """Packs of rows whose lengths have been measured."""

    plan: CountedPlan

    def identity(self) -> Any:
        return ["pack", self.length, self.plan.index.meta["digest"], self.child.identity()]

    def as_released(self, child: Node) -> Node:
        return replace(counted_pack(child, self.options), field_features=self.field_features)

    @cached_property
    def blocks(self) -> Blocks | None:
        if (child_blocks := self.child.blocks) is None:
            return None
        starts = np.searchsorted(self.plan.index["leads"], child_blocks.starts[:-1])
        # Blocks that start within the same `_BLOCK_TOKENS` tokens are joined.
        _, first_in_group = np.unique(starts * self.length // _BLOCK_TOKENS, return_index=True)
        return self._pack_blocks(child_blocks, np.union1d(starts[first_in_group], [0, len(self)]))

    def _pack_blocks(self, child_blocks: Blocks, starts: Ints) -> Blocks:
        """Returns blocks of packs, each sized for the child blocks that it reads plus one more."""
        blocks_read = -(-(len(child_blocks.starts) - 1) // (len(starts) - 1)) + 1
        return replace(
            child_blocks, starts=starts, largest_bytes=child_blocks.largest_bytes * blocks_read
        )

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        in_use = self.child.blocks_in_use(list(self.packed))
        if (own_blocks := self.blocks) is None:
            return in_use
        return [self._pack_blocks(child_blocks, own_blocks.starts) for child_blocks in in_use]


def counted_pack(node: Node, options: PackOptions) -> CountedPack:
    """Measures the node's rows, or finds their cached lengths, and plans the packs."""
    fields = fields_to_measure(node, options.names, options.key, "pack")
    measure: Measure = "tokens" if options.on_error == "raise" else "good tokens"
    # With a key, the cached lengths are checked first, and the plan is cached under their hashes.
    metas = [] if options.key is None else lengths_of(fields, measure).metas
    index = cached_index(
        "packs",
        2,
        fields,
        _build,
        length=options.length,
        method=options.method,
        overlong=options.overlong,
        separated=options.separator is not None,
        measure=measure,
        digests=[meta["digest"] for meta in metas] or None,
    )
    for warning in index.meta["warnings"]:
        log.warning("Packing %r: %s", options.names[0], warning)
    packed = options.packed(index.meta["kinds"])
    plan = CountedPlan(index, options.length)
    return CountedPack(node, options, packed, plan, options.features(packed))


def _build(
    fields: FieldSelection,
    writer: IndexWriter,
    length: int,
    method: Method,
    overlong: Overlong,
    separated: bool,
    measure: Measure,
    digests: list[str] | None,
) -> dict[str, Any]:
    """Writes the plan and returns its metadata. `digests` only affects the cache file's name."""
    node, lengths = fields.node, lengths_of(fields, measure, check=False)
    for number, source in lengths.sources.items() if isinstance(lengths, BlendLengths) else ():
        if any(meta["nulls"] == meta["rows"] for meta in source.metas):
            raise OptionError(
                f"Dataset {number} of the blend has no values in {fields.names[0]!r}, so no pack "
                "would hold any of it. Give the field that name with rename_columns, or leave "
                "the dataset out."
            )
    overlong_count = 0

    def chunks() -> Iterator[Ints]:
        """Yields the number of tokens that each row contributes, including its separator."""
        nonlocal overlong_count
        for start in range(0, len(node), _CHUNK_ROWS):
            sizes = lengths.at(np.arange(start, min(start + _CHUNK_ROWS, len(node))), None)
            sizes += (sizes > 0) * separated
            if overlong != "split" and len(too_long := np.flatnonzero(sizes > length)):
                if overlong == "error":
                    raise _too_long_error(
                        fields, start + int(too_long[0]), int(sizes[too_long[0]]), length
                    )
                sizes[too_long] = length if overlong == "truncate" else 0
                overlong_count += len(too_long)
            yield sizes

    piece_count, hasher = 0, hashlib.blake2b(method.encode(), digest_size=16)
    for part in (packs.concatenated if method == "concat" else packs.best_fit)(chunks(), length):
        pieces = np.stack([*part.pieces, lengths.at(part.pieces.rows, None)], axis=1)
        hasher.update(pieces.astype("<i8").data)
        writer.append("pieces", pieces.ravel())
        writer.append("firsts", piece_count + part.first_pieces)
        writer.append("leads", part.min_rows)
        piece_count += len(pieces)
    if not piece_count:
        raise OptionError(f"There is nothing to pack: no row gives {fields.names[0]!r} a token.")
    writer.append("firsts", np.array([piece_count]))
    return {
        "digest": hasher.hexdigest(),
        "kinds": common_token_types(meta["kinds"] for meta in lengths.metas),
        "warnings": _warnings(lengths.metas, overlong_count, overlong),
    }


def _too_long_error(fields: FieldSelection, row: int, size: int, length: int) -> Exception:
    return bad_sample(
        fields.node.describe(row),
        fields.names[0],
        f"its {size:,} tokens do not fit a pack of {length:,}. Raise the length, or pass "
        'overlong="split", "truncate" or "drop"',
    )


def _warnings(metas: list[dict[str, Any]], too_long: int, overlong: Overlong) -> list[str]:
    first_error = next((meta["first_bad"] for meta in metas if meta["bad"]), None)
    counts = {
        f"over-long rows are {'truncated' if overlong == 'truncate' else 'left out'}.": too_long,
        "rows are null, and give no tokens.": sum(meta["nulls"] for meta in metas),
        f"bad rows are left out. The first: {first_error}": sum(meta["bad"] for meta in metas),
    }
    return [f"{count:,} {text}" for text, count in counts.items() if count]
