"""The JAX format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stoker.errors import OptionError
from stoker.features.base import Kind
from stoker.tensors.base import TensorFormatter, narrowed


@dataclass(frozen=True)
class JaxFormatter(TensorFormatter):
    """Keeps stored dtypes as far as JAX does. `device` is a device, a sharding or a platform."""

    name: ClassVar[str] = "jax"

    dtype: Any = None
    device: Any = None

    def __post_init__(self) -> None:
        try:
            np.dtype(self.dtype)
        except TypeError:
            raise OptionError(f"dtype={self.dtype!r} is no JAX dtype, such as 'float16'.") from None

    def from_array(self, array: NDArray[Any], kind: Kind, field: str) -> Any:
        import jax

        wanted = array.dtype if self.dtype is None or kind == "exact" else np.dtype(self.dtype)
        dtype = jax.dtypes.canonicalize_dtype(wanted if wanted.isnative else wanted.newbyteorder())
        if array.dtype.kind in "iu" and dtype.kind in "iu":
            # Without its 64-bit mode, JAX would wrap large integers round without a word.
            remedy = "Widen dtype." if dtype == wanted else "Turn on jax_enable_x64."
            array = narrowed(array, dtype, field, remedy)
        else:
            array = array.astype(dtype, copy=False)
        return jax.device_put(array, self._device())

    def _device(self) -> Any:
        """Looked up late, because listing devices must not precede `jax.distributed.initialize`."""
        import jax

        if not isinstance(self.device, str):
            return self.device
        platform, _, number = self.device.partition(":")
        try:
            return jax.local_devices(backend=platform)[int(number or 0)]
        except (RuntimeError, ValueError, IndexError) as error:
            raise OptionError(f"device={self.device!r} cannot be used: {error}") from None
