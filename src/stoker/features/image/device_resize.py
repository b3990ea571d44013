"""Crops, resizes, orients, flips and pads many images together, on any torch device.

Images are padded to a common size (the canvas) and multiplied by two matrices of antialiasing
filter weights, so the number of kernel launches does not grow with the batch. The weights are
integers of at most 2048. Every sum is therefore exact in float32, even under TF32, and an image's
result does not depend on the other images in the batch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints, Selection, groups, offsets_of
from stoker.transforms.plan import FILTERS, Floats, Plan

_BILINEAR, _BICUBIC, _LANCZOS, _NEAREST = map(
    FILTERS.index, ("bilinear", "bicubic", "lanczos", "nearest")
)
# For each filter: its radius in output pixels, and the sum of an output's weights. Where some
# weights are negative, another can exceed the sum.
_RADII = np.array([1, 2, 3, 1])
_WEIGHT_SUMS = (2048, 1024, 1024, 1)
# Of two pixels that are equally near, this makes the nearest filter take the later one.
_TIE_BREAK = 1e-7
_CANVAS_BYTES = 256 << 20
# For each EXIF orientation: whether the upright y and x axes are reversed in the stored image.
_REVERSED_AXES = np.array(
    [[0, 0], [0, 0], [0, 1], [1, 1], [1, 0], [0, 0], [0, 1], [1, 1], [1, 0]], bool
)


@dataclass(frozen=True)
class Windows:
    """A plan, converted to the (y, x) axes of the stored images. Arrays have a row per image."""

    corners: Ints  # Top, left, bottom and right of the region that the filter reads.
    origins: Floats  # The centre of the placement's first pixel, within the region.
    steps: Floats  # The distance between output pixels, which is negative on a reversed axis.
    sizes: Ints
    placements: Ints  # Top, left, height and width of the part of the output that is not padding.
    filters: Ints
    fills: Ints
    transposed: NDArray[np.bool_]  # Whether the result is to be transposed.

    @classmethod
    def of(cls, plan: Plan, upright: Ints, orientation: Ints) -> Windows:
        """Converts a plan, given each image's upright size and EXIF orientation."""
        start, extent = plan.crops[:, 1::-1], plan.crops[:, :1:-1]
        bounds_start = plan.bounds[:, 1::-1]
        placed_at, placed_size = plan.placements[:, 1::-1], plan.placements[:, :1:-1]
        steps = extent / placed_size
        margin = _RADII[plan.filters, None] * np.maximum(steps, 1) - steps / 2
        low = np.maximum(np.floor(start - margin + 0.5), bounds_start)
        high = np.minimum(
            np.ceil(start + extent + margin - 0.5), bounds_start + plan.bounds[:, :1:-1]
        )
        flips = np.column_stack([plan.vflips, plan.flips])
        origins = np.where(flips, start + extent - steps / 2, start + steps / 2)
        origins[plan.filters == _NEAREST] += _TIE_BREAK
        # EXIF orientations 5 to 8 swap the axes.
        reversed_axes, transposed = _REVERSED_AXES[orientation], orientation >= 5
        low, high = (
            np.where(reversed_axes, upright - high, low),
            np.where(reversed_axes, upright - low, high),
        )
        origins = np.where(reversed_axes, upright - origins, origins) - low

        def to_stored_axes(pairs: Any) -> Any:
            return np.where(transposed[:, None], pairs[:, ::-1], pairs)

        return cls(
            corners=np.hstack([to_stored_axes(low), to_stored_axes(high)]).astype(np.int64),
            origins=to_stored_axes(origins),
            steps=to_stored_axes(np.where(flips ^ reversed_axes, -steps, steps)),
            sizes=to_stored_axes(plan.sizes),
            placements=np.hstack([to_stored_axes(placed_at), to_stored_axes(placed_size)]),
            filters=plan.filters,
            fills=plan.fills[:, :3],
            transposed=transposed,
        )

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
    group_keys = np.column_stack([windows.sizes, windows.transposed, windows.filters, size_classes])
    for _, indices in groups(np.unique(group_keys, axis=0, return_inverse=True)[1].reshape(-1)):
        largest = np.maximum(extents[indices].max(axis=0), windows.sizes[indices[0]])
        # A canvas pixel takes 12 bytes: three channels of float32.
        images_per_chunk = max(_CANVAS_BYTES // (12 * int(largest.prod())), 1)
        for chunk in np.array_split(indices, -(-len(indices) // images_per_chunk)):
            yield chunk, _resize([crops[index] for index in chunk.tolist()], windows[chunk])


def _resize(crops: list[Any], windows: Windows) -> Any:
    import torch

    device, extents, filter = crops[0].device, windows.extents, int(windows.filters[0])
    height, width = extents.max(axis=0).tolist()
    out_height, out_width = windows.sizes[0].tolist()
    image_starts = offsets_of(3 * extents.prod(axis=1))[:-1]
    axes = [extents, windows.origins, windows.steps, windows.placements]
    table = upload(np.column_stack([image_starts, *axes, windows.fills]), device)
    # Each axis has the region's length, the origin, the step, and the placement's start and length.
    starts, y_axis, x_axis = table[:, :1], table.T[1:11:2, :, None], table.T[2:11:2, :, None]
    flat = torch.cat([*(crop.reshape(-1) for crop in crops), crops[0].new_zeros(3 * width)])
    # A canvas row is padded with whatever follows it in memory. The padding gets zero weight.
    lines = torch.minimum(torch.arange(height, device=device), y_axis[0] - 1)
    canvas = flat.unfold(0, 3 * width, 1)[(lines * x_axis[0] * 3 + starts).long()]
    vertical, placed_rows = _weights(filter, y_axis, out_height, height)
    horizontal, placed_columns = _weights(filter, x_axis, out_width, width)

    def to_levels(sums: Any) -> Any:
        return sums.div_(_WEIGHT_SUMS[filter]).round_().clamp_(0, 255)

    def to_planes(rows: Any) -> Any:
        return rows.unflatten(2, (width, 3)).permute(0, 3, 1, 2).flatten(1, 2).float()

    if filter in (_BICUBIC, _LANCZOS):
        # These filters overshoot, and the CPU's result is clipped after the horizontal pass.
        rows = to_levels(to_planes(canvas) @ horizontal.mT)
        result = to_levels(vertical[:, None] @ rows.unflatten(1, (3, height)))
    else:
        result = to_levels(to_planes(to_levels(vertical @ canvas.float())) @ horizontal.mT)
    result = result.to(torch.uint8).view(-1, 3, out_height, out_width)
    if (windows.placements[:, 2:] != windows.sizes).any():
        is_placed = placed_rows[:, None, :, None] & placed_columns[:, None, None, :]
        result = torch.where(is_placed, result, table[:, 11:, None, None].to(torch.uint8))
    return result.mT.contiguous() if windows.transposed[0] else result


def _weights(filter: int, axis: Any, output_count: int, input_count: int) -> tuple[Any, Any]:
    """Returns the weights (images, outputs, inputs), and which outputs are not padding."""
    import torch

    extents, origins, steps, placed_at, placed_size = axis
    outputs = torch.arange(output_count, device=axis.device) - placed_at
    # Padding gets the weights of the nearest output that has a source.
    placed_outputs = torch.minimum(outputs.clamp(min=0), placed_size - 1)
    centres, is_placed = origins + steps * placed_outputs, outputs == placed_outputs
    positions = torch.arange(input_count, device=axis.device, dtype=torch.float32)
    if filter == _NEAREST:
        nearest = torch.minimum(centres.floor().clamp(min=0), extents - 1)
        return (positions == nearest.float()[:, :, None]).float(), is_placed
    distances = (positions - (centres - 0.5).float()[:, :, None]).abs_()
    heights = _heights(filter, distances, steps.abs().clamp(min=1)[:, :, None])
    # Rounding to integers makes the cumulative sum exact in any order of summation.
    cumulative = heights.round_().mul_(positions < extents[:, None]).cumsum_(dim=2)
    scaled = cumulative.mul(_WEIGHT_SUMS[filter] / cumulative[:, :, -1:]).round_()
    return scaled.diff(dim=2, prepend=torch.zeros_like(scaled[:, :, :1])), is_placed


def _heights(filter: int, distances: Any, widths: Any) -> Any:
    """Evaluates a filter that peaks at 4096, and first reaches zero at a distance of `widths`."""
    if filter == _BILINEAR:
        return distances.mul_((-4096 / widths).float()).add_(4096).clamp_(min=0)
    x = distances.div_(widths.float()).clamp_(max=int(_RADII[filter]))
    if filter == _LANCZOS:
        return x.sinc().mul_(x.div_(3).sinc_()).mul_(4096)
    inner, outer = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    return inner.where(x < 1, outer).mul_(4096)
