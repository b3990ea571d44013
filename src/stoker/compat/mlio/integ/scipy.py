"""Sparse tensors and SciPy's matrices."""

from typing import Any

import numpy as np

from stoker.compat.mlio.tensors import CooTensor, coordinates
from stoker.errors import OptionError, require


def to_coo_matrix(tensor: CooTensor) -> Any:
    """Returns a copy of a sparse tensor as a SciPy `coo_matrix`.

    Args:
        tensor: A sparse tensor of two dimensions, or of one, which becomes a single row.

    Raises:
        ValueError: If the tensor is dense, or has more dimensions.
    """
    if not isinstance(tensor, CooTensor) or len(tensor.shape) not in (1, 2):
        raise OptionError("to_coo_matrix takes a CooTensor of one or two dimensions.")
    shape, indices = tensor.shape, coordinates(tensor)
    if len(shape) == 1:
        shape, indices = (1, *shape), [np.zeros_like(indices[0]), *indices]
    sparse = require("scipy.sparse", "sparse")
    return sparse.coo_matrix((np.asarray(tensor.data), tuple(indices)), shape, copy=True)


def to_tensor(mtx: Any) -> CooTensor:
    """Returns a copy of a SciPy sparse matrix as a `CooTensor`.

    Args:
        mtx: A sparse matrix or array in any format.
    """
    coo = mtx.tocoo()
    return CooTensor(coo.shape, coo.data, [axis.astype(np.int64) for axis in coo.coords])
