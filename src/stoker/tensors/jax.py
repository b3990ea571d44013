"""The JAX format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stoker.features.base import Kind
from stoker.tensors.base import TensorFormatter, narrowed


@dataclass(frozen=True)
class JaxFormatter(TensorFormatter):
    """Keeps stored dtypes as far as JAX does. `device` is a device, a sharding or a platform."""

    name: ClassVar[str] = "jax"

    dtype: Any = None
    device: Any = None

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
        device = self.device
        if isinstance(device, str):
            platform, _, number = device.partition(":")
            device = jax.local_devices(backend=platform)[int(number or 0)]
        return jax.device_put(array, device)
