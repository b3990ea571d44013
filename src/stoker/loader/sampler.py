"""Decides which positions of an epoch's sequence each rank takes in each step."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from stoker.columns import Ints, offsets_of

Last: TypeAlias = Literal["short", "drop", "pad"]


@dataclass(frozen=True)
class FixedBatchSampler:
    """Divides an epoch into steps of a fixed batch size.

    A step that starts at position p covers the positions [p, p + stride). Rank r takes those that
    equal r modulo the world size. A position at or past `rows` is filler: it only completes the
    last step, and is false in `batch.valid`.
    """

    rows: int
    batch_size: int
    rank: int
    world_size: int
    last: Last

    @property
    def stride(self) -> int:
        """The number of positions that all ranks together take in one step."""
        return self.batch_size * self.world_size

    def count(self, start: int = 0) -> int:
        """Returns the number of steps from a position to the end of the epoch, on any rank."""
        full_steps, tail_rows = divmod(max(self.rows - start, 0), self.stride)
        return full_steps + (tail_rows > 0 and self.last != "drop")

    def positions(self, start: int, count: int) -> tuple[Ints, Ints]:
        """Returns this rank's positions in `count` steps, and the offset of each step in them."""
        first = start + (self.rank - start) % self.world_size
        sizes = np.full(count, self.batch_size)
        if self.last == "short":
            # This rank's rows from the last step onwards. The negations round the division up.
            rows_left = -((first + (count - 1) * self.stride - self.rows) // self.world_size)
            sizes[-1] = min(max(rows_left, 1), self.batch_size)
        offsets = offsets_of(sizes)
        return first + np.arange(offsets[-1]) * self.world_size, offsets
