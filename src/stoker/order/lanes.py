"""Block shuffle, for formats where reading one row means reading its whole block.

The blocks are permuted, and the resulting sequence of rows is cut into equal parts called lanes.
Within a lane, the rows of each block are permuted. An epoch takes one row from each lane in turn,
so each lane has only one block in use at a time. When the number of lanes is a multiple of the
number of ranks, each lane is read by a single rank.
"""

import os
import threading
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import LRUCache

from stoker.columns import Ints, offsets_of, runs
from stoker.order.keys import key_of, mix, permute

# The default number of lanes is chosen so that one process's blocks fit in this many bytes. It
# affects the sample order, so it must not change. The block cache has a separate limit.
LANE_BUDGET_BYTES = 1 << 30
_MAX_LANES_PER_RANK = 16
# Limits the total number of blocks in the cached permutations of one `Blocks`.
_MAX_CACHED_BLOCKS = 1 << 18
_BLOCK_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Blocks:
    """The runs of rows that a source reads together, as `Source.blocks` returns them.

    The loader uses the sizes to choose between a true shuffle and a shuffle in lanes. Blocks only
    affect the order of the rows, so `Source.read` must itself cache the blocks that it decodes.

    Args:
        starts: An int64 array with the first row of each block, followed by the number of rows.
            A block may be empty.
        largest_bytes: The size of the largest block, counting only the fields that are read.
        total_bytes: The size of all the blocks, counting only the fields that are read.
        in_memory: Whether a block is read into memory as a whole. If it is false, the blocks
            matter only for downloading.
        remote: Whether the files are in object storage.

    Example:
        Three blocks of 1,000 rows and 1 MiB each:

        >>> from stoker import extend
        >>> blocks = extend.Blocks(np.array([0, 1000, 2000, 3000]), 1 << 20, 3 << 20)
        >>> np.diff(blocks.starts)
        array([1000, 1000, 1000])
    """

    starts: Ints
    largest_bytes: int
    total_bytes: int
    in_memory: bool = True
    remote: bool = False


def even_blocks(file_starts: Ints, sizes: Ints, remote: bool) -> Blocks:
    """Divides each file into equal blocks of about 16 MiB. The sample order depends on them."""
    row_counts = np.diff(file_starts)
    block_counts = np.minimum(-(-sizes // _BLOCK_BYTES), row_counts)
    # Block k of a file starts k * row_count // block_count rows into that file.
    starts = runs(np.zeros_like(block_counts), block_counts)
    starts *= np.repeat(row_counts, block_counts)
    starts //= np.repeat(block_counts, block_counts)
    starts += np.repeat(file_starts[:-1], block_counts)
    return Blocks(np.append(starts, file_starts[-1]), _BLOCK_BYTES, int(sizes.sum()), False, remote)


def choose_lanes(blocks: list[Blocks], world_size: int) -> int:
    """Returns the number of lanes for sources that are read at the same time.

    The result is 0, which means a true shuffle, if a true shuffle is cheap enough.
    """
    blocks = [part for part in blocks if part.in_memory or part.remote]
    # A true shuffle would make every rank download everything. Lanes avoid that if a remote source
    # has two or more blocks.
    divide_downloads = world_size > 1 and any(
        part.remote and len(part.starts) > 2 for part in blocks
    )
    if sum(part.total_bytes for part in blocks) <= LANE_BUDGET_BYTES // 2 and not divide_downloads:
        return 0
    # A lane holds two blocks while it passes from one to the next.
    max_by_memory = LANE_BUDGET_BYTES // (2 * sum(part.largest_bytes for part in blocks))
    max_by_blocks = max(len(part.starts) - 1 for part in blocks) // world_size
    return world_size * max(1, min(max_by_memory, max_by_blocks, _MAX_LANES_PER_RANK))


class _PermutationCache:
    """Caches the most recently used permutations of each `Blocks`.

    A permutation takes 16 bytes for each block, and a billion samples have millions of blocks.
    Only one thread computes each permutation, and only a few are kept.
    """

    def __init__(self) -> None:
        self._caches: WeakKeyDictionary[Blocks, LRUCache[int, tuple[Ints, Ints]]]
        self._caches = WeakKeyDictionary()
        self.reset_lock()

    def reset_lock(self) -> None:
        self._lock = threading.Lock()

    def get(self, blocks: Blocks, key: int) -> tuple[Ints, Ints]:
        """Returns the block numbers in shuffled order, and where each starts in that sequence."""
        count = len(blocks.starts) - 1
        with self._lock:
            if (cache := self._caches.get(blocks)) is None:
                capacity = min(max(_MAX_CACHED_BLOCKS // (count + 1), 2), 64)
                cache = self._caches[blocks] = LRUCache(capacity)
            if key not in cache:
                order = permute(np.arange(count), count, key_of(key, "blocks"))
                cache[key] = order, offsets_of(np.diff(blocks.starts)[order])
            return cache[key]


_permutations = _PermutationCache()
os.register_at_fork(after_in_child=_permutations.reset_lock)


def lane_rows(positions: Ints, blocks: Blocks, lanes: int, key: int) -> Ints:
    """Returns the row at each of these positions in the shuffled epoch."""
    order, starts = _permutations.get(blocks, key)
    # The first `remainder` lanes have one more row than the others.
    lane_length, remainder = divmod(int(starts[-1]), lanes)
    turn, lane = np.divmod(positions, lanes)
    lane_start = lane * lane_length + np.minimum(lane, remainder)
    lane_stop = lane_start + lane_length + (lane < remainder)
    index = lane_start + turn
    block = np.searchsorted(starts, index, "right") - 1
    # Rows are permuted within the part of their block that lies in their lane.
    start = np.maximum(starts[block], lane_start)
    stop = np.minimum(starts[block + 1], lane_stop)
    index = start + permute(index - start, stop - start, mix(key, start))
    return blocks.starts[order[block]] + index - starts[block]
