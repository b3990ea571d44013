"""`Transform`: where each picture's geometric steps take its points and its pixels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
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

    def frame_hint(self, row: int, frame: str) -> str:
        """Returns a sentence that suggests the other frame, if this picture is turned."""
        if self.orientation[row] == 1:
            return ""
        other = "upright" if frame == "stored" else "stored"
        return (
            f". The picture has the EXIF orientation {self.orientation[row]}. If the annotations "
            f"were made on the {other} picture, pass frame={other!r} to all of them"
        )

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

    def sampler(self, row: int) -> Sampler:
        """Returns the object that samples the masks of one picture."""
        plan = self.plan[row : row + 1]
        crop, placement = plan.crops[0].tolist(), plan.placements[0].tolist()
        height, width = self.sizes[row].tolist()
        rows = _nearest(crop[1], crop[3], placement[3], height, plan.vflips[0])
        columns = _nearest(crop[0], crop[2], placement[2], width, plan.flips[0])
        start, stop = np.searchsorted(self.warped, [row, row + 1]).tolist()
        return Sampler(rows, columns, placement[1], placement[0], self.warps[start:stop])


@dataclass(frozen=True, eq=False)
class Sampler:
    """Copies, to each pixel of an output, the nearest pixel of an upright mask."""

    rows: Ints
    columns: Ints
    top: int
    left: int
    warps: Floats

    def write(self, mask: NDArray[Any], fill: Any, out: NDArray[Any]) -> None:
        """Writes a mask to the contiguous array `out`, whose items have at most four bytes."""
        canvas = np.empty_like(out) if len(self.warps) else out
        sampled = mask[self.rows].take(self.columns, axis=1)
        if sampled.shape != out.shape:
            canvas.fill(fill)
        height, width = sampled.shape
        canvas[self.top : self.top + height, self.left : self.left + width] = sampled
        if len(self.warps):
            # A nearest warp only copies bytes, so the bytes of a value can pass as channels.
            warps = self.warps.copy()
            warps[:, _FILTER] = FILTERS.index("nearest")
            warps[:, _FILL] = np.resize(np.array([fill], out.dtype).view(np.uint8), 4)
            channels = canvas.view(np.uint8).reshape(*out.shape, -1)
            _native.apply_steps(channels, warps, pixels.Output.of(), pixels.as_bytes(out))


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


def _nearest(start: float, extent: float, size: int, length: int, reverse: bool) -> Ints:
    """Returns the source pixel under the centre of each of `size` output pixels."""
    indices = (start + (np.arange(size) + 0.5) * (extent / size)).astype(np.int64)
    return np.minimum(indices[::-1] if reverse else indices, length - 1)
