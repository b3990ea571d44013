"""Writes decoded pixels into a batch: the output format, and the resize that decoders share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Bytes
from stoker.transforms.augment import Steps
from stoker.transforms.plan import Plan

MAX_CHANNELS = 4


@dataclass(frozen=True, eq=False)
class Output:
    """The dtype, layout and normalisation of output pixels.

    The native code reads `channels_first`, `table` and `affine` by name. For 16-bit dtypes, `table`
    maps each channel's 8-bit values to output bits. For float32, `affine` holds each channel's mean
    and standard deviation on the scale of 0 to 255.
    """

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
        """Returns an output format. Floats are scaled to 0 to 1, then to `(x - mean) / std`."""
        means, stds = (np.resize(part, MAX_CHANNELS) for part in (mean or 0.0, std or 1.0))
        levels = np.arange(256)
        table = affine = None
        if dtype == "float32":
            affine = (255 * np.column_stack([means, stds])).astype(np.float32)
        elif dtype == "float16":
            values = (levels / 255 - means[:, None]) / stds[:, None]
            table = values.astype(np.float16).view(np.uint16)
        elif dtype == "uint16":
            # Multiplying by 257 maps 255 to 65535.
            table = np.tile(levels * 257, (MAX_CHANNELS, 1)).astype(np.uint16)
        return Output(np.dtype(dtype), channels_first, means, stds, table, affine)

    def shape(self, height: int, width: int, channels: int) -> tuple[int, int, int]:
        return (channels, height, width) if self.channels_first else (height, width, channels)

    def convert(self, image: NDArray[Any]) -> NDArray[Any]:
        """Converts an image (height, width, channels) of any dtype to this layout and scale.

        Floats are assumed to run from 0 to 1 already.
        """
        if image.dtype != self.dtype or self.dtype.kind == "f":
            if image.dtype.kind != "f":
                image = image / (255 if image.dtype == np.uint8 else 65535)
            if self.dtype.kind == "u":
                image = np.rint(image.clip(0, 1) * np.iinfo(self.dtype).max)
            else:
                mean, std = (np.resize(part, image.shape[2]) for part in (self.mean, self.std))
                image = (image - mean) / std
        return image.transpose(2, 0, 1) if self.channels_first else image


def resize(
    images: Sequence[Bytes],
    plan: Plan,
    output: Output,
    out: NDArray[Any],
    steps: Steps | None = None,
    padded: bool = False,
) -> None:
    """Applies a plan, then any steps, to uint8 arrays (height, width, channels), without the GIL.

    The results are written one after another into `out`, which must be contiguous. With `padded`,
    a fourth channel is left out.
    """
    contiguous = [np.ascontiguousarray(image) for image in images]
    _native.resize_pixels(contiguous, plan.table, steps, output, as_bytes(out), padded)


def as_bytes(array: NDArray[Any]) -> Bytes:
    """Returns a flat uint8 view of a contiguous array."""
    return np.frombuffer(array.data, np.uint8)
