"""Dense tensors and NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.compat.mlio.tensors import DenseTensor, dense
from stoker.errors import OptionError


def as_numpy(tensor: DenseTensor) -> NDArray[Any]:
    """Shares the tensor's memory."""
    if not isinstance(tensor, DenseTensor):
        raise OptionError(
            f"This takes a DenseTensor, not a {type(tensor).__name__}. A CooTensor converts with "
            "integ.scipy.to_coo_matrix."
        )
    return np.asarray(tensor)


def to_numpy(tensor: DenseTensor) -> NDArray[Any]:
    return as_numpy(tensor).copy()


def as_tensor(arr: NDArray[Any]) -> DenseTensor:
    """Shares the array's memory."""
    return dense(arr)


def to_tensor(arr: NDArray[Any]) -> DenseTensor:
    return dense(arr.copy())
