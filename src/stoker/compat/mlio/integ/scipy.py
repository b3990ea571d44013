"""Sparse tensors and SciPy's matrices."""

from typing import Any

import numpy as np

from stoker.compat.mlio.tensors import CooTensor, coordinates
from stoker.errors import OptionError, require


def to_coo_matrix(tensor: CooTensor) -> Any:
    """A tensor of one dimension becomes one row."""
    if not isinstance(tensor, CooTensor) or len(tensor.shape) not in (1, 2):
        raise OptionError("to_coo_matrix takes a CooTensor of one or two dimensions.")
    shape, places = tensor.shape, coordinates(tensor)
    if len(shape) == 1:
        shape, places = (1, *shape), [np.zeros_like(places[0]), *places]
    sparse = require("scipy.sparse", "sparse")
    return sparse.coo_matrix((np.asarray(tensor.data), tuple(places)), shape, copy=True)


def to_tensor(mtx: Any) -> CooTensor:
    coo = mtx.tocoo()
    return CooTensor(coo.shape, coo.data, [axis.astype(np.int64) for axis in coo.coords])
