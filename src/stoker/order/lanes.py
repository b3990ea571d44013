"""Block shuffle, for formats where reading one row means reading its whole block.

The blocks are permuted, and the resulting sequence of rows is cut into equal parts called lanes.
Within a lane, the rows of each block are permuted. An epoch takes one row from each lane in turn,
so each lane has only one block in use at a time.

Consecutive lanes lie far apart in the sequence of blocks. Any run of positions therefore covers
that sequence evenly, and each of any number of ranks can keep to its own range of it.

Saved states depend on these exact results, so they must not change.
"""

import math
import os
import threading
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import LRUCache

from stoker import _native
from stoker.columns import Ints, offsets_of, runs
from stoker.order.keys import key_of, permute

MAX_LANES = 1 << 22
# The disk space that one rank's open blocks may take, unless the user sets the cache's size.
DISK_BYTES_PER_RANK = 32 << 30
# Data that decodes to at most half of this gets a true shuffle.
LANE_BUDGET_BYTES = 1 << 30
# A job has at least this many lanes if its budget allows, and a rank has at most this many.
_TARGET_LANES = 256
_MIN_LANES_PER_RANK = 16
# Ranks must agree on the lanes without communicating, so this many are assumed to share a cache.
_RANKS_PER_MACHINE = 8
# Limits the total number of blocks in the cached permutations of one `Blocks`.
_MAX_CACHED_BLOCKS = 1 << 18
_BLOCK_BYTES = 16 << 20
_WINDOW_BYTES = 1 << 20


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
        window_rows: If it is not 0, a block is read forwards from a random row, and rows are
            shuffled only within windows of this many. Like `starts`, it fixes the sample order.
        expanded: Whether a block is expanded into the disk cache as a whole.
        streamed: Whether rows can only be computed in sequence, so that a shuffle needs lanes.
        share: The fraction of an epoch's rows that come from these blocks. A blend sets it.
        released_starts: The `starts` that release 0.1.0 had for the same files, if they differ.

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
    _: KW_ONLY
    window_rows: int = 0
    expanded: bool = False
    streamed: bool = False
    share: float = 1.0
    released_starts: Ints | None = None


