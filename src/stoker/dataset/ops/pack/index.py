"""The index of packs over measured rows. It is cached, and is built from their lengths alone.

For "best_fit", it lists the pieces of the unshuffled packs:

- "pieces" has four numbers for each piece: its row, its start in the row, its size, and the
  length of the row.
- "firsts" has the first piece of each pack, followed by the number of pieces.

For "concat", it has nothing for each row or piece:

- "cuts" has two numbers for each unshuffled pack: the row in which it starts, and where in that
  row. The last row follows.
- "samples" and "chunks" have the tokens in each of those that `order.pack_windows` describes.

For both, "blocks" counts the packs that start before each of the child's blocks.
"""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stoker.columns import Ints, offsets_of
from stoker.dataset.cached_index import FieldSelection, cached_index
from stoker.dataset.node import bad_sample
from stoker.dataset.ops.lengths import BlendLengths, Lengths
from stoker.dataset.ops.pack.options import Method, Overlong, PackOptions
from stoker.dataset.request import Shuffle
from stoker.errors import OptionError
from stoker.order import pack_windows, packs
from stoker.order.lanes import Blocks
from stoker.storage.files import digest
from stoker.storage.index import Index, IndexWriter, MemoryIndex

_CHUNK_ROWS = 1 << 18


@dataclass(frozen=True, eq=False)
class RowSizes:
    """The number of tokens that each row puts into packs, including its separator."""

    lengths: Lengths
    length: int
    overlong: Overlong
    separated: bool

    def uncut(self, rows: Ints, shuffle: Shuffle | None = None) -> tuple[Ints, Ints]:
        """Returns the sizes before `overlong` applies, and the lengths."""
        lengths = self.lengths.at(rows, shuffle)
        if not self.separated:
            return lengths, lengths
        return lengths + ((lengths > 0) & ~self.lengths.ended(rows, shuffle)), lengths

    def limited(self, sizes: Ints) -> Ints:
        if self.overlong in ("split", "error"):
            return sizes
        return np.where(sizes > self.length, self.length * (self.overlong == "truncate"), sizes)

    def at(self, rows: Ints, shuffle: Shuffle | None = None) -> Ints:
        return self.limited(self.uncut(rows, shuffle)[0])


def pack_index(
    fields: FieldSelection, sizes: RowSizes, options: PackOptions, end_token: float | None
) -> Index | MemoryIndex:
    """Opens or builds the index. `end_token` is the one that the lengths were measured for."""
    blocks = fields.node.blocks
    # These are all the inputs that the fields do not determine. They name the cached file.
    inputs = [
        [sizes.length, sizes.overlong, sizes.separated, repr(end_token), options.on_error],
        [meta["digest"] for meta in sizes.lengths.metas],
        blocks and [digest(blocks.starts.astype("<i8").tobytes()), blocks.window_rows],
    ]
    settings = {"method": options.method, "overlap": options.overlap, "inputs": inputs}
    return cached_index("packs", 3, fields, partial(_build, sizes), **settings)


