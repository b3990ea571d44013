"""The JAX format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stoker.columns import is_tensor, to_numpy
from stoker.errors import OptionError
from stoker.features.base import Feature, Kind
from stoker.features.nested import Sequence
from stoker.tensors.base import TensorFormatter
from stoker.tensors.casts import as_integers, check_floats


@dataclass(frozen=True)
class JaxFormatter(TensorFormatter):
    """Keeps stored dtypes where JAX has them. `device` is a device, a sharding or a platform."""

    name: ClassVar[str] = "jax"
    library: ClassVar[str] = "jax"

    dtype: Any = None
    device: Any = None

    def __post_init__(self) -> None:
        try:
            np.dtype(self.dtype)
        except TypeError:
            raise OptionError(
                f"dtype={self.dtype!r} is not a JAX dtype, such as 'float16'."
            ) from None

    def for_world_size(self, world_size: int, uneven_reason: str | None) -> JaxFormatter:
        if getattr(self.device, "is_fully_addressable", True):
            return self
        if uneven_reason and world_size > 1:
            raise OptionError(
                "A sharding across processes needs batches of one size on all ranks, but "
                f"{uneven_reason}."
            )
        return _GlobalFormatter(self.dtype, self.device, world_size)

    def from_other(self, value: Any, kind: Kind, field: str) -> Any:
        return self.from_array(to_numpy(value), kind, field) if is_tensor(value) else value

    def from_array(self, array: NDArray[Any], kind: Kind, field: str) -> Any:
        import jax

        requested = array.dtype if self.dtype is None or kind == "exact" else np.dtype(self.dtype)
        dtype = jax.dtypes.canonicalize_dtype(
            requested if requested.isnative else requested.newbyteorder()
        )
        # Without its 64-bit mode, JAX would wrap large integers and make large floats infinite.
        narrowed = dtype.itemsize < requested.itemsize
        remedy = "Turn on jax_enable_x64." if narrowed else "Widen dtype."
        if dtype.kind in "iu":
            array = as_integers(array, dtype, field, remedy)
        elif dtype.kind != "b" and dtype != array.dtype:
            check_floats(array, jax.numpy.finfo(dtype), kind == "pixels", field, remedy)
        return self._to_device(array.astype(dtype, copy=False), field)

    def _to_device(self, array: NDArray[Any], field: str) -> Any:
        import jax

        return jax.device_put(array, self.resolve_device())

    def resolve_device(self) -> Any:
        """Returns the device. A name is looked up late, after `jax.distributed.initialize`."""
        import jax

        if not isinstance(self.device, str):
            return self.device
        platform, _, number = self.device.partition(":")
        try:
            return jax.local_devices(backend=platform)[int(number or 0)]
        except (RuntimeError, ValueError, IndexError) as error:
            raise OptionError(f"device={self.device!r} cannot be used: {error}") from None


@dataclass(frozen=True)
class _GlobalFormatter(JaxFormatter):
    """Makes each rank's batch a part of one array, under a sharding that spans processes."""

    world_size: int = 1

    def __call__(self, value: Any, feature: Feature, field: str) -> Any:
        if isinstance(feature, Sequence) and feature.layout != "list" and self.world_size > 1:
            has_fixed_shape = feature.layout == "padded" and feature.length is not None
            if not has_fixed_shape:
                raise _varying_shape_error(field)
        return super().__call__(value, feature, field)

    def from_list(self, items: list[Any], field: str) -> Any:
        import jax

        if self.world_size > 1 and any(
            isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(items)
        ):
            raise _varying_shape_error(field)
        return items

    def _to_device(self, array: NDArray[Any], field: str) -> Any:
        import jax

        # With the global shape, JAX rejects a sharding that treats different batches as replicas.
        shape = (len(array) * self.world_size, *array.shape[1:]) if array.ndim else ()
        try:
            return jax.make_array_from_process_local_data(self.device, array, shape)
        except ValueError as error:
            raise OptionError(
                f"Field {field!r}: batches of shape {array.shape} from {self.world_size} ranks do "
                "not fit the sharding. It must divide the rows evenly among the ranks; processes "
                "that hold the same rows need the same rank=, and a world_size= that counts them "
                f"once. Every row must have one shape. ({error})"
            ) from None


def _varying_shape_error(field: str) -> OptionError:
    return OptionError(
        f"Field {field!r} has rows of varying shape or nulls, so its batches cannot be sharded "
        'across processes. Give it a size, a fill, or Sequence(layout="padded", length=...).'
    )
