"""Dense tensors for PyTorch."""

from typing import Any

from stoker.compat.mlio.integ.numpy import as_numpy
from stoker.compat.mlio.tensors import DenseTensor
from stoker.errors import require


def as_torch(tensor: DenseTensor) -> Any:
    """Returns a PyTorch tensor that shares a tensor's memory.

    Args:
        tensor: A dense tensor of numbers.
    """
    return require("torch", "torch").from_numpy(as_numpy(tensor))