def _build(
    sizes: RowSizes,
    fields: FieldSelection,
    writer: IndexWriter,
    method: Method,
    overlap: int,
    inputs: object,
) -> dict[str, Any]:
    blocks, stride = fields.node.blocks, sizes.length - overlap
    block_starts = np.zeros(0, np.int64) if blocks is None else blocks.starts[:-1]
    packs_by_block = np.zeros(len(block_starts) + 1, np.int64)
    totals: Counter[str] = Counter()
    hasher = hashlib.blake2b(method.encode(), digest_size=16)
    plan = packs.concatenated if method == "concat" else packs.best_fit
    for part in plan(_checked_sizes(sizes, fields, len(fields.node), totals), stride):
        pieces = np.stack([*part.pieces, sizes.lengths.at(part.pieces.rows, None)], axis=1)
        hasher.update(pieces.astype("<i8").data)
        if method == "concat":
            writer.append("cuts", pieces[part.first_pieces, :2].ravel())
        else:
            writer.append("pieces", pieces.ravel())
            writer.append("firsts", totals["pieces"] + part.first_pieces)
        np.add.at(packs_by_block, block_starts.searchsorted(part.min_rows, "right"), 1)
        totals.update(pieces=len(pieces), packs=len(part.first_pieces))
    if not (tokens := totals["tokens"]):
        raise OptionError(f"There is nothing to pack: no row gives {fields.names[0]!r} a token.")
    if method == "concat":
        # With overlap, the last token needs no pack of its own.
        totals["packs"] = max(-((overlap - tokens) // stride), 1)
        writer.append("cuts", np.array([len(fields.node) - 1, 0]))
        _write_window_tokens(sizes, len(fields.node), tokens, blocks, writer)
    else:
        writer.append("firsts", np.array([totals["pieces"]]))
    writer.append("blocks", np.minimum(packs_by_block.cumsum()[:-1], totals["packs"]))
    meta = {name: totals[name] for name in ("packs", "pieces", "tokens", "overlong")}
    return {**meta, "digest": hasher.hexdigest(), "mean": _mean_size(sizes, fields, tokens)}


def _checked_sizes(
    sizes: RowSizes, fields: FieldSelection, rows: int, totals: Counter[str]
) -> Iterator[Ints]:
    """Yields the sizes of all the rows, and adds up their tokens and the over-long rows."""
    for start in range(0, rows, _CHUNK_ROWS):
        uncut, _ = sizes.uncut(np.arange(start, min(start + _CHUNK_ROWS, rows)))
        if sizes.overlong != "split" and len(too_long := np.flatnonzero(uncut > sizes.length)):
            if sizes.overlong == "error":
                raise bad_sample(
                    fields.node.describe(start + int(too_long[0])),
                    fields.names[0],
                    f"its {uncut[too_long[0]]:,} tokens do not fit a pack of {sizes.length:,}. "
                    'Raise the length, or pass overlong="drop" or, if rows need not stay whole, '
                    '"split" or "truncate"',
                )
            totals["overlong"] += len(too_long)
        totals["tokens"] += int((limited := sizes.limited(uncut)).sum())
        yield limited


def _write_window_tokens(
    sizes: RowSizes, rows: int, tokens: int, blocks: Blocks | None, writer: IndexWriter
) -> None:
    numbers = range(pack_windows.sample_count(rows))
    sums = [sizes.at(pack_windows.sample_rows(number, rows)).sum() for number in numbers]
    writer.append("samples", np.array(sums, np.int64))
    if blocks is None:
        return
    lane_rows = pack_windows.lane_rows_per_window(rows, tokens, blocks.window_rows)
    counts = pack_windows.chunk_counts(blocks.starts, lane_rows)
    starts = pack_windows.chunk_starts(blocks.starts, counts)
    before, total = np.full(len(starts), tokens), 0
    for start in range(0, rows, _CHUNK_ROWS):
        stop = min(start + _CHUNK_ROWS, rows)
        offsets = total + offsets_of(sizes.at(np.arange(start, stop)))
        inside = slice(*starts.searchsorted([start, stop]))
        before[inside], total = offsets[starts[inside] - start], int(offsets[-1])
    writer.append("chunks", np.diff(before))


def _mean_size(sizes: RowSizes, fields: FieldSelection, tokens: int | None = None) -> float:
    """Returns the mean size of the rows. For a blend, that is over its endless sequence."""
    if isinstance(lengths := sizes.lengths, BlendLengths):
        phase = lengths.blend.phases[0]
        weights = dict(zip(phase.members, phase.weights, strict=True))
        parts = []
        for number, source in lengths.sources.items():
            source_sizes = RowSizes(source, sizes.length, sizes.overlong, sizes.separated)
            source_fields = FieldSelection(lengths.blend.sources[number], fields.names, None)
            parts.append(weights.get(number, 0) * _mean_size(source_sizes, source_fields))
        return math.fsum(parts) / sum(phase.weights)
    if tokens is None:
        chunks = _checked_sizes(sizes, fields, len(fields.node), Counter())
        tokens = sum(int(chunk.sum()) for chunk in chunks)
    return tokens / len(fields.node)
