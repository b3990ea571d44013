"""Crop, antialiased resize, EXIF turn and flip for many pictures at once, on any torch device.

Pictures are laid on one canvas and multiplied by two matrices of filter weights, so the number of
kernel launches does not grow with the batch. Weights are whole numbers that add up to 2048. Then
every sum is exact in float32, even under TF32, and a picture's bytes do not depend on its company.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints, Selection, groups, offsets_of
from stoker.transforms.geometry import Floats, Plan

_UNIT = 2048
_CANVAS_BYTES = 256 << 20
# By EXIF orientation: whether the upright y and x run against the stored axis that each lies on.
_AGAINST = np.array([[0, 0], [0, 0], [0, 1], [1, 1], [1, 0], [0, 0], [0, 1], [1, 1], [1, 0]], bool)


@dataclass(frozen=True)
class Windows:
    """A plan in the axes (y, x) of the pictures as they are stored. Each array has a row each."""

    corners: Ints  # Top, left, bottom and right of the region that the filter reads.
    origins: Floats  # The centre of the first output pixel, within the region.
    steps: Floats  # From one output pixel to the next; negative where it runs backwards.
    sizes: Ints
    turned: NDArray[np.bool_]  # Whether the result is to be transposed.

    @classmethod
    def of(cls, plan: Plan, upright: Ints, orientation: Ints) -> Windows:
        start, extent = plan.crops[:, 1::-1], plan.crops[:, :1:-1]
        least = plan.bounds[:, 1::-1]
        steps = extent / plan.sizes
        reach = np.maximum(steps, 1) - steps / 2
        low = np.maximum(np.floor(start - reach + 0.5), least)
        high = np.minimum(np.ceil(start + extent + reach - 0.5), least + plan.bounds[:, :1:-1])
        flips = np.column_stack([np.zeros(len(plan), bool), plan.flips])
        origins = np.where(flips, start + extent - steps / 2, start + steps / 2)
        against, turned = _AGAINST[orientation], orientation >= 5
        low, high = np.where(against, upright - high, low), np.where(against, upright - low, high)
        origins = np.where(against, upright - origins, origins) - low

        def stored(pairs: Any) -> Any:
            return np.where(turned[:, None], pairs[:, ::-1], pairs)

        corners = np.hstack([stored(low), stored(high)]).astype(np.int64)
        steps = stored(np.where(flips ^ against, -steps, steps))
        return cls(corners, stored(origins), steps, stored(plan.sizes), turned)

    def __getitem__(self, rows: Selection) -> Windows:
        return Windows(**{name: array[rows] for name, array in vars(self).items()})

    @property
    def extents(self) -> Ints:
        return self.corners[:, 2:] - self.corners[:, :2]


def upload(array: NDArray[Any], device: Any) -> Any:
    """An array as a tensor on a device. A blocking copy would spin until the stream is idle."""
    import torch

    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def resize(crops: Sequence[Any], windows: Windows) -> Iterator[tuple[Ints, Any]]:
    """Takes each window's region as uint8 (height, width, 3). Yields the numbers of some of them,
    with their results as uint8 (count, 3, height, width), until all are done."""
    extents = windows.extents
    # Those that share a canvas differ by less than twice, or are small, so little of it is waste.
    octaves = np.ceil(np.log2(np.maximum(extents, 512))).astype(np.int64)
    traits = np.column_stack([windows.sizes, windows.turned, octaves])
    for _, places in groups(np.unique(traits, axis=0, return_inverse=True)[1].reshape(-1)):
        largest = np.maximum(extents[places].max(axis=0), windows.sizes[places[0]])
        count = max(_CANVAS_BYTES // (12 * int(largest.prod())), 1)
        for part in np.array_split(places, -(-len(places) // count)):
            yield part, _resize([crops[place] for place in part.tolist()], windows[part])


def _resize(crops: list[Any], windows: Windows) -> Any:
    import torch

    device, extents = crops[0].device, windows.extents
    (height, width), (rows, columns) = extents.max(axis=0).tolist(), windows.sizes[0].tolist()
    line_starts = offsets_of(3 * extents.prod(axis=1))[:-1]
    table = np.column_stack([line_starts, extents, windows.origins, windows.steps])
    starts, heights, widths, *axes = upload(table, device).T[:, :, None]
    flat = torch.cat([*(crop.reshape(-1) for crop in crops), crops[0].new_zeros(3 * width)])
    # A canvas line runs on into whatever follows it in memory. Those samples get no weight.
    lines = torch.minimum(torch.arange(height, device=device), heights - 1) * widths * 3 + starts
    canvas = flat.unfold(0, 3 * width, 1)[lines.long()].float()
    down = _weights(axes[0], axes[2], heights, rows, height)
    across = _weights(axes[1], axes[3], widths, columns, width)
    middle = _rounded(down @ canvas).view(-1, rows, width, 3).permute(0, 3, 1, 2)
    result = _rounded(middle.reshape(-1, 3 * rows, width) @ across.mT).to(torch.uint8)
    result = result.view(-1, 3, rows, columns)
    return result.mT.contiguous() if windows.turned[0] else result


def _weights(origins: Any, steps: Any, extents: Any, outputs: int, inputs: int) -> Any:
    """(count, outputs, inputs): a triangle round each output's centre, cut off at the edges."""
    import torch

    centres = origins + steps * torch.arange(outputs, device=origins.device) - 0.5
    places = torch.arange(inputs, device=origins.device, dtype=torch.float32)
    distances = (places - centres.float()[:, :, None]).abs_()
    gain = (-4096 / steps.abs().clamp(min=1)).float()[:, :, None]
    # Whole heights, so that their running total is exact in whatever order it is summed.
    heights = distances.mul_(gain).add_(4096).clamp_(min=0).round_().mul_(places < extents[:, None])
    totals = heights.cumsum_(dim=2)
    reached = totals.mul(_UNIT / totals[:, :, -1:]).round_()
    return reached.diff(dim=2, prepend=torch.zeros_like(reached[:, :, :1]))


def _rounded(sums: Any) -> Any:
    return sums.div_(_UNIT).round_()
