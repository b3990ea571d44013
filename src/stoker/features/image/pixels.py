"""Decoded pixels into a batch: the number type, the layout, and the resize that all share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Bytes
from stoker.transforms.geometry import Plan

MOST_CHANNELS = 4


@dataclass(frozen=True, eq=False)
class Output:
    """How levels are written. `table` and `affine` are that rule as the native code takes it."""

    dtype: np.dtype[Any]
    channels_first: bool
    mean: NDArray[np.float64]
    std: NDArray[np.float64]
    table: NDArray[np.uint16] | None
    affine: NDArray[np.float32] | None

    @staticmethod
    @lru_cache(maxsize=64)
    def of(
        dtype: str = "uint8",
        channels_first: bool = False,
        mean: tuple[float, ...] | None = None,
        std: tuple[float, ...] | None = None,
    ) -> Output:
        """Floats run from 0 to 1, before `mean` is taken off and they are divided by `std`."""
        means, stds = (np.resize(part, MOST_CHANNELS) for part in (mean or 0.0, std or 1.0))
        levels = np.arange(256)
        table = affine = None
        if dtype == "float32":
            affine = (255 * np.column_stack([means, stds])).astype(np.float32)
        elif dtype == "float16":
            values = (levels / 255 - means[:, None]) / stds[:, None]
            table = values.astype(np.float16).view(np.uint16)
        elif dtype == "uint16":
            table = np.tile(levels * 257, (MOST_CHANNELS, 1)).astype(np.uint16)
        return Output(np.dtype(dtype), channels_first, means, stds, table, affine)

    def shape(self, height: int, width: int, channels: int) -> tuple[int, int, int]:
        return (channels, height, width) if self.channels_first else (height, width, channels)

    def convert(self, picture: NDArray[Any]) -> NDArray[Any]:
        """A picture (height, width, channels) of any depth, in this layout and on this scale.

        Floats are taken to run from 0 to 1 already.
        """
        if picture.dtype != self.dtype or self.dtype.kind == "f":
            if picture.dtype.kind != "f":
                picture = picture / (255 if picture.dtype == np.uint8 else 65535)
            if self.dtype.kind == "u":
                picture = np.rint(picture.clip(0, 1) * np.iinfo(self.dtype).max)
            else:
                mean, std = (np.resize(part, picture.shape[2]) for part in (self.mean, self.std))
                picture = (picture - mean) / std
        return picture.transpose(2, 0, 1) if self.channels_first else picture


def resize(pictures: Sequence[Bytes], plan: Plan, output: Output, out: NDArray[Any]) -> None:
    """Carries out a plan on uint8 arrays (height, width, channels), without the GIL.

    The results are written one after another into `out`, which must be contiguous.
    """
    contiguous = [np.ascontiguousarray(picture) for picture in pictures]
    _native.resize_pixels(contiguous, plan.table, output, raw(out))


def raw(array: NDArray[Any]) -> Bytes:
    """The memory of a contiguous array."""
    return np.frombuffer(array.data, np.uint8)