def even_blocks(file_starts: Ints, sizes: Ints, remote: bool) -> Blocks:
    """Divides each file into equal blocks of about 16 MiB. The sample order depends on them."""
    row_counts = np.diff(file_starts)
    block_counts = np.minimum(-(-sizes // _BLOCK_BYTES), row_counts)
    # Block k of a file starts k * row_count // block_count rows into that file.
    starts = runs(np.zeros_like(block_counts), block_counts)
    starts *= np.repeat(row_counts, block_counts)
    starts //= np.repeat(block_counts, block_counts)
    starts += np.repeat(file_starts[:-1], block_counts)
    rows, total = int(file_starts[-1]), int(sizes.sum())
    window_rows = max(rows * _WINDOW_BYTES // max(total, 1), 1)
    return Blocks(
        np.append(starts, rows), _BLOCK_BYTES, total, False, remote, window_rows=window_rows
    )


def choose_lanes(
    blocks: list[Blocks], world_size: int, batch_size: int, disk_limit: int | None
) -> int:
    """Returns the default number of lanes for sources that are read at the same time.

    The result is 0, which means a true shuffle, if a true shuffle is cheap enough. Otherwise it is
    the world size times a power of two, with which no two ranks share a lane. `disk_limit` is the
    size of the cache, if the user has set one.
    """
    blocks = [part for part in blocks if _is_read_in_blocks(part)]
    machine_bytes = DISK_BYTES_PER_RANK if disk_limit is None else disk_limit // 2
    if _allows_true_shuffle(blocks, world_size, machine_bytes):
        return 0
    budget = machine_bytes // (1 if disk_limit is None else min(world_size, _RANKS_PER_MACHINE))
    if all(part.in_memory for part in blocks):
        budget = max(budget, LANE_BUDGET_BYTES // 2)
    # Each source of a blend has a block open in every lane, so a blend needs fewer lanes.
    wanted = max(min(batch_size, _TARGET_LANES), _TARGET_LANES / world_size)
    wanted = max(wanted * max(part.share for part in blocks), _MIN_LANES_PER_RANK)
    per_rank = 1 << (math.ceil(wanted) - 1).bit_length()
    while per_rank > 1 and open_bytes(blocks, per_rank * world_size, world_size) > budget:
        per_rank //= 2
    return per_rank * world_size


def _is_read_in_blocks(part: Blocks) -> bool:
    return part.in_memory or part.remote or part.expanded or part.streamed


def _allows_true_shuffle(blocks: list[Blocks], world_size: int, machine_bytes: int) -> bool:
    # A true shuffle would make every rank download everything. Lanes avoid that if a remote source
    # has two or more blocks.
    divide_downloads = world_size > 1 and any(
        part.remote and len(part.starts) > 2 for part in blocks
    )
    if divide_downloads or any(part.streamed for part in blocks):
        return False
    decoded_or_remote = sum(part.total_bytes for part in blocks if part.in_memory or part.remote)
    on_disk = sum(part.total_bytes for part in blocks if part.expanded or part.remote)
    return decoded_or_remote <= LANE_BUDGET_BYTES // 2 and on_disk <= machine_bytes


def open_bytes(blocks: list[Blocks], lanes: int, world_size: int) -> int:
    """Estimates the bytes of the blocks that one rank has in use at a time."""
    total = 0
    for part in filter(_is_read_in_blocks, blocks):
        size = part.largest_bytes
        if part.window_rows and not (part.in_memory or part.expanded):
            size = min(size, 3 * _WINDOW_BYTES)
        if not lanes:
            total += part.total_bytes
        else:
            total += min(-(-lanes // world_size) * size, part.total_bytes // world_size + size)
    return total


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


def shuffled_blocks(blocks: Blocks, key: int) -> tuple[Ints, Ints]:
    """Returns the block numbers in shuffled order, and where each starts in that sequence."""
    return _permutations.get(blocks, key)


@lru_cache(8)
def _places(lanes: int) -> Ints:
    """Returns the place of every lane, by reversing the digits of its number.

    The lowest digit counts up to the odd factor of `lanes`, and the other digits are bits. If the
    world size is that factor times a power of two, a lane's range depends only on its remainder.
    """
    bits = (lanes & -lanes).bit_length() - 1
    odd = lanes >> bits
    # Steps of the golden ratio spread any run of numbers evenly.
    step = (math.isqrt(5 * odd * odd) - odd) // 2 + 1
    while math.gcd(step, odd) != 1:
        step += 1
    high, low = np.divmod(np.arange(lanes), odd)
    places = low * step % odd
    for bit in range(bits):
        places = places << 1 | high >> bit & 1
    return places


def lane_places(numbers: Ints, lanes: int) -> Ints:
    """Returns where the lanes with these numbers lie in the sequence of blocks, from 0."""
    return _places(lanes)[numbers]


@lru_cache(64)
def _long_lanes_before(lanes: int, long_lanes: int) -> Ints:
    """For each place, counts the earlier places of the lanes whose number is under `long_lanes`."""
    return offsets_of(np.bincount(_places(lanes)[:long_lanes], minlength=lanes))


def lane_order(blocks: Blocks, lanes: int, key: int) -> _native.RowOrder:
    """Returns the order of a shuffled epoch. `rust/core/src/order/lanes.rs` has its arithmetic."""
    order, starts = shuffled_blocks(blocks, key)
    # The lanes whose number is under the remainder have one more row than the others.
    long_before = _long_lanes_before(lanes, int(starts[-1]) % lanes)
    arrays = np.ascontiguousarray(blocks.starts, np.int64), order, starts, _places(lanes)
    return _native.RowOrder.of_lanes((*arrays, long_before), blocks.window_rows, key)


def lane_rows(positions: Ints, blocks: Blocks, lanes: int, key: int) -> Ints:
    """Returns the row at each of these positions in the shuffled epoch."""
    positions = np.ascontiguousarray(positions, np.int64)
    return _native.rows_at([lane_order(blocks, lanes, key)], None, positions)


def rank_remainder(rank: int, world_size: int, lanes: int) -> int | None:
    """Returns the remainder modulo the world size that all lanes in this rank's range have.

    The result is None if the ranges do not follow the remainders.
    """
    per_rank, uneven = divmod(lanes, world_size)
    if uneven or per_rank & (per_rank - 1):
        return None
    return int(np.flatnonzero(_places(lanes)[:world_size] // per_rank == rank)[0])
