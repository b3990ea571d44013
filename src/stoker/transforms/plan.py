"""`Plan`: what happens to each image on its way from the file to the output."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints, Selection

Floats: TypeAlias = NDArray[np.float64]

# A filter's code, in a plan and in the native code, is its index here.
FILTERS = ("bilinear", "bicubic", "lanczos", "nearest")
COLUMNS = 21


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    """The crop, output size, flips and padding of each image, with one row of `table` for each.

    The crop is scaled to the size of its placement, flipped, and put there in the output. The rest
    of the output is padding. Source coordinates are in the upright image, that is, after the EXIF
    orientation is applied. The columns of `table` hold `crops` (4), `bounds` (4), `sizes` (2),
    `flips`, `vflips`, `placements` (4), `filters` and `fills` (4).
    """

    table: Floats

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: Selection) -> Plan:
        return Plan(self.table[rows])

    @property
    def crops(self) -> Floats:
        """The box (left, top, width, height) to keep. Scaling first can make it fractional."""
        return self.table[:, :4]

    @property
    def bounds(self) -> Ints:
        """The box that the filter may read: the crop, or the whole image if it is scaled first."""
        return self.table[:, 4:8].astype(np.int64)

    @property
    def sizes(self) -> Ints:
        """The (height, width) of the output, including any padding."""
        return self.table[:, 8:10].astype(np.int64)

    @property
    def flips(self) -> NDArray[np.bool_]:
        """Whether the crop is mirrored from left to right."""
        return self.table[:, 10] != 0

    @property
    def vflips(self) -> NDArray[np.bool_]:
        """Whether the crop is mirrored from top to bottom."""
        return self.table[:, 11] != 0

    @property
    def placements(self) -> Ints:
        """The box (left, top, width, height) of the output that the crop fills."""
        return self.table[:, 12:16].astype(np.int64)

    @property
    def filters(self) -> Ints:
        """The index of the resize filter in `FILTERS`."""
        return self.table[:, 16].astype(np.int64)

    @property
    def fills(self) -> Ints:
        """The 8-bit level of the padding in each of four channels."""
        return self.table[:, 17:21].astype(np.int64)

    @property
    def matrices(self) -> Floats:
        """The (2, 3) matrices that take a point (x, y, 1) of the upright image to the output.

        Coordinates are continuous: the centre of the first pixel is (0.5, 0.5).
        """
        crops, flipped, placements = self.crops, self.table[:, 10:12], self.table[:, 12:16]
        scales = placements[:, 2:] / crops[:, 2:] * (1 - 2 * flipped)
        matrices = np.zeros((len(self), 2, 3))
        matrices[:, [0, 1], [0, 1]] = scales
        matrices[:, :, 2] = placements[:, :2] + flipped * placements[:, 2:] - scales * crops[:, :2]
        return matrices
