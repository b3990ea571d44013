"""`Transform`: where each picture's geometric steps take its points and its pixels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Ints
from stoker.features.image import Image, pixels
from stoker.features.image.draws import Draws
from stoker.transforms.plan import FILTERS, Floats, Plan

# For each EXIF orientation: whether it swaps the axes, then mirrors x, and then mirrors y.
_TURNS = np.array(
    [[n >= 5, n in (2, 3, 6, 7), n in (3, 4, 7, 8)] for n in range(9)],
)
# The columns of a warp's row in a table of steps.
_MATRIX, _FILTER, _FILL = slice(1, 7), 7, slice(8, 12)


@dataclass(frozen=True, eq=False)
class Transform:
    """The geometric steps that `image` applies to some pictures: a turn, a plan, and warps."""

    image: Image
    sizes: Ints  # The upright (height, width) of each picture.
    orientation: Ints
    plan: Plan
    warps: Floats  # The rows of the warps in a table of steps, in the order in which they apply.
    warped: Ints  # The picture of each warp, in ascending order.

    @classmethod
    def of(cls, image: Image, draws: Draws) -> Transform:
        no_warps = np.empty(0, np.int64), np.empty((0, _FILL.stop))
        warped, warps = no_warps if draws.steps is None else draws.steps.warps()
        return cls(image, draws.sizes, draws.orientation, draws.plan, warps, warped)

    def __len__(self) -> int:
        return len(self.sizes)

    def subset(self, selected: NDArray[np.bool_]) -> Transform:
        """Returns the transform of the pictures for which `selected` is true."""
        rows, kept = np.flatnonzero(selected), selected[self.warped]
        return replace(
            self,
            sizes=self.sizes[rows],
            orientation=self.orientation[rows],
            plan=self.plan[rows],
            warps=self.warps[kept],
            warped=np.searchsorted(rows, self.warped[kept]),
        )

    def extents(self, frame: str) -> Ints:
        """Returns each picture's (width, height) in the frame "stored" or "upright"."""
        swapped = _TURNS[self.orientation, :1] & (frame == "stored")
        return np.where(swapped, self.sizes, self.sizes[:, ::-1])

    def is_on_side(self, rows: Ints) -> NDArray[np.bool_]:
        """Returns whether the EXIF orientation swaps the edges of each of these pictures."""
        return _TURNS[self.orientation[rows], 0]

    def mirrored(self, frame: str) -> NDArray[np.bool_]:
        """Returns whether each output is a mirror image of the picture in this frame."""
        mirrors = self.plan.flips.astype(np.int64) + self.plan.vflips
        if frame == "stored":
            mirrors += _TURNS[self.orientation].sum(axis=1)
        reflects = _determinants(self.warps[:, _MATRIX].reshape(-1, 2, 3)) < 0
        return (mirrors + np.bincount(self.warped[reflects], minlength=len(self))) % 2 == 1

    def place(self, points: Floats, rows: Ints, frame: str) -> Floats:
        """Takes points (m, k, 2) of the pictures `rows` (m,) to the output, before any warp."""
        if frame == "stored" and (self.orientation != 1).any():
            turns = _TURNS[self.orientation[rows], None]
            points = np.where(turns[..., :1], points[..., ::-1], points)
            points = np.where(turns[..., 1:], self.sizes[rows, None, ::-1] - points, points)
        return move(points, self.plan.matrices[rows])

    def placed_limits(self, rows: Ints) -> tuple[Ints, Ints]:
        """Returns the least and greatest (x, y) of the output that these pictures fill."""
        placements = self.plan.placements[rows]
        return placements[:, :2], placements[:, :2] + placements[:, 2:]

    def warp_rounds(self, rows: Ints) -> Iterator[tuple[Ints, Floats, Ints]]:
        """Yields the first warps of the pictures `rows`, then the second ones, and so on.

        Each item holds the indices into `rows` that have such a warp, the matrices (2, 3) that move
        their points, and the (width, height) outside which points are then lost.
        """
        counts = np.bincount(self.warped, minlength=len(self))[rows]
        first, matrices = np.searchsorted(self.warped, rows), _inverses(self.warps[:, _MATRIX])
        for number in range(counts.max(initial=0)):
            indices = np.flatnonzero(counts > number)
            yield indices, matrices[first[indices] + number], self.plan.sizes[rows[indices], ::-1]

    @cached_property
    def _nearest(self) -> tuple[Plan, Floats]:
        """The plan without its padding, and the warps, both with the nearest filter."""
        table, warps = self.plan.table.copy(), self.warps.copy()
        table[:, 8:10], table[:, 12:14] = self.plan.placements[:, :1:-1], 0
        table[:, 16] = warps[:, _FILTER] = FILTERS.index("nearest")
        return Plan(table), warps

    def sample(self, mask: NDArray[Any], row: int, fill: Any, out: NDArray[Any]) -> None:
        """Copies the nearest pixel of a picture's upright mask to each pixel of `out`.

        The nearest filter only copies bytes, so the bytes of a value can pass through the picture's
        own kernels as channels. `out` is contiguous, and its items have at most four bytes.
        """
        (plan, warps), output = self._nearest, pixels.Output.of()
        warps = warps[slice(*np.searchsorted(self.warped, [row, row + 1]))].copy()
        left, top, width, height = map(int, self.plan.table[row, 12:16])
        mask = np.ascontiguousarray(mask, mask.dtype if mask.itemsize <= 4 else out.dtype)
        sampled = np.empty((height, width), mask.dtype)
        pixels.resize([_as_channels(mask)], plan[row : row + 1], output, sampled)
        canvas = np.empty_like(out) if len(warps) else out
        if sampled.shape != out.shape:
            canvas.fill(fill)
        canvas[top : top + height, left : left + width] = sampled
        if len(warps):
            warps[:, _FILL] = np.resize(np.array([fill], out.dtype).view(np.uint8), 4)
            _native.apply_steps(_as_channels(canvas), warps, output, pixels.as_bytes(out))


def turn(mask: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Returns a view of a stored mask that is upright."""
    swap, mirror_x, mirror_y = _TURNS[orientation].tolist()
    return (mask.T if swap else mask)[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]


def move(points: Floats, matrices: Floats) -> Floats:
    """Applies one matrix (2, 3) to each set of points (k, 2).

    A matrix product could round differently for different batch sizes, so none is used.
    """
    matrices = matrices[:, None]
    x, y = points[..., :1], points[..., 1:]
    return x * matrices[..., 0] + y * matrices[..., 1] + matrices[..., 2]


def _determinants(matrices: Floats) -> Floats:
    return matrices[:, 0, 0] * matrices[:, 1, 1] - matrices[:, 0, 1] * matrices[:, 1, 0]


def _inverses(flat: Floats) -> Floats:
    a, b, c, d, e, f = flat.T
    inverses = np.stack([e, -b, b * f - c * e, -d, a, c * d - a * f], axis=1)
    return (inverses / (a * e - b * d)[:, None]).reshape(-1, 2, 3)


def _as_channels(mask: NDArray[Any]) -> NDArray[np.uint8]:
    return mask.view(np.uint8).reshape(*mask.shape, mask.itemsize)
