"""The shuffled order of packs.

An epoch is a sequence of windows, and documents are shuffled within a window. Finding a pack needs
only its window, whose size does not depend on the corpus. Without lanes, a window is a sample of
the whole corpus. With lanes, it holds what a group of neighbouring lanes has open at one time.

Saved states depend on these exact results, so they must not change.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stoker import _native
from stoker.columns import Ints, offsets_of, runs
from stoker.order.keys import key_of, mix, permute
from stoker.order.lanes import lane_places

# A window without lanes has this many documents.
WINDOW_ROWS = 1 << 15
# In a corpus of more rows, such a window consists of short runs, so that it reads less of an index.
_MAX_SINGLE_ROWS, _RUN_ROWS = 1 << 22, 16
_MEMBERSHIP_KEY = key_of("pack windows")
# A lane adds about this many tokens to a window, in at most this many rows.
_LANE_TOKENS, _LANE_ROWS = 1 << 18, 4096
# Blocks are divided into about this many chunks, at least and at most.
_MIN_CHUNKS, _MAX_CHUNKS = 1 << 12, 1 << 18
# With fewer lanes than this, each takes more of its block into a window.
_MANY_LANES = 256
# This many windows are kept for each group of lanes.
_OPEN_WINDOWS = 3


class LaneGroups(NamedTuple):
    """Groups of neighbouring lanes, whose packs mix the documents of all their open blocks.

    Groups are small, so that few of them are divided among ranks.
    """

    size: int
    places: Ints  # The place of each lane.
    lanes: Ints  # The lane at each place.

    @staticmethod
    @lru_cache(8)
    def of(lanes: int) -> "LaneGroups":
        largest = 8 if lanes >= 256 else 4 if lanes >= 64 else 2 if lanes >= 16 else 1
        places = lane_places(np.arange(lanes), lanes)
        return LaneGroups(math.gcd(lanes, largest), places, np.argsort(places))

    @property
    def total(self) -> int:
        """The number of groups."""
        return len(self.lanes) // self.size

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """Returns each position's group, and its index among the positions of that group."""
        turns, lanes = np.divmod(positions, len(self.lanes))
        groups, members = np.divmod(self.places[lanes], self.size)
        return groups, turns * self.size + members

    def positions(self, group: int, start: int, stop: int) -> Ints:
        """Returns the positions with these indices in a group. It is the inverse of `locate`."""
        turns, members = np.divmod(np.arange(start, stop), self.size)
        return turns * len(self.lanes) + self.lanes[group * self.size + members]


def permute_in_spans(indices: Ints, count: int, span: int, key: int) -> Ints:
    """Permutes each run of `span` indices under `count`."""
    if span == 1:
        return indices
    firsts = indices - indices % span
    sizes = np.minimum(count - firsts, span)
    return firsts + permute(indices - firsts, sizes, mix(key, firsts))


