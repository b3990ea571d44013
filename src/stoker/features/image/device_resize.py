"""Crops, resizes, orients and flips many images together, on any torch device.

Images are padded to a common size (the canvas) and multiplied by two matrices of antialiasing
filter weights, so the number of kernel launches does not grow with the batch. The weights are
integers that add up to 2048. Every sum is therefore exact in float32, even under TF32, and an
image's result does not depend on the other images in the batch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints, Selection, groups, offsets_of
from stoker.transforms.geometry import Floats, Plan

_WEIGHT_SUM = 2048
_CANVAS_BYTES = 256 << 20
# For each EXIF orientation: whether the upright y and x axes are reversed in the stored image.
_REVERSED_AXES = np.array(
    [[0, 0], [0, 0], [0, 1], [1, 1], [1, 0], [0, 0], [0, 1], [1, 1], [1, 0]], bool
)


@dataclass(frozen=True)
class Windows:
    """A plan, converted to the (y, x) axes of the stored images. Arrays have a row per image."""

    corners: Ints  # Top, left, bottom and right of the region that the filter reads.
    origins: Floats  # The centre of the first output pixel, within the region.
    steps: Floats  # The distance between output pixels, which is negative on a reversed axis.
    sizes: Ints
    transposed: NDArray[np.bool_]  # Whether the result is to be transposed.

    @classmethod
    def of(cls, plan: Plan, upright: Ints, orientation: Ints) -> Windows:
        """Converts a plan, given each image's upright size and EXIF orientation."""
        start, extent = plan.crops[:, 1::-1], plan.crops[:, :1:-1]
        bounds_start = plan.bounds[:, 1::-1]
        steps = extent / plan.sizes
        margin = np.maximum(steps, 1) - steps / 2
        low = np.maximum(np.floor(start - margin + 0.5), bounds_start)
        high = np.minimum(
            np.ceil(start + extent + margin - 0.5), bounds_start + plan.bounds[:, :1:-1]
        )
        flips = np.column_stack([np.zeros(len(plan), bool), plan.flips])
        origins = np.where(flips, start + extent - steps / 2, start + steps / 2)
        # EXIF orientations 5 to 8 swap the axes.
        reversed_axes, transposed = _REVERSED_AXES[orientation], orientation >= 5
        low, high = (
            np.where(reversed_axes, upright - high, low),
            np.where(reversed_axes, upright - low, high),
        )
        origins = np.where(reversed_axes, upright - origins, origins) - low

        def to_stored_axes(pairs: Any) -> Any:
            return np.where(transposed[:, None], pairs[:, ::-1], pairs)

        corners = np.hstack([to_stored_axes(low), to_stored_axes(high)]).astype(np.int64)
        steps = to_stored_axes(np.where(flips ^ reversed_axes, -steps, steps))
        return cls(corners, to_stored_axes(origins), steps, to_stored_axes(plan.sizes), transposed)

    def __getitem__(self, rows: Selection) -> Windows:
        return Windows(**{name: array[rows] for name, array in vars(self).items()})

    @property
    def extents(self) -> Ints:
        """The (height, width) of each region."""
        return self.corners[:, 2:] - self.corners[:, :2]


def upload(array: NDArray[Any], device: Any) -> Any:
    """Copies an array to a device without blocking, since a blocking copy busy-waits."""
    import torch

    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def resize(crops: Sequence[Any], windows: Windows) -> Iterator[tuple[Ints, Any]]:
    """Resizes the windows' regions, which are uint8 tensors (height, width, 3), in groups.

    Yields the indices of each group, with its results as uint8 (count, 3, height, width).
    """
    extents = windows.extents
    # To limit padding, images share a canvas only if they are small or within a factor of two in
    # size.
    size_classes = np.ceil(np.log2(np.maximum(extents, 512))).astype(np.int64)
    group_keys = np.column_stack([windows.sizes, windows.transposed, size_classes])
    for _, indices in groups(np.unique(group_keys, axis=0, return_inverse=True)[1].reshape(-1)):
        largest = np.maximum(extents[indices].max(axis=0), windows.sizes[indices[0]])
        # A canvas pixel takes 12 bytes: three channels of float32.
        images_per_chunk = max(_CANVAS_BYTES // (12 * int(largest.prod())), 1)
        for chunk in np.array_split(indices, -(-len(indices) // images_per_chunk)):
            yield chunk, _resize([crops[index] for index in chunk.tolist()], windows[chunk])


def _resize(crops: list[Any], windows: Windows) -> Any:
    import torch

    device, extents = crops[0].device, windows.extents
    (height, width), (out_height, out_width) = (
        extents.max(axis=0).tolist(),
        windows.sizes[0].tolist(),
    )
    image_starts = offsets_of(3 * extents.prod(axis=1))[:-1]
    table = np.column_stack([image_starts, extents, windows.origins, windows.steps])
    starts, heights, widths, *axes = upload(table, device).T[:, :, None]
    flat = torch.cat([*(crop.reshape(-1) for crop in crops), crops[0].new_zeros(3 * width)])
    # A canvas row is padded with whatever follows it in memory. The padding gets zero weight.
    line_starts = (
        torch.minimum(torch.arange(height, device=device), heights - 1) * widths * 3 + starts
    )
    canvas = flat.unfold(0, 3 * width, 1)[line_starts.long()].float()
    vertical = _weights(axes[0], axes[2], heights, out_height, height)
    horizontal = _weights(axes[1], axes[3], widths, out_width, width)
    resized_rows = _rescale(vertical @ canvas).view(-1, out_height, width, 3).permute(0, 3, 1, 2)
    result = _rescale(resized_rows.reshape(-1, 3 * out_height, width) @ horizontal.mT).to(
        torch.uint8
    )
    result = result.view(-1, 3, out_height, out_width)
    return result.mT.contiguous() if windows.transposed[0] else result


def _weights(origins: Any, steps: Any, extents: Any, output_count: int, input_count: int) -> Any:
    """Returns triangle filter weights (images, outputs, inputs), clipped at the edges."""
    import torch

    centres = origins + steps * torch.arange(output_count, device=origins.device) - 0.5
    positions = torch.arange(input_count, device=origins.device, dtype=torch.float32)
    distances = (positions - centres.float()[:, :, None]).abs_()
    # The triangle peaks at 4096, and falls to zero over one step or at least one pixel.
    slope = (-4096 / steps.abs().clamp(min=1)).float()[:, :, None]
    # Rounding to integers makes the cumulative sum exact in any order of summation.
    triangle = (
        distances.mul_(slope).add_(4096).clamp_(min=0).round_().mul_(positions < extents[:, None])
    )
    cumulative = triangle.cumsum_(dim=2)
    scaled_cumulative = cumulative.mul(_WEIGHT_SUM / cumulative[:, :, -1:]).round_()
    return scaled_cumulative.diff(dim=2, prepend=torch.zeros_like(scaled_cumulative[:, :, :1]))


def _rescale(sums: Any) -> Any:
    return sums.div_(_WEIGHT_SUM).round_()
