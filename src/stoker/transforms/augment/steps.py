"""`Steps`: the operations that were drawn for some samples, with their parameters fixed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stoker import columns
from stoker.columns import Ints, Ragged, Selection
from stoker.transforms.plan import Floats

# Codes in the first column of a step. `Step` in the native code describes them all.
WARP, FUNCTION = 13, 15


@dataclass(frozen=True, slots=True, eq=False)
class Steps:
    """The steps of sample i are the rows `table[offsets[i] : offsets[i + 1]]`, of 12 numbers."""

    table: Floats
    offsets: Ints

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: Selection) -> Steps:
        taken = columns.take(Ragged(self.table, self.offsets), np.arange(len(self))[rows])
        return Steps(taken.values, taken.offsets)

    def warps(self) -> tuple[Ints, Floats]:
        """Returns the sample of each step that moves pixels, and those steps, in order."""
        rows = np.flatnonzero(self.table[:, 0] == WARP)
        return np.searchsorted(self.offsets, rows, "right") - 1, self.table[rows]

    def matrices(self) -> Floats:
        """Returns a 2 x 3 matrix for each sample, which gives where its steps move a point."""
        samples, warps = self.warps()
        # A step holds the matrix from output to input, so it is inverted.
        a, b, x, c, d, y = warps[:, 1:7].T
        inverses = np.array([[d, -b, b * y - d * x], [-c, a, c * x - a * y]]) / (a * d - b * c)
        matrices = np.tile(np.eye(2, 3), (len(self), 1, 1))
        places = np.arange(len(samples)) - np.searchsorted(samples, samples)
        for _, indices in columns.groups(places):
            later, earlier = inverses.transpose(2, 0, 1)[indices], matrices[samples[indices]]
            # `@` would use BLAS, whose rounding depends on the processor.
            product = later[:, :, :1] * earlier[:, :1] + later[:, :, 1:2] * earlier[:, 1:]
            product[:, :, 2] += later[:, :, 2]
            matrices[samples[indices]] = product
        return matrices
