"""Decodes the encodings that only Mosaic's MDS format has."""

from __future__ import annotations

import decimal
import io
import math
import struct
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Blobs, Bytes, Column, Ints, Ragged, offsets_of
from stoker.features import nested
from stoker.features.base import Context, Feature, Kind, Raw
from stoker.features.values import Value
from stoker.features.wrapper import Wrapper

# An array's dtype is stored as its number of bits, plus 1 if it is signed or 2 if it is a float.
DTYPES = {
    bits + code: f"{kind}{bits}"
    for code, kind in enumerate(["uint", "int", "float"])
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}


def read_fixed(values: Blobs, offset: int, size: int) -> Bytes:
    """Returns a row with `size` bytes from this offset of each value, or zeros if it is short."""
    present = values.lengths >= offset + size
    data = _gather(values.data, values.starts + offset, present * size).reshape(-1, size)
    if present.all():
        return data
    padded = np.zeros((len(values), size), np.uint8)
    padded[present] = data
    return padded


def _gather(data: Bytes, starts: Ints, sizes: Ints) -> Bytes:
    out = np.empty(sizes.sum(), np.uint8)
    _native.gather([data], np.zeros_like(starts), starts * (sizes > 0), sizes, 1, out)
    return out


@dataclass(frozen=True)
class ShapedArray(Wrapper):
    """An array that is stored after its shape, and after its dtype unless the column has one.

    The shape starts with a byte that holds the number of axes in its upper six bits. The lower two
    say whether each size takes 1, 2, 4 or 8 bytes.
    """

    dtype: str | None
    # The user's `Value` or `Sequence`, which receives the arrays.
    then: Feature = field(default_factory=Raw)

    def __repr__(self) -> str:
        then = "" if self.then == Raw() else f", then={self.then!r}"
        return f"ShapedArray({self.dtype!r}{then})"

    @property
    def output_feature(self) -> Feature:
        return self.then

    def decode(self, column: Column, context: Context) -> Column:
        values = Blobs.of(column)
        arrays: Column = self._decode_vectors(values)
        if arrays is None:
            placeholder = np.empty(0, self.dtype)
            decoded = context.parse_each(values, self._decode_one)
            arrays = [placeholder if array is None else array for array in decoded]
        return self.then.decode(arrays, context)

    def _decode_vectors(self, values: Blobs) -> Ragged | None:
        """Decodes all values at once, if they have one axis and one dtype, as token ids do."""
        dtype, skip = self.dtype, int(self.dtype is None)
        head = read_fixed(values, 0, skip + 1)
        if dtype is None and len(head) and (head[:, 0] == head[0, 0]).all():
            dtype = DTYPES.get(int(head[0, 0]))
        widths = 1 << (head[:, skip] & 3).astype(np.int64)
        head_sizes = skip + 1 + widths
        sizes = values.lengths - head_sizes
        if dtype is None or (head[:, skip] >> 2 != 1).any() or (sizes < 0).any():
            return None
        places = np.arange(8)
        positions = np.minimum(values.starts[:, None] + skip + 1 + places, len(values.data) - 1)
        counts = (values.data[positions] * (places < widths[:, None])).view("<i8")[:, 0]
        expected, remainders = np.divmod(sizes, np.dtype(dtype).itemsize)
        if remainders.any() or (counts != expected).any():
            return None
        items = _gather(values.data, values.starts + head_sizes, sizes).view(dtype)
        return Ragged(items, offsets_of(counts))

    def _decode_one(self, data: bytes) -> NDArray[Any]:
        start = int(self.dtype is None)
        if len(data) <= start or not (dtype := self.dtype or DTYPES.get(data[0])):
            raise ValueError("it does not start with the dtype and shape of an array")
        axes, width = data[start] >> 2, 1 << (data[start] & 3)
        shape = np.frombuffer(data, f"<u{width}", axes, start + 1).tolist()
        items = data[start + 1 + axes * width :]
        if math.prod(shape) * np.dtype(dtype).itemsize != len(items):
            raise ValueError(f"{len(items):,} bytes do not make {dtype} of shape {tuple(shape)}")
        return np.frombuffer(items, dtype).reshape(shape).copy()

    def override(self, new: Any) -> Feature:
        if isinstance(new, nested.Sequence) or type(new) is Value:
            return replace(self, then=new)
        return super().override(new)


@dataclass(frozen=True)
class NumberText(Feature):
    """An integer of any size or a `decimal.Decimal`, stored as text."""

    integer: bool

    @property
    def kind(self) -> Kind:
        return "numbers" if self.integer else "objects"

    def decode(self, column: Column, context: Context) -> Column:
        return context.parse_each(column, int if self.integer else _parse_decimal)


def _parse_decimal(text: bytes) -> decimal.Decimal:
    try:
        return decimal.Decimal(text.decode())
    except decimal.InvalidOperation:
        raise ValueError(f"{text[:40]!r} is not a decimal number") from None


@dataclass(frozen=True)
class PillowPixels(Wrapper):
    """An image that is stored as its size, its Pillow mode and its pixels.

    It is handed to `feature` as an uncompressed TIFF file, so that every option of `Image` works.
    """

    feature: Feature

    @property
    def output_feature(self) -> Feature:
        return self.feature

    def decode(self, column: Column, context: Context) -> Column:
        files = Blobs.of(file or b"" for file in context.parse_each(column, _as_tiff))
        return self.feature.decode(files, context)

    def override(self, new: Any) -> Feature:
        return new if isinstance(new, Raw) else PillowPixels(self.feature.override(new))


def _as_tiff(data: bytes) -> bytes:
    from PIL import Image

    width, height, mode_size = struct.unpack_from("<3I", data.ljust(12, b"\0"))
    mode, pixels = data[12 : 12 + mode_size].decode(), data[12 + mode_size :]
    if mode not in Image.MODES or not 0 < width * height <= 8 * len(pixels):
        raise ValueError(f"its header describes {width} by {height} pixels that it does not hold")
    image = Image.frombytes(mode, (width, height), pixels)
    if mode in ("P", "PA"):  # The writer does not store the palette, so only the indices remain.
        image = Image.frombytes(mode.replace("P", "L"), image.size, pixels)
    elif mode in ("HSV", "YCbCr"):
        image = image.convert("RGB")
    image.save(file := io.BytesIO(), "TIFF")
    return file.getvalue()
