"""Dense tensors for PyTorch."""

from typing import Any

from stoker.compat.mlio.integ.numpy import as_numpy
from stoker.compat.mlio.tensors import DenseTensor
from stoker.errors import require


def as_torch(tensor: DenseTensor) -> Any:
    """Shares the tensor's memory."""
    return require("torch", "torch").from_numpy(as_numpy(tensor))
