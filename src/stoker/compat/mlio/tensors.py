"""MLIO's tensors.

Dense tensors subclass `numpy.ndarray`, because before Python 3.12 a class can offer the buffer
protocol only by inheriting it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stoker.errors import OptionError


class DataType(Enum):
    """The type of a tensor's elements. Each member's value is NumPy's name for the type."""

    SIZE = "uintp"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    STRING = "object"


@dataclass(frozen=True)
class DeviceKind:
    """A kind of device. The only one is `DeviceKind.cpu`.

    Args:
        name: The name of the kind.
    """

    name: str
    cpu: ClassVar[DeviceKind]


DeviceKind.cpu = DeviceKind("CPU")


@dataclass(frozen=True)
class Device:
    """The device that holds an array, which is always the CPU.

    Args:
        kind: The kind of device.
        id: The device's number.
    """

    kind: DeviceKind
    id: int = 0


class _Array(np.ndarray[Any, Any]):
    @property
    def data_type(self) -> DataType:
        """The type of the elements."""
        return DataType(self.dtype.name)

    def __array_wrap__(self, array: Any, context: Any = None, scalar: bool = False, /) -> Any:
        """Makes arithmetic return plain NumPy arrays."""
        return np.asarray(array)[()] if scalar else np.asarray(array)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {np.asarray(self)!r}>"


class DeviceArray(_Array):
    """The memory of a tensor, as a one-dimensional array."""

    @property
    def device(self) -> Device:  # type: ignore[override]
        """The device that holds the array."""
        return Device(DeviceKind.cpu)


class Tensor:
    """The base of dense and sparse tensors, which have `data_type`, `shape` and `strides`."""

    __slots__ = ()


class DenseTensor(_Array, Tensor):
    """A dense tensor, which supports the buffer protocol.

    Its `strides` and `data` have MLIO's meaning rather than NumPy's, so pass `as_numpy(tensor)` to
    other libraries.

    Args:
        shape: The size of each dimension.
        data: Any buffer that holds the elements.
        strides: The strides, counted in elements. None means row-major.
        copy: Whether to copy `data`.

    Raises:
        ValueError: If `data` is too short for the shape, or does not hold numbers or strings.
    """

    def __new__(
        cls,
        shape: Sequence[int],
        data: Any,
        strides: Sequence[int] | None = None,
        copy: bool = True,
    ) -> DenseTensor:
        flat = _flat(data, copy)
        item_strides = tuple(strides or row_major(shape))
        spans = [stride * (size - 1) for size, stride in zip(shape, item_strides, strict=True)]
        if min(shape, default=1) < 0 or (all(shape) and sum(map(abs, spans)) >= len(flat)):
            raise OptionError(
                f"{len(flat)} item(s) cannot fill the shape {tuple(shape)} "
                f"with strides {item_strides}."
            )
        # With negative strides, the first element is not at the start of the buffer.
        offset = -sum(span for span in spans if span < 0)
        byte_strides = [stride * flat.itemsize for stride in item_strides]
        return np.lib.stride_tricks.as_strided(flat[offset:], shape, byte_strides).view(cls)

    @property  # type: ignore[misc]
    def strides(self) -> tuple[int, ...]:
        """The strides, counted in elements."""
        if self.flags.c_contiguous:
            return row_major(self.shape)
        return tuple(step // self.itemsize for step in np.asarray(self).strides)

    @property
    def data(self) -> DeviceArray:  # type: ignore[override]
        """The elements as a flat array."""
        return np.asarray(self).ravel("K").view(DeviceArray)


class CooTensor(Tensor):
    """A sparse tensor in coordinate format.

    Args:
        shape: The size of each dimension.
        data: A buffer with the stored values.
        coords: For each dimension, a buffer with the coordinate of each value.
        copy: Whether to copy the buffers.

    Raises:
        ValueError: If the number or the lengths of `coords` do not match.
    """

    def __init__(
        self, shape: Sequence[int], data: Any, coords: Sequence[Any], copy: bool = True
    ) -> None:
        self.shape = tuple(shape)
        self.data = _flat(data, copy).view(DeviceArray)
        self._coords = [_flat(axis, copy).view(DeviceArray) for axis in coords]
        if [len(axis) for axis in self._coords] != [len(self.data)] * len(self.shape):
            raise OptionError(
                f"coords must be {len(self.shape)} buffer(s) of {len(self.data)} number(s) each."
            )

    @property
    def data_type(self) -> DataType:
        """The type of the values."""
        return self.data.data_type

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides of a dense tensor of the same shape, counted in elements."""
        return row_major(self.shape)

    def indices(self, dim: int) -> DeviceArray:
        """Returns the coordinates of the values along one dimension.

        Args:
            dim: The number of the dimension.
        """
        return self._coords[dim]

    def __repr__(self) -> str:
        return f"<CooTensor {self.data_type.name} {self.shape}, {len(self.data)} value(s)>"


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the strides of a row-major array, counted in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def coordinates(tensor: CooTensor) -> list[NDArray[Any]]:
    return [np.asarray(tensor.indices(axis)) for axis in range(len(tensor.shape))]


def dense(array: NDArray[Any]) -> DenseTensor:
    """Returns a view of an array as a tensor."""
    return _with_supported_dtype(array).view(DenseTensor)


def padded(tensor: DenseTensor | CooTensor, rows: int) -> DenseTensor | CooTensor:
    """Pads a tensor to `rows` rows, with zeros or empty strings."""
    shape = rows, *tensor.shape[1:]
    if isinstance(tensor, CooTensor):
        return CooTensor(shape, tensor.data, coordinates(tensor), copy=False)
    array = np.full(shape, "" if tensor.dtype == object else 0, tensor.dtype)
    array[: len(tensor)] = tensor
    return array.view(DenseTensor)


def _flat(data: Any, copy: bool) -> NDArray[Any]:
    array = _with_supported_dtype(np.asarray(memoryview(data) if isinstance(data, bytes) else data))
    return array.flatten() if copy else array.ravel()


def _with_supported_dtype(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind in "UT":
        return array.astype(object)
    if array.dtype.kind not in "iufO" or array.itemsize > 8:
        raise OptionError(f"A tensor holds numbers or strings, not {array.dtype}. Convert it.")
    return array
