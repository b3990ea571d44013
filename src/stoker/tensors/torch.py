"""The torch format, by the rules of Hugging Face's `TorchFormatter`."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.errors import OptionError
from stoker.features.base import Kind
from stoker.tensors.base import TensorFormatter, narrowed

_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_KEEP = "Pass keep_dtypes=True to with_format."


@dataclass(frozen=True)
class TorchFormatter(TensorFormatter):
    """Integers become int64 and floats float32, unless `keep_dtypes` or `dtype` is given."""

    name: ClassVar[str] = "torch"
    channels_first: ClassVar[bool] = True

    keep_dtypes: bool = False
    dtype: Any = None
    device: Any = None
    requires_grad: bool = False
    pin_memory: bool = False

    def __post_init__(self) -> None:
        import torch

        if self.dtype is not None:
            dtype = getattr(torch, self.dtype, None) if isinstance(self.dtype, str) else self.dtype
            if not isinstance(dtype, torch.dtype):
                raise OptionError(f"dtype={self.dtype!r} is no torch dtype, such as torch.float16.")
            if self.keep_dtypes:
                raise OptionError("Pass either dtype or keep_dtypes=True, not both.")
            object.__setattr__(self, "dtype", dtype)
        if self.device is not None:
            try:
                torch.device(self.device)
            except (RuntimeError, TypeError) as error:
                raise OptionError(f"device={self.device!r} cannot be used: {error}") from None

    @property
    def widens(self) -> bool:
        return self.dtype is None and not self.keep_dtypes

    def from_array(self, array: NDArray[Any], kind: Kind, field: str) -> Any:
        import torch

        if kind != "exact" and self.dtype is not None:
            array = self._fitted(array, field)
        elif kind == "numbers" and not self.keep_dtypes:
            array = _default(array, field)
        flags = array.flags
        if not (flags.writeable and flags.c_contiguous and flags.aligned and array.dtype.isnative):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        elif array.size <= 1 or 1 in array.shape:
            array = array.reshape(-1).reshape(array.shape)  # Torch refuses any negative stride.
        if array.dtype.kind == "V":  # bfloat16 or float8, from ml_dtypes.
            tensor = torch.from_numpy(array.view(f"u{array.itemsize}"))
            return self.from_other(tensor.view(getattr(torch, array.dtype.name)), kind)
        return self.from_other(torch.from_numpy(array), kind)

    def _fitted(self, array: NDArray[Any], field: str) -> NDArray[Any]:
        """Refuses the integers that torch would wrap round on the way to `dtype`."""
        name = str(self.dtype).removeprefix("torch.")
        if array.dtype.kind in "iu" and "int" in name:
            return narrowed(array, np.dtype(name), field, "Pass a wider dtype to with_format.")
        return array

    def from_sparse(self, array: Any, kind: Kind, field: str) -> Any:
        import torch

        entries = array.tocoo()
        plain = replace(self, device=None, requires_grad=False, pin_memory=False)
        indices = torch.from_numpy(np.stack(entries.coords, dtype=np.int64))
        values = plain.from_array(entries.data, kind, field)
        tensor = torch.sparse_coo_tensor(indices, values, entries.shape, check_invariants=False)
        return self.from_other(tensor.coalesce(), kind)

    def from_list(self, items: list[Any]) -> Any:
        return columns.collate(items) if items and columns.is_tensor(items[0]) else items

    def from_other(self, value: Any, kind: Kind) -> Any:
        plain = self.dtype is None and self.device is None
        if (plain and not (self.pin_memory or self.requires_grad)) or not columns.is_tensor(value):
            return value
        value = value.to(device=self.device, dtype=None if kind == "exact" else self.dtype)
        if self.pin_memory and value.is_cpu:
            value = value.pin_memory()
        return value.requires_grad_() if self.requires_grad and value.is_floating_point() else value


def _default(array: NDArray[Any], field: str) -> NDArray[Any]:
    dtype = array.dtype
    if dtype.kind in "iu":
        return narrowed(array, _INT64, field, _KEEP)
    if dtype.kind not in "fV":
        return array
    if dtype.itemsize <= 4:
        return array.astype(_FLOAT32, copy=False)
    try:
        with np.errstate(over="raise", invalid="ignore", under="ignore"):
            return array.astype(_FLOAT32)
    except FloatingPointError:
        warnings.warn(f"Field {field!r} overflows float32 to infinity. {_KEEP}", stacklevel=1)
        with np.errstate(all="ignore"):
            return array.astype(_FLOAT32)
