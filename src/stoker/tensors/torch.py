"""The torch format, by the rules of Hugging Face's `TorchFormatter`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.errors import OptionError
from stoker.features.base import Feature, Kind
from stoker.tensors.base import Formatter, TensorFormatter
from stoker.tensors.casts import as_integers, check_floats
from stoker.tensors.cuda import to_device
from stoker.tensors.tokens import cumulative_lengths, segment_starts

_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_KEEP_DTYPES_HINT = "Pass keep_dtypes=True to with_format."
_WIDER_DTYPE_HINT = "Pass a wider dtype to with_format, or none."


@dataclass(frozen=True)
class TorchFormatter(TensorFormatter):
    """Integers become int64 and floats float32, unless `keep_dtypes` or `dtype` is given."""

    name: ClassVar[str] = "torch"
    library: ClassVar[str] = "torch"
    channels_first: ClassVar[bool] = True

    keep_dtypes: bool = False
    dtype: Any = None
    device: Any = None
    requires_grad: bool = False
    pin_memory: bool = False
    cu_seqlens: bool = dataclasses.field(default=False, metadata={"config_if_set": True})
    # Whether packs overlap, in which case the last token of each is a target and not an input.
    overlap: bool = dataclasses.field(
        default=False, compare=False, metadata={"config_if_set": True}
    )

    def __post_init__(self) -> None:
        import torch

        if self.dtype is not None:
            dtype = getattr(torch, self.dtype, None) if isinstance(self.dtype, str) else self.dtype
            if not isinstance(dtype, torch.dtype):
                raise OptionError(
                    f"dtype={self.dtype!r} is not a torch dtype, such as torch.float16."
                )
            if self.keep_dtypes:
                raise OptionError("Pass either dtype or keep_dtypes=True, not both.")
            object.__setattr__(self, "dtype", dtype)
        if self.device is not None:
            try:
                torch.device(self.device)
            except (RuntimeError, TypeError) as error:
                raise OptionError(f"device={self.device!r} cannot be used: {error}") from None

    @property
    def widens_integers(self) -> bool:
        return self.dtype is None and not self.keep_dtypes

    def for_packs(self, overlap: bool) -> Formatter:
        return replace(self, overlap=overlap)

    def batch(
        self,
        values: dict[str, Any],
        features: Mapping[str, Feature],
        valid: NDArray[np.bool_] | None = None,
    ) -> dict[str, Any]:
        batch = super().batch(values, features)
        if self.cu_seqlens:
            if (starts := segment_starts(values)) is None:
                raise OptionError(
                    "cu_seqlens=True needs packs with their segment_ids or position_ids. For lists "
                    'that are not packed, decode them with stoker.Sequence(layout="offsets").'
                )
            bounds, longest = cumulative_lengths(starts[:, :-1] if self.overlap else starts)
            batch["cu_seqlens"] = self.from_array(bounds, "exact", "cu_seqlens")
            batch["max_seqlen"] = longest
        return batch

    def from_array(self, array: NDArray[Any], kind: Kind, field: str) -> Any:
        import torch

        if kind != "exact" and self.dtype is not None:
            array = self._check_fits_dtype(array, kind, field)
        elif kind == "numbers" and not self.keep_dtypes:
            array = _to_default_dtype(array, field)
        flags = array.flags
        if not (flags.writeable and flags.c_contiguous and flags.aligned and array.dtype.isnative):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        elif array.size <= 1 or 1 in array.shape:
            # An axis of length 1 can have a negative stride, which torch refuses. This resets it.
            array = array.reshape(-1).reshape(array.shape)
        if array.dtype.isbuiltin == 2:  # bfloat16 or float8, from ml_dtypes.
            tensor = torch.from_numpy(array.view(f"u{array.itemsize}"))
            return self._apply_options(tensor.view(getattr(torch, array.dtype.name)), kind)
        return self._apply_options(torch.from_numpy(array), kind)

    def _check_fits_dtype(self, array: NDArray[Any], kind: Kind, field: str) -> NDArray[Any]:
        """Raises if a value would not survive torch's cast to `dtype`. Integers are cast here."""
        import torch

        name = str(self.dtype).removeprefix("torch.")
        if "int" in name:
            return as_integers(array, np.dtype(name), field, _WIDER_DTYPE_HINT)
        if name != "bool":
            check_floats(array, torch.finfo(self.dtype), kind == "pixels", field, _WIDER_DTYPE_HINT)
        return array

    def from_sparse(self, array: Any, kind: Kind, field: str) -> Any:
        import torch

        entries = array.tocoo()
        on_cpu = replace(self, device=None, requires_grad=False, pin_memory=False)
        indices = torch.from_numpy(np.stack(entries.coords, dtype=np.int64))
        values = on_cpu.from_array(entries.data, kind, field)
        tensor = torch.sparse_coo_tensor(indices, values, entries.shape, check_invariants=False)
        return self._apply_options(tensor.coalesce(), kind)

    def from_list(self, items: list[Any], field: str) -> Any:
        return columns.collate(items) if items and columns.is_tensor(items[0]) else items

    def from_other(self, value: Any, kind: Kind, field: str) -> Any:
        if not columns.is_tensor(value):
            return value
        # Images on a GPU are not checked, because that would mean copying them back.
        should_check = kind == "numbers" or (kind == "pixels" and value.is_cpu)
        if should_check and self.dtype not in (None, value.dtype) and not value.is_meta:
            stored = (
                value.to_sparse().coalesce().values() if "sparse" in str(value.layout) else value
            )
            self._check_fits_dtype(columns.to_numpy(stored), kind, field)
        return self._apply_options(value, kind)

    def _apply_options(self, value: Any, kind: Kind) -> Any:
        if self.dtype is not None and kind != "exact":
            value = value.to(self.dtype)
        if self.device is not None:
            value = to_device(value, self.device)
        if self.pin_memory and value.is_cpu:
            value = value.pin_memory()
        return value.requires_grad_() if self.requires_grad and value.is_floating_point() else value


def _to_default_dtype(array: NDArray[Any], field: str) -> NDArray[Any]:
    dtype = array.dtype
    if dtype.kind in "iu":
        return as_integers(array, _INT64, field, _KEEP_DTYPES_HINT)
    if not columns.is_float(dtype):
        return array
    if dtype.itemsize <= 4:
        return array.astype(_FLOAT32, copy=False)
    try:
        with np.errstate(over="raise", invalid="ignore", under="ignore"):
            return array.astype(_FLOAT32)
    except FloatingPointError:
        # This raises a better error, which names the value.
        check_floats(array, np.finfo(_FLOAT32), True, field, _KEEP_DTYPES_HINT)
        raise
