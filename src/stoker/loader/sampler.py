"""Decides which positions of an epoch's sequence each rank takes in each step."""

import sys
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

import numpy as np

from stoker.columns import Ints
from stoker.loader.state import Cursor
from stoker.order.lanes import lane_places, rank_remainder

Last: TypeAlias = Literal["short", "drop", "pad"]


class Sampler(Protocol):
    """Divides an epoch into steps, of which every rank takes the same number."""

    @property
    def rows(self) -> int:
        """The number of rows. A sample's position at or past it is filler."""

    @property
    def world_size(self) -> int:
        """The number of ranks that divide a step."""

    @property
    def stride(self) -> int:
        """How far one step moves the cursor."""

    @property
    def batch_size(self) -> int:
        """The typical number of rows in a batch."""

    def count(self, cursor: Cursor, at_most: int = sys.maxsize) -> int:
        """Returns the number of steps to the end of the epoch, or `at_most` if there are more."""

    def positions(self, cursor: Cursor, count: int, first_lane: int) -> tuple[Ints, Ints]:
        """Returns this rank's positions in `count` steps, and the offset of each step in them.

        Position 0 belongs to `first_lane`.
        """

    def rows_before(self, cursor: Cursor) -> int:
        """Returns about how many rows the epoch has before the cursor."""


@dataclass(frozen=True)
class FixedBatchSampler:
    """Divides an epoch into steps of a fixed batch size.

    A step that starts at position p covers the positions [p, p + stride). Without lanes, rank r
    takes those that equal r modulo the world size. With lanes, the positions are sorted by the
    place of their lane, and rank r takes the r-th of equal parts. A position at or past `rows` is
    filler: it only completes the last step, and is false in `batch.valid`.
    """

    rows: int
    batch_size: int
    rank: int
    world_size: int
    last: Last

    @property
    def stride(self) -> int:
        return self.batch_size * self.world_size

    def count(self, cursor: Cursor, at_most: int = sys.maxsize) -> int:
        full_steps, tail_rows = divmod(max(self.rows - cursor.position, 0), self.stride)
        return min(full_steps + (tail_rows > 0 and self.last != "drop"), at_most)

    def positions(self, cursor: Cursor, count: int, first_lane: int) -> tuple[Ints, Ints]:
        start, lanes = cursor.position, cursor.order.dealt_lanes
        if not lanes or self.world_size == 1:
            return self._by_remainder(start, count, self.rank)
        if (remainder := rank_remainder(self.rank, self.world_size, lanes)) is not None:
            return self._by_remainder(start, count, remainder - first_lane)
        # The remainders say how many positions the rank takes, and which of them are fillers.
        positions, offsets = self._by_remainder(start, count, start + self.rank)
        for step, offset in enumerate(offsets[:-1].tolist()):
            first = start + step * self.stride
            own = self._by_place(first, min(self.stride, self.rows - first), lanes, first_lane)
            positions[offset : offset + len(own)] = own
        return positions, offsets

    def rows_before(self, cursor: Cursor) -> int:
        return cursor.position

    def _by_remainder(self, start: int, count: int, remainder: int) -> tuple[Ints, Ints]:
        first = start + (remainder - start) % self.world_size
        offsets = np.arange(0, (count + 1) * self.batch_size, self.batch_size)
        if self.last == "short":
            # This rank's rows from the last step onwards. The negations round the division up.
            rows_left = -((first + (count - 1) * self.stride - self.rows) // self.world_size)
            offsets[-1] = (count - 1) * self.batch_size + min(max(rows_left, 1), self.batch_size)
        stop = first + int(offsets[-1]) * self.world_size
        return np.arange(first, stop, self.world_size), offsets

    def _by_place(self, first: int, count: int, lanes: int, first_lane: int) -> Ints:
        """Returns this rank's part of the `count` positions from `first`, in ascending order."""
        size, extra = divmod(count, self.world_size)
        start, stop = (rank * size + min(rank, extra) for rank in (self.rank, self.rank + 1))
        if start == stop:
            return np.empty(0, np.int64)
        offsets = np.arange(count)
        places = lane_places((offsets + (first + first_lane) % lanes) % lanes, lanes)
        own = np.partition(places * count + offsets, (start, stop - 1))[start:stop]
        return first + np.sort(own % count)
