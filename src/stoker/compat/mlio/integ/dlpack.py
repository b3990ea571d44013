"""Dense tensors as DLPack capsules."""

from typing import Any

from stoker.compat.mlio.integ.numpy import as_numpy
from stoker.compat.mlio.tensors import DenseTensor


def as_dlpack(tensor: DenseTensor, version: int = 0x10) -> Any:
    """Returns a DLPack capsule that shares a tensor's memory.

    Args:
        tensor: A dense tensor of numbers.
        version: Ignored. The result is always DLPack's original, unversioned capsule.
    """
    return as_numpy(tensor).__dlpack__()
