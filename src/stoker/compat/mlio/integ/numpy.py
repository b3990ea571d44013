"""Dense tensors and NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.compat.mlio.tensors import DenseTensor, dense
from stoker.errors import OptionError


def as_numpy(tensor: DenseTensor) -> NDArray[Any]:
    """Returns a NumPy array that shares a tensor's memory.

    Args:
        tensor: A dense tensor.

    Raises:
        ValueError: If the tensor is not dense.
    """
    if not isinstance(tensor, DenseTensor):
        raise OptionError(
            f"This takes a DenseTensor, not a {type(tensor).__name__}. A CooTensor converts with "
            "integ.scipy.to_coo_matrix."
        )
    return np.asarray(tensor)


def to_numpy(tensor: DenseTensor) -> NDArray[Any]:
    """Returns a copy of a tensor as a NumPy array.

    Args:
        tensor: A dense tensor.

    Raises:
        ValueError: If the tensor is not dense.
    """
    return as_numpy(tensor).copy()


def as_tensor(arr: NDArray[Any]) -> DenseTensor:
    """Returns a dense tensor that shares an array's memory.

    Args:
        arr: An array of numbers or strings.
    """
    return dense(arr)


def to_tensor(arr: NDArray[Any]) -> DenseTensor:
    """Returns a copy of an array as a dense tensor.

    Args:
        arr: An array of numbers or strings.
    """
    return dense(arr.copy())
