"""The order of documents in the endless streams from which packs of raw text are cut.

A corpus is divided into parts. Each pass permutes the parts, and divides their bytes among the
streams. Two streams that share a part each take the same fraction of every window in it, so they
are balanced even if the part is sorted by length. Every document is in one stream in each pass.

Saved states depend on these exact results, so they must not change.
"""

from __future__ import annotations

import copy
from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stoker.columns import Ints, groups, offsets_of
from stoker.order.keys import key_of, mix, permute
from stoker.order.lanes import Blocks, lane_places, shuffled_blocks

# A stream has at least this many documents or bytes in a pass, on average. With less, streams would
# differ much in length, and repeat their documents at different rates.
_MIN_DOCUMENTS, _MIN_BYTES = 256, 4 << 20
# Fractions of a part are integers with this many bits, which are equal on every machine.
_FRACTION_BITS = 28


@dataclass(frozen=True, eq=False)
class Corpus:
    """The lasting facts about some documents that determine their order."""

    starts: Ints  # The first document of each part, then the number of documents. None is empty.
    byte_ranges: Blocks  # Its `starts` are the running total of the parts' bytes.
    block_starts: Ints  # The first document of each block. They include `starts`.
    window_rows: int = 0  # The documents in a window. With 0, each block is one window.

    @classmethod
    def of(cls, starts: Ints, sizes: Ints, block_starts: Ints, window_rows: int = 0) -> Corpus:
        return cls(starts, Blocks(offsets_of(sizes), 0, 0), block_starts, window_rows)

    @classmethod
    def whole(cls, documents: int, size: int = 1) -> Corpus:
        """Returns a corpus of one window, whose shuffle is a true one."""
        starts = np.array([0, documents])
        return cls.of(starts, np.array([size]), starts)

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def total_bytes(self) -> int:
        return int(self.byte_ranges.starts[-1])

    def stream_count(self, lanes: int) -> int:
        """Returns the number of streams. It is less than `lanes` only for a small corpus."""
        limit = max(len(self) // _MIN_DOCUMENTS, min(len(self), self.total_bytes // _MIN_BYTES), 1)
        return lanes if lanes <= limit else 1 << (limit.bit_length() - 1)

    def windows(self, part: int) -> Ints:
        """Returns the first document of each window of a part, followed by the part's end."""
        start, stop = self.starts[part : part + 2]
        if self.window_rows:
            return np.append(np.arange(start, stop, self.window_rows), stop)
        first, last = self.block_starts.searchsorted([start, stop])
        return self.block_starts[first : last + 1]


@lru_cache(16)
def _lane_table(lanes: int, streams: int) -> Ints:
    """For each lane: its stream, its number among that stream's lanes, and how many those are."""
    table = np.empty((3, lanes), np.int64)
    table[0] = lane_places(np.arange(lanes), lanes) * streams // lanes
    for _, members in groups(table[0]):
        table[1, members], table[2, members] = np.arange(len(members)), len(members)
    return table


def locate_packs(numbers: Ints, lanes: int, streams: int) -> tuple[Ints, Ints]:
    """Returns the stream of each pack, and the pack's number in that stream.

    Pack q belongs to lane `q % lanes`. Lanes at neighbouring places that share a stream take its
    packs in turn.
    """
    turns, lane_numbers = np.divmod(numbers, lanes)
    stream_numbers, seats, sharing = _lane_table(lanes, streams)[:, lane_numbers]
    return stream_numbers, turns * sharing + seats


class _Share(NamedTuple):
    """A stream's documents in one part, window by window in the order in which it reads them."""

    offsets: Ints  # The number of documents before each window, followed by their total.
    windows: Ints  # Rows of: first document, size, and the first permuted place that is taken.
    keys: np.ndarray[tuple[int], np.dtype[np.uint64]]  # The key of each window's permutation.


class _Pass(NamedTuple):
    """A stream's parts in one pass, in the order in which it reads them."""

    number: int
    parts: Ints
    offsets: list[int]  # The number of documents before each part, followed by their total.
    shares: dict[int, _Share]  # By part: those at the two ends, which other streams may share.


class DocumentOrder:
    """The endless sequence of one stream's documents. It is not thread-safe.

    Without a key, there is one stream, which goes through the documents in their stored order.
    """

    def __init__(self, corpus: Corpus, key: int | None, lanes: int = 1, stream: int = 0) -> None:
        self._corpus, self._key, self._lanes, self._stream = corpus, key, lanes, stream
        streams = corpus.stream_count(lanes)
        self.is_only_stream = streams == 1
        self.pass_length = -(-len(corpus) // streams)  # The documents in a pass, on average.
        # The stream's bytes are in proportion to the places of its lanes.
        self._places = [-(-number * lanes // streams) for number in (stream, stream + 1)]
        self._pass_starts = [0]
        self._pass: _Pass | None = None
        self._share: tuple[tuple[int, int], _Share] | None = None

    def copy(self) -> DocumentOrder:
        """Returns the same sequence, for use on another thread."""
        result = copy.copy(self)
        result._pass_starts = list(self._pass_starts)
        return result

    def documents(self, start: int, count: int) -> Ints:
        """Returns `count` consecutive documents of the sequence, from its number `start`."""
        if self._key is None:
            return np.arange(start, start + count) % len(self._corpus)
        pieces = [self.within_part(start, count)]
        while count := count - len(pieces[-1]):
            start += len(pieces[-1])
            pieces.append(self.within_part(start, count))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def within_part(self, start: int, limit: int) -> Ints:
        """Like `documents`, but returns fewer than `limit` if the part or the pass ends first."""
        if self._key is None:
            start %= len(self._corpus)
            return np.arange(start, min(start + limit, len(self._corpus)))
        current, start = self._find_pass(start)
        index = bisect_right(current.offsets, start) - 1
        share = self._share_of(current, int(current.parts[index]))
        start -= current.offsets[index]
        stop = min(start + limit, current.offsets[index + 1] - current.offsets[index])
        window = int(share.offsets.searchsorted(start, "right")) - 1
        if stop <= share.offsets[window + 1]:  # Most calls stay in a window, which is quicker.
            first, size, skipped = share.windows[:, window].tolist()
            shift = skipped - int(share.offsets[window])
            places = np.arange(start + shift, stop + shift)
            return first + permute(places, size, int(share.keys[window]))
        places = np.arange(start, stop)
        windows = share.offsets.searchsorted(places, "right") - 1
        firsts, sizes, skipped = share.windows.take(windows, axis=1)
        places += skipped - share.offsets[windows]
        return firsts + permute(places, sizes, share.keys[windows])

    def _find_pass(self, number: int) -> tuple[_Pass, int]:
        """Returns the pass that holds a number of the sequence, and the number within the pass."""
        if self.is_only_stream:
            pass_number, number = divmod(number, len(self._corpus))
            return self._planned(pass_number), number
        starts = self._pass_starts
        while starts[-1] <= number:
            starts.append(starts[-1] + self._planned(len(starts) - 1).offsets[-1])
        pass_number = bisect_right(starts, number) - 1
        return self._planned(pass_number), number - starts[pass_number]

    def _pass_key(self, number: int) -> int:
        assert self._key is not None
        return key_of(self._key, "stream", number)

    def _planned(self, number: int) -> _Pass:
        if self._pass is not None and self._pass.number == number:
            return self._pass
        corpus, lanes, key = self._corpus, self._lanes, self._pass_key(number)
        order, offsets = shuffled_blocks(corpus.byte_ranges, key)
        # These are offsets in bytes times `lanes`, which makes them whole numbers.
        bounds = [place * corpus.total_bytes for place in self._places]
        first = int(offsets.searchsorted(bounds[0] // lanes, "right")) - 1
        stop = int(offsets.searchsorted(-(-bounds[1] // lanes)))
        parts = order[first:stop]
        counts, shares = corpus.starts[parts + 1] - corpus.starts[parts], {}
        for index in {first, stop - 1}:
            start, end = (int(offset) * lanes for offset in offsets[index : index + 2])
            low, high = (
                (min(max(bound, start), end) - start << _FRACTION_BITS) // (end - start)
                for bound in bounds
            )
            part = int(order[index])
            shares[part] = self._divide(key, part, low, high)
            counts[index - first] = shares[part].offsets[-1]
        # Every other stream runs backwards, so two streams use a part that they share together.
        step = -1 if self._stream % 2 else 1
        self._pass = _Pass(number, parts[::step], offsets_of(counts[::step]).tolist(), shares)
        return self._pass

    def _share_of(self, current: _Pass, part: int) -> _Share:
        if part in current.shares:
            return current.shares[part]
        if self._share is None or self._share[0] != (current.number, part):
            whole = self._divide(self._pass_key(current.number), part, 0, 1 << _FRACTION_BITS)
            self._share = (current.number, part), whole
        return self._share[1]

    def _divide(self, key: int, part: int, low: int, high: int) -> _Share:
        """Returns the share of a part that lies between the fractions `low` and `high`."""
        bounds = self._corpus.windows(part)
        # The windows are read forwards from a random one, which suits downloads.
        count = len(bounds) - 1
        order = (np.arange(count) + key_of(key, part, self._stream) % count) % count
        firsts = bounds[order]
        sizes, keys = bounds[order + 1] - firsts, mix(key, firsts)
        # Rounding at random gives each stream its fraction on average, even of a single document.
        rounding = (mix(keys, 0) >> np.uint64(64 - _FRACTION_BITS)).astype(np.int64)
        starts, stops = (sizes * bound + rounding >> _FRACTION_BITS for bound in (low, high))
        return _Share(offsets_of(stops - starts), np.stack([firsts, sizes, starts]), keys)
