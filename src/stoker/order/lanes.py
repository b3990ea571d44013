"""A shuffle for data in which a single row is dear to reach, so blocks of rows are read whole.

The blocks are permuted and that sequence is cut into lanes of equal row count. Rows are permuted
within the part of a block that lies in one lane, and the lanes take turns. So only one block a
lane is in use at a time, and when the lanes are a multiple of the ranks, each belongs to one rank.
"""

import os
import threading
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from stoker.columns import Ints, offsets_of, runs
from stoker.order.keys import key_of, mix, permute

# The memory that one process gives to blocks. The default number of lanes is chosen to fit.
BLOCK_MEMORY = 1 << 30
_MOST_LANES_A_RANK = 16
_KEPT_BLOCKS = 1 << 18
_BLOCK_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Blocks:
    starts: Ints  # The first row of each block, then the number of rows. Blocks may be empty.
    largest_bytes: int
    total_bytes: int
    # Whether a block is read whole into memory. If not, blocks matter only for downloading.
    in_memory: bool = True
    remote: bool = False


def even_blocks(file_starts: Ints, sizes: Ints, remote: bool) -> Blocks:
    """Each file's rows in equal runs of about `_BLOCK_BYTES`. The order depends on these."""
    rows = np.diff(file_starts)
    counts = np.minimum(-(-sizes // _BLOCK_BYTES), rows)
    part = runs(np.zeros_like(counts), counts)
    part *= np.repeat(rows, counts)
    part //= np.repeat(counts, counts)
    part += np.repeat(file_starts[:-1], counts)
    return Blocks(np.append(part, file_starts[-1]), _BLOCK_BYTES, int(sizes.sum()), False, remote)


def choose_lanes(blocks: list[Blocks], world_size: int) -> int:
    """Lanes for sources that are read side by side; 0, a true shuffle, if that costs little."""
    blocks = [part for part in blocks if part.in_memory or part.remote]
    # In a true shuffle, every rank would download everything.
    shared = world_size > 1 and any(part.remote and len(part.starts) > 2 for part in blocks)
    if sum(part.total_bytes for part in blocks) <= BLOCK_MEMORY // 2 and not shared:
        return 0
    # A lane holds two blocks while it passes from one to the next.
    fitting = BLOCK_MEMORY // (2 * sum(part.largest_bytes for part in blocks))
    useful = max(len(part.starts) - 1 for part in blocks) // world_size
    return world_size * max(1, min(fitting, useful, _MOST_LANES_A_RANK))


class _Orders:
    """The last few orders of each set of blocks. One takes 16 bytes a block, and a billion
    samples have millions of blocks, so it is made by one thread and not kept for long."""

    def __init__(self) -> None:
        self._kept: WeakKeyDictionary[Blocks, dict[int, tuple[Ints, Ints]]] = WeakKeyDictionary()
        self.renew_lock()

    def renew_lock(self) -> None:
        self._lock = threading.Lock()

    def get(self, blocks: Blocks, key: int) -> tuple[Ints, Ints]:
        """The blocks in shuffled order, and the first position of each in that sequence."""
        count = len(blocks.starts) - 1
        with self._lock:
            kept = self._kept.setdefault(blocks, {})
            if key not in kept:
                if len(kept) >= np.clip(_KEPT_BLOCKS // (count + 1), 2, 64):
                    del kept[next(iter(kept))]
                order = permute(np.arange(count), count, key_of(key, "blocks"))
                kept[key] = order, offsets_of(np.diff(blocks.starts)[order])
            return kept[key]


_orders = _Orders()
os.register_at_fork(after_in_child=_orders.renew_lock)


def lane_rows(positions: Ints, blocks: Blocks, lanes: int, key: int) -> Ints:
    """The row at each position of the lane shuffle."""
    order, starts = _orders.get(blocks, key)
    short, longer = divmod(int(starts[-1]), lanes)
    turn, lane = np.divmod(positions, lanes)
    lane_start = lane * short + np.minimum(lane, longer)
    lane_stop = lane_start + short + (lane < longer)
    place = lane_start + turn
    block = np.searchsorted(starts, place, "right") - 1
    start = np.maximum(starts[block], lane_start)
    stop = np.minimum(starts[block + 1], lane_stop)
    place = start + permute(place - start, stop - start, mix(key, start))
    return blocks.starts[order[block]] + place - starts[block]
