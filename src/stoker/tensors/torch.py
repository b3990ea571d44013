"""The torch format."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.features.base import Kind
from stoker.tensors.base import TensorFormatter, narrowed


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

    def from_array(self, array: NDArray[Any], kind: Kind, field: str) -> Any:
        import torch

        if kind == "numbers" and not self.keep_dtypes and self.dtype is None:
            if array.dtype.kind in "iu":
                array = narrowed(array, np.int64, field, "Pass keep_dtypes=True to with_format.")
            elif array.dtype.kind == "f":
                array = array.astype(np.float32, copy=False)
        flags = array.flags
        if not (flags.writeable and flags.c_contiguous and flags.aligned and array.dtype.isnative):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return self.from_other(torch.from_numpy(array))

    def from_sparse(self, array: Any, kind: Kind, field: str) -> Any:
        import torch

        entries = array.tocoo()
        plain = replace(self, device=None, requires_grad=False, pin_memory=False)
        indices = torch.from_numpy(np.stack(entries.coords, dtype=np.int64))
        values = plain.from_array(entries.data, kind, field)
        tensor = torch.sparse_coo_tensor(indices, values, entries.shape, check_invariants=False)
        return self.from_other(tensor.coalesce())

    def from_list(self, items: list[Any]) -> Any:
        return columns.collate(items) if items and columns.is_tensor(items[0]) else items

    def from_other(self, value: Any) -> Any:
        if not columns.is_tensor(value):
            return value
        if self.dtype is not None or self.device is not None:
            value = value.to(device=self.device, dtype=self.dtype)
        if self.pin_memory and value.is_cpu:
            value = value.pin_memory()
        return value.requires_grad_() if self.requires_grad and value.is_floating_point() else value