def sample_count(rows: int) -> int:
    """Returns the number of samples into which `sample_rows` divides a corpus."""
    return -(-rows // WINDOW_ROWS)


def sample_rows(number: int, rows: int) -> Ints:
    """Returns the rows of one of the fixed random samples that together make up a corpus."""
    if rows <= WINDOW_ROWS:
        return np.arange(rows)
    run_rows = 1 if rows <= _MAX_SINGLE_ROWS else _RUN_ROWS
    run_count, count = -(-rows // run_rows), sample_count(rows)
    indices = np.arange(number * run_count // count, (number + 1) * run_count // count)
    starts = np.sort(permute(indices, run_count, _MEMBERSHIP_KEY)) * run_rows
    return starts if run_rows == 1 else runs(starts, np.minimum(rows - starts, run_rows))


class SampleWindows:
    """An epoch of concatenated packs without lanes, whose windows are the samples of the corpus."""

    def __init__(self, sample_tokens: Ints, rows: int, packs: int, stride: int, key: int) -> None:
        count = len(sample_tokens)
        self._rows, self._key, self._packs, self._stride = rows, key, packs, stride
        self._samples = permute(np.arange(count), count, key_of(key, "windows"))
        self.offsets = offsets_of(sample_tokens[self._samples])
        self._first_packs = np.minimum(-(-self.offsets // stride), packs)

    def rows(self, window: int) -> Ints:
        """Returns a window's rows, before they are shuffled."""
        return sample_rows(int(self._samples[window]), self._rows)

    def order(self, length: int, window: Callable[[int], Ints]) -> _native.PackOrder:
        """Returns the order of packs of `length` tokens. `window(n)` makes window n."""
        sizes = self._packs, length, self._stride
        windows = window, _OPEN_WINDOWS
        return _native.PackOrder.of_samples(
            sizes, self.offsets, self._first_packs, self._key, windows
        )


def lane_rows_per_window(rows: int, tokens: int, window_rows: int) -> int:
    """Returns about how many rows a lane adds to a window. `window_rows` is that of the blocks."""
    return max(min(_LANE_TOKENS * rows // tokens, _LANE_ROWS, window_rows or rows), 1)


def chunk_counts(block_starts: Ints, lane_rows: int) -> Ints:
    """Returns the number of chunks in each block. Lanes and windows are made of whole chunks."""
    rows = int(block_starts[-1])
    chunk_rows = max(min(lane_rows, -(-rows // _MIN_CHUNKS)), -(-rows // _MAX_CHUNKS))
    return -(-np.diff(block_starts) // chunk_rows)


def chunk_starts(block_starts: Ints, counts: Ints) -> Ints:
    """Returns the first row of each chunk, followed by the number of rows."""
    starts = runs(np.zeros_like(counts), counts) * np.diff(block_starts).repeat(counts)
    starts = starts // counts.repeat(counts) + block_starts[:-1].repeat(counts)
    return np.append(starts, block_starts[-1])


class Chunks(NamedTuple):
    """The chunks of a corpus."""

    counts: Ints  # For each block.
    starts: Ints
    tokens: Ints
    lane_rows: int  # See `lane_rows_per_window`.
    forwards: bool  # Whether a block's chunks stay in order.


class LaneWindows:
    """An epoch of concatenated packs with lanes.

    The blocks are permuted, and so are the chunks of each. That sequence is divided among the
    lanes by their numbers of packs. Each window then takes the next chunks of every lane in a
    group. As in `lane_rows`, every other lane runs backwards, and so does every other group.
    """

    def __init__(
        self, chunks: Chunks, packs: int, stride: int, lanes: int, key: int, in_sequence: bool
    ) -> None:
        """With `in_sequence`, a group reads its packs in the order in which they are cut."""
        self._key, self._groups, self._chunk_starts = key, LaneGroups.of(lanes), chunks.starts
        self._packs, self._stride, size = packs, stride, self._groups.size
        full_turns, long_lanes = divmod(packs, lanes)
        is_long = self._groups.lanes < long_lanes
        long_before = offsets_of(is_long)
        packs_before = np.arange(lanes + 1) * full_turns + long_before
        self._first_packs = packs_before[::size].copy()
        self._long_before = long_before[:-1] - long_before[:-1:size].repeat(size)

        order = _shuffled_chunks(chunks, key)
        offsets = offsets_of(chunks.tokens[order])
        starts, stops, tokens = offsets[:-1], offsets[1:], int(offsets[-1])
        bounds = np.where(packs_before < packs, packs_before * stride, tokens)
        places = np.minimum(bounds.searchsorted(starts, "right") - 1, lanes - 1)
        groups = places // size
        lane_tokens = max(chunks.lane_rows * tokens // int(chunks.starts[-1]), 1)
        if not chunks.forwards:
            block_tokens = tokens // len(chunks.counts)
            lane_tokens = max(lane_tokens, min(lane_tokens * _MANY_LANES // lanes, block_tokens))
        done = np.where(places & 1, bounds[places + 1] - stops, starts - bounds[places])
        rounds = np.maximum(done, 0) // lane_tokens * np.where(groups & 1, -1, 1)
        # A chunk that two groups share is a window of its own, so neither reads more of the other.
        sections = 2 * groups + (stops > bounds[(groups + 1) * size])
        by_window = np.lexsort((rounds, sections))
        is_new = np.diff(sections[by_window]) | np.diff(rounds[by_window])
        self._chunks = order[by_window]
        self._first_chunks = np.concatenate([[0], np.flatnonzero(is_new) + 1, [len(order)]])
        self.offsets = offsets_of(chunks.tokens[self._chunks])[self._first_chunks]
        self._span = 1 if in_sequence else max(size * lane_tokens // stride, 1)

    def rows(self, window: int) -> Ints:
        """Returns a window's rows, before they are shuffled."""
        chunks = self._chunks[self._first_chunks[window] : self._first_chunks[window + 1]]
        starts = self._chunk_starts[chunks]
        return runs(starts, self._chunk_starts[chunks + 1] - starts)

    def order(self, length: int, window: Callable[[int], Ints]) -> _native.PackOrder:
        """See `SampleWindows.order`."""
        groups, sizes = self._groups, (self._packs, length, self._stride)
        lanes = groups.size, groups.places, self._first_packs, self._long_before, self._span
        windows = window, _OPEN_WINDOWS * groups.total
        return _native.PackOrder.of_lanes(sizes, self.offsets, lanes, self._key, windows)


def _shuffled_chunks(chunks: Chunks, key: int) -> Ints:
    blocks = permute(np.arange(len(chunks.counts)), len(chunks.counts), key_of(key, "blocks"))
    counts = chunks.counts[blocks]
    order = runs(offsets_of(chunks.counts)[blocks], counts)
    if chunks.forwards or counts.max() == 1:
        return order
    # Most blocks have few chunks, which are much quicker to sort by random keys than to permute.
    keys = (mix(key_of(key, "chunks"), order) >> np.uint64(40)).astype(np.int64)
    return order[np.argsort(np.arange(len(counts)).repeat(counts) << 24 | keys, kind="stable")]
