"""Plans crops, resizes, flips and padding from image sizes and random keys.

Every decoder uses these plans, so all decoders draw the same crops.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints
from stoker.errors import check_choice, check_count
from stoker.order.keys import Keys, uniform
from stoker.transforms import options
from stoker.transforms.crops import (
    FixedCrop,
    RandomCrop,
    ScaleJitter,
    center_boxes,
    covering,
    fitted,
    padded_center_boxes,
)
from stoker.transforms.plan import COLUMNS, FILTERS, Floats, Plan
from stoker.transforms.sizes import AspectSizes, NativeSize, check_size

Size: TypeAlias = int | Sequence[int] | AspectSizes | NativeSize
Crop: TypeAlias = (
    Literal["random", "center"] | RandomCrop | FixedCrop | ScaleJitter | Sequence[int] | None
)
Fit: TypeAlias = Literal["stretch", "pad"]
Interpolation: TypeAlias = Literal["bilinear", "bicubic", "lanczos", "nearest"]


@dataclass(frozen=True)
class Geometry:
    """The validated options of `stoker.Image` that decide where each pixel goes.

    An image is scaled (by `resize`, `ScaleJitter` or `AspectSizes`), and a box is chosen on the
    result. The box is then stretched or fitted to the output, and flipped.
    """

    size: tuple[int, int] | None = None  # The size of every output, if they all have the same.
    resize: int | None = None
    crop: options.CheckedCrop = None
    flip: float = 0.0
    vflip: float = 0.0
    fit: Fit = "stretch"
    fill: tuple[int, ...] = (0, 0, 0, 0)
    filter: int = 0  # An index into `FILTERS`.
    sizing: AspectSizes | NativeSize | None = None  # In place of `size`.

    @classmethod
    def of(
        cls,
        size: Size | None = None,
        resize: int | None = None,
        crop: Crop = None,
        flip: float = 0,
        *,
        vflip: float = 0,
        fit: Fit = "stretch",
        fill: int | Sequence[int] = 0,
        interpolation: Interpolation = "bilinear",
        channels: int | None = None,
    ) -> Geometry:
        """Validates the options in any of the forms that `stoker.Image` accepts.

        `fill` must suit the output's `channels`, which is 0 if each file keeps its own.
        """
        check_choice("fit", fit, ["stretch", "pad"])
        check_choice("interpolation", interpolation, FILTERS)
        sizing = size if isinstance(size, AspectSizes | NativeSize) else None
        fixed_size = None if size is None or sizing else check_size(size)
        checked_crop = options.check_crop(crop)
        options.check_combination(sizing or fixed_size, resize, checked_crop, fit == "pad")
        if isinstance(sizing, AspectSizes) and fit != "pad":
            checked_crop = checked_crop or "center"
        return cls(
            fixed_size,
            None if resize is None else check_count("resize", resize),
            checked_crop,
            options.check_probability("flip", flip),
            options.check_probability("vflip", vflip),
            fit,
            options.check_fill(fill, channels),
            FILTERS.index(interpolation),
            sizing,
        )

    @property
    def random(self) -> bool:
        """Whether `plan` needs keys."""
        crop = self.crop
        is_random_crop = isinstance(crop, RandomCrop | FixedCrop) or (
            isinstance(crop, ScaleJitter) and crop.random
        )
        return is_random_crop or 0 < self.flip < 1 or 0 < self.vflip < 1

    @property
    def pads(self) -> bool:
        """Whether an output can have padding."""
        if isinstance(self.crop, FixedCrop):
            return bool(self.size or self.crop.padding)
        return self.fit == "pad" or isinstance(self.crop, ScaleJitter)

    @property
    def scales_first(self) -> bool:
        """Whether the crop is chosen on a scaled image, which makes it fractional."""
        return self.resize is not None or isinstance(self.crop, ScaleJitter) or self._covers

    @property
    def _covers(self) -> bool:
        return isinstance(self.sizing, AspectSizes) and self.fit != "pad"

    def size_errors(self, sizes: Ints, max_pixels: int) -> dict[int, str]:
        """Returns the reason, by row, for each (height, width) that is too large or too small."""
        scaled = self._scaled(sizes)
        reasons = {}
        if isinstance(self.crop, tuple):
            left, top, width, height = self.crop
            for row in np.flatnonzero((scaled < (top + height, left + width)).any(axis=1)).tolist():
                reasons[row] = (
                    f"the crop {self.crop} (left, top, width, height) reaches outside the image, "
                    f"which is {scaled[row, 1]} wide and {scaled[row, 0]} high"
                )
        for shapes in [sizes] if self.size else [scaled, sizes]:
            for row in np.flatnonzero(shapes.prod(axis=1, dtype=float) > max_pixels).tolist():
                reasons[row] = too_large_message(shapes[row, 1], shapes[row, 0], max_pixels)
        return reasons

    def plan(self, sizes: Ints, keys: Keys | None) -> Plan:
        """Returns the plan for upright images of these (height, width), with one key for each."""
        if keys is None:
            assert not self.random
            keys = np.zeros(len(sizes), np.uint64)
        table = np.zeros((len(sizes), COLUMNS))
        crops, bounds, outputs = table[:, :4], table[:, 4:8], table[:, 8:10]
        if self.size:
            outputs[:] = self.size
        elif self.sizing:
            is_box = isinstance(box := self.crop, tuple)
            outputs[:] = self.sizing.outputs(np.array([box])[:, :1:-1] if is_box else sizes)
        scaled, crops[:] = self._choose_boxes(sizes, outputs, keys)
        if not (self.size or self.sizing):
            outputs[:] = crops[:, :1:-1]  # The crop's height and width are its columns 3 and 2.
        if self.flip:
            table[:, 10] = uniform(keys, -1) < self.flip
        if self.vflip:
            table[:, 11] = uniform(keys, -2) < self.vflip
        if self.pads:
            self._place(table, scaled)
        else:
            table[:, 14:16] = outputs[:, ::-1]
        if self.scales_first:  # The crop goes from the scaled image's coordinates to the source's.
            bounds[:, 2:] = sizes[:, ::-1]
            crops[:] = crops * np.tile(sizes[:, ::-1], 2) / np.tile(scaled[:, ::-1], 2)
        else:
            bounds[:] = crops
        if self.filter:
            table[:, 16] = self.filter
        return Plan(table)

    def report(self, plan: Plan) -> dict[str, NDArray[Any]]:
        """Returns the entries that `return_crop` adds. Some options add one of their own."""
        crops = plan.crops.astype(np.float32 if self.scales_first else np.int64)
        entries: dict[str, NDArray[Any]] = {"crop": crops, "flip": plan.flips}
        if self.vflip:
            entries["vflip"] = plan.vflips
        if self.pads:
            entries["placement"] = plan.placements
        if isinstance(self.sizing, AspectSizes):
            entries["original_size"] = np.ascontiguousarray(plan.bounds[:, :1:-1])
        return entries

    def _choose_boxes(self, sizes: Ints, outputs: Any, keys: Keys) -> tuple[Ints, Any]:
        """Returns the images' sizes when the crop is taken, and the boxes on those images."""
        crop = self.crop
        if isinstance(crop, ScaleJitter):
            scaled = crop.scaled(sizes, outputs, keys)
        else:
            scaled = covering(sizes, outputs) if self._covers else self._scaled(sizes)
        if isinstance(crop, RandomCrop):
            return scaled, crop.boxes(scaled, keys)
        if isinstance(crop, FixedCrop | ScaleJitter):
            return scaled, crop.boxes(scaled, outputs, keys)
        if crop == "center":
            choose = padded_center_boxes if self.fit == "pad" else center_boxes
            return scaled, choose(scaled, outputs)
        return scaled, crop or np.hstack([np.zeros_like(scaled), scaled[:, ::-1]])

    def _place(self, table: Floats, scaled: Ints) -> None:
        """Sets the placements and the fill, and cuts off what the crops have outside the images."""
        crops, placements, canvases = table[:, :4], table[:, 12:16], table[:, 9:7:-1]
        table[:, 17:] = self.fill
        if self.fit == "pad" and self.crop != "center":
            placements[:, 2:] = fitted(crops[:, 2:], canvases)
            placements[:, :2] = (canvases - placements[:, 2:]) // 2
            return
        starts = np.maximum(crops[:, :2], 0)
        extents = np.minimum(crops[:, :2] + crops[:, 2:], scaled[:, ::-1]) - starts
        margins = starts - crops[:, :2]
        if isinstance(self.crop, FixedCrop):  # Its padding is flipped too, as in torchvision.
            margins = np.where(table[:, 10:12], canvases - extents - margins, margins)
        crops[:], placements[:] = np.hstack([starts, extents]), np.hstack([margins, extents])

    def _scaled(self, sizes: Ints) -> Ints:
        """Returns the sizes after `resize`, with the longer edge rounded down as in torchvision."""
        if self.resize is None:
            return sizes
        return sizes * self.resize // sizes.min(axis=1, keepdims=True)


def too_large_message(width: int, height: int, max_pixels: int) -> str:
    return (
        f"an image of {width} x {height} pixels exceeds the limit of {max_pixels:,}; "
        "raise it with stoker.Image(max_pixels=...)"
    )
