"""Dense tensors for MXNet."""

from typing import Any

import mxnet

from stoker.compat.mlio.integ.dlpack import as_dlpack
from stoker.compat.mlio.tensors import DenseTensor


def as_mxnet(tensor: DenseTensor) -> Any:
    """Returns an MXNet array that shares a tensor's memory.

    Args:
        tensor: A dense tensor of numbers.
    """
    return mxnet.nd.from_dlpack(as_dlpack(tensor))
