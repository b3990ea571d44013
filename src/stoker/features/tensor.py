"""`stoker.Tensor`: arrays in a `tf.train.Example`."""

from __future__ import annotations

import math
import zlib
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from stoker import columns
from stoker.columns import Blobs, Column, Ragged
from stoker.errors import OptionError, check_choice
from stoker.features.base import Context, Feature, Raw
from stoker.features.serialized import MAX_EXPANDED_BYTES
from stoker.features.text import Text
from stoker.features.values import Value

STRINGS = ("bytes", "str")
DTYPES = (
    *STRINGS,
    *("bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


def dtype_name(dtype: Any) -> str:
    """Returns the name in `DTYPES` for a name or a Python, NumPy or TensorFlow type."""
    name = getattr(dtype, "__name__", None) or getattr(dtype, "name", dtype)
    aliases = {"string": "bytes", "object": "bytes", "int": "int64", "float": "float32"}
    name = str(name).removesuffix("_")
    check_choice("dtype", name := aliases.get(name, name), DTYPES)
    return name


def feature_of_dtype(dtype: Any) -> Feature:
    """Returns the default feature for scalars of this dtype."""
    name = dtype_name(dtype)
    return {"bytes": Raw(), "str": Text()}.get(name) or Value(name)


@dataclass(frozen=True, repr=False)
class Tensor(Value):
    """A `Value` in a `tf.train.Example` that may be absent or stored as bytes.

    Args:
        dtype: A NumPy dtype, "bytes" or "str". "bfloat16" is read as float32.
        shape: The shape of one value, with None for a size that varies. Two or more varying sizes
            need an `encoding`.
        fill: The number that replaces a null, as for `Value`.
        mask: Whether to return a dict of "values" and "mask", as for `Value`.
        encoding: How the array is stored. "none" is a list of values; "bytes" is the array's
            memory, in C order and little-endian; "zlib" is that memory, compressed.
        optional: Whether a record may lack the field, which then gives None.
        default: The value for a record that lacks the field.

    Raises:
        OptionError: The dtype or encoding is unknown, or an encoding is combined with a string
            dtype or a default.

    Example:
        >>> tensor = stoker.Tensor("int16", (2,), encoding="bytes")
        >>> tensor.decode_example(np.array([1, 300], "<i2").tobytes())
        array([  1, 300], dtype=int16)
    """

    _: KW_ONLY
    encoding: Literal["none", "bytes", "zlib"] = "none"
    optional: bool = False
    default: Any = None

    def __post_init__(self) -> None:
        check_choice("encoding", self.encoding, ["none", "bytes", "zlib"])
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        object.__setattr__(self, "shape", tuple(None if n == -1 else n for n in self.shape))
        if np.ndim(self.default):
            object.__setattr__(self, "default", tuple(np.array(self.default, object).flat))
        if self.encoding != "none" and (self.dtype in STRINGS or self.default is not None):
            raise OptionError("An encoding is for numbers that have no default.")

    def __repr__(self) -> str:
        shown = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in fields(self)[1:]
            if getattr(self, field.name) != field.default
        ]
        return f"Tensor({', '.join([repr(self.dtype), *shown])})"

    @property
    def stores_shape(self) -> bool:
        """Whether each value is stored as a dict of its "shape" and its "value"."""
        return self.encoding != "none" and self.shape.count(None) > 1

    def decode(self, column: Column, context: Context) -> Column:
        if self.dtype in STRINGS:
            return _decode_text(column, context) if self.dtype == "str" else column
        if self.encoding == "none":
            return column if self.dtype == "bfloat16" else super().decode(column, context)
        if None not in self.shape:
            return self._decode_fixed(Blobs.of(column), context)
        return context.parse_each(column, self._decode_one) if columns.length(column) else []

    def batch(self, column: Column) -> Any:
        if not columns.length(column) and self.dtype not in STRINGS and None in self.shape:
            shape = [size or 0 for size in self.shape]
            column = self._widen_bfloat16(np.empty((0, *shape), self._dtype))
        return super().batch(column)

    def override(self, new: Any) -> Feature:
        if type(new) is not Value or (self.encoding == "none" and self.dtype not in STRINGS):
            return super().override(new)
        if new.dtype not in (None, self.dtype) or new.shape not in ((), self.shape):
            raise OptionError(f"{self!r} cannot change its dtype or shape. Use Dataset.map.")
        return replace(self, fill=new.fill, mask=new.mask)

    def _widen_bfloat16(self, array: NDArray[Any]) -> NDArray[Any]:
        return array.astype(np.float32) if self.dtype == "bfloat16" else array

    def _decode_fixed(self, values: Blobs, context: Context) -> Column:
        """Decodes encoded arrays whose shape has no varying size."""
        shape: Any = self.shape
        value_bytes = math.prod(shape) * self._dtype.itemsize
        if self.encoding == "bytes" and len(values) and (values.lengths == value_bytes).all():
            memory = sliding_window_view(values.data, value_bytes)[values.starts]
            return self._widen_bfloat16(memory.view(self._dtype).reshape(len(values), *shape))
        if not len(values):
            return self._widen_bfloat16(np.empty((0, *shape), self._dtype))
        return columns.collate(context.parse_each(values, self._decode_one))

    def _decode_one(self, data: Any) -> NDArray[Any]:
        shape = [-1 if max_bytes is None else max_bytes for max_bytes in self.shape]
        if self.stores_shape:
            stored_shape, data = data["shape"].tolist(), data["value"]
            if any(
                actual < 0 or expected not in (actual, -1)
                for actual, expected in zip(stored_shape, shape, strict=True)
            ):
                raise ValueError(f"its shape is {tuple(stored_shape)}, not {self.shape}")
            shape = stored_shape
        if self.encoding == "zlib":
            max_bytes = (
                MAX_EXPANDED_BYTES if -1 in shape else math.prod(shape) * self._dtype.itemsize
            )
            data = _inflate(data, min(max_bytes, MAX_EXPANDED_BYTES))
        try:
            return self._widen_bfloat16(np.frombuffer(data, self._dtype).reshape(shape).copy())
        except ValueError:
            raise ValueError(
                f"{len(data):,} bytes do not make {self.dtype} of shape {tuple(shape)}. "
                "Decode it with stoker.Raw() for the bytes"
            ) from None


def _inflate(data: bytes, limit: int) -> bytes:
    stream = zlib.decompressobj()
    expanded = stream.decompress(data, limit + 1)
    if len(expanded) > limit:
        raise ValueError(f"it expands past {limit:,} bytes, the most allowed for its shape")
    if not stream.eof:
        raise ValueError("its zlib stream is cut short")
    return expanded


def _decode_text(column: Column, context: Context) -> Column:
    if isinstance(column, Ragged):
        return Ragged(_decode_text(column.values, context.items(column.offsets)), column.offsets)
    return Text().decode(column, context)
