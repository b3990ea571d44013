"""Packs of rows whose lengths have been measured, and the choice of their plan."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.columns import Ints
from stoker.dataset.cached_index import FieldSelection
from stoker.dataset.node import Node, tree
from stoker.dataset.ops.lengths import (
    BlendLengths,
    Lengths,
    Measure,
    common_token_types,
    fields_to_measure,
    lengths_of,
)
from stoker.dataset.ops.pack.best_fit import BestFitPlan
from stoker.dataset.ops.pack.blended import BlendPlan, stream_shuffle
from stoker.dataset.ops.pack.concat import ConcatPlan
from stoker.dataset.ops.pack.index import RowSizes, pack_index
from stoker.dataset.ops.pack.layout import Plan
from stoker.dataset.ops.pack.node import Pack
from stoker.dataset.ops.pack.options import PackOptions
from stoker.dataset.ops.tokenize import Tokenize
from stoker.dataset.request import Shuffle
from stoker.errors import OptionError
from stoker.order.lanes import Blocks

log = logging.getLogger("stoker")

# A pack at the edge of a block also reads the neighbouring block. To make that rare, small blocks
# are joined until they have about this many tokens.
_BLOCK_TOKENS = 1 << 22


@dataclass(frozen=True, eq=False)
class CountedPack(Pack):
    """Packs of measured rows. Like a blend's rows, they are read in order even with a shuffle.

    The shuffle decides which documents fill each one.
    """

    digest_of_plan: str
    pack_blocks: Blocks | None  # The runs of unshuffled packs that are read together.

    def identity(self) -> Any:
        overlap = [self.options.overlap] if self.options.overlap else []
        return ["pack", self.length, *overlap, self.digest_of_plan, self.child.identity()]

    def as_released(self, child: Node) -> Node:
        released = counted_pack(child, self.options, released=True)
        return replace(released, field_features=self.field_features)

    @property
    def uses_shuffle(self) -> bool:
        return True

    def rows_at(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        return positions

    def first_position(self, shuffle: Shuffle) -> int:
        return shuffle.epoch * len(self) if isinstance(self.plan, BlendPlan) else 0

    def child_shuffle(self, shuffle: Shuffle | None) -> Shuffle | None:
        return stream_shuffle(shuffle) if shuffle and isinstance(self.plan, BlendPlan) else None

    @property
    def blocks(self) -> Blocks | None:
        return self.pack_blocks

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        return self.as_read_by_packs(super().blocks_in_use(fields))

    def as_read_by_packs(self, in_use: list[Blocks]) -> list[Blocks]:
        """Adjusts the child's blocks to what one lane of packs has in use."""
        plan = self.plan
        if isinstance(plan, ConcatPlan):
            # A lane has several blocks in use if they are small.
            return [
                replace(
                    b,
                    largest_bytes=max(b.largest_bytes, b.total_bytes * plan.lane_rows // plan.rows),
                )
                for b in in_use
            ]
        if self.blocks is None or isinstance(plan, BlendPlan):
            return in_use
        return [_as_pack_blocks(blocks, self.blocks.starts) for blocks in in_use]


def counted_pack(node: Node, options: PackOptions, *, released: bool = False) -> CountedPack:
    """Measures the node's rows, or finds their cached lengths, and plans the packs.

    With `released`, a row that ends in the separator gets another, as in release 0.1.0.
    """
    fields = fields_to_measure(node, options.token_names, options.key, "pack")
    end_token = None if released else options.end_token
    measure: Measure = "tokens" if options.on_error == "raise" else "good tokens"
    lengths = lengths_of(fields, measure, end_token)
    sizes = RowSizes(lengths, options.length, options.overlong, options.separator is not None)
    plan, digest, blocks = plan_packs(fields, sizes, options, end_token)
    if released and isinstance(plan, BlendPlan):
        plan = plan.unshuffled
    packed = options.packed(common_token_types(meta["kinds"] for meta in lengths.metas))
    return CountedPack(node, options, packed, plan, options.features(packed), digest, blocks)


def plan_packs(
    fields: FieldSelection, sizes: RowSizes, options: PackOptions, end_token: float | None
) -> tuple[Plan, str, Blocks | None]:
    """Returns the plan, its digest, and the blocks of the unshuffled packs."""
    node, lengths = fields.node, sizes.lengths
    _check_sources(lengths, fields.names[0])
    continues = _continues(lengths)
    index = pack_index(fields, sizes, options, end_token)
    for warning in _warnings(lengths.metas, index.meta["overlong"], options):
        log.warning("Packing %r: %s", fields.names[0], warning)
    if (blocks := node.blocks) is not None:
        # Blocks that start within the same `_BLOCK_TOKENS` tokens are joined.
        starts = index["blocks"]
        _, firsts = np.unique(starts * options.length // _BLOCK_TOKENS, return_index=True)
        blocks = _as_pack_blocks(blocks, np.union1d(starts[firsts], [0, index.meta["packs"]]))
    plan: Plan = BestFitPlan(index, options.length, blocks)
    if options.method == "concat":
        # Text that spans two packs is tokenised once if they are read one after the other.
        in_sequence = any(isinstance(step, Tokenize) for step in tree(node))
        plan = ConcatPlan(index, sizes, options.overlap, len(node), node.blocks, in_sequence)
    if continues:
        plan = BlendPlan(plan, sizes, options, len(node), index.meta["mean"])
    return plan, index.meta["digest"], blocks


def _as_pack_blocks(blocks: Blocks, starts: Ints) -> Blocks:
    """Returns blocks of packs, each sized for the blocks of rows that it reads plus one more."""
    blocks_read = -(-(len(blocks.starts) - 1) // (len(starts) - 1)) + 1
    return replace(
        blocks,
        starts=starts,
        largest_bytes=blocks.largest_bytes * blocks_read,
        window_rows=-(-blocks.window_rows * int(starts[-1]) // max(int(blocks.starts[-1]), 1)),
        released_starts=None,
    )


def _continues(lengths: Lengths) -> bool:
    """Whether these are the lengths of a blend whose epochs do not all have the same rows."""
    if not isinstance(lengths, BlendLengths):
        return False
    blend = lengths.blend
    drawn = blend.drawn(len(blend), None)
    return any(
        not 0 < drawn[blend.names[number]] == blend.shares[number]
        or blend.shares[number] % len(blend.sources[number])
        or _continues(source)
        for number, source in lengths.sources.items()
    )


def _check_sources(lengths: Lengths, name: str) -> None:
    if not isinstance(lengths, BlendLengths):
        return
    if len(lengths.blend.phases) > 1:
        raise OptionError(
            "Phases cannot be packed, because packs would cross from one phase into the next. "
            "Pack each source, and blend the packs."
        )
    for number, source in lengths.sources.items():
        _check_sources(source, name)
        if any(meta["nulls"] == meta["rows"] for meta in source.metas):
            raise OptionError(
                f"Dataset {lengths.blend.names[number]!r} of the blend has no values in {name!r}, "
                "so no pack would hold any of it. Give the field that name with rename_columns, or "
                "leave the dataset out."
            )


def _warnings(metas: list[dict[str, Any]], too_long: int, options: PackOptions) -> list[str]:
    first_error = next((meta["first_bad"] for meta in metas if meta["bad"]), None)
    fate = "truncated" if options.overlong == "truncate" else "left out"
    counts = {
        f"over-long rows are {fate}.": too_long,
        "rows are null, and give no tokens.": sum(meta["nulls"] for meta in metas),
        f"bad rows are left out. The first: {first_error}": sum(meta["bad"] for meta in metas),
    }
    return [f"{count:,} {text}" for text, count in counts.items() if count]
