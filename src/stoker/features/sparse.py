"""`stoker.Sparse`: arrays that are mostly zero.

The encoded column is a `Ragged` of dicts, with row-major flat indices in "keys" and the numbers in
"values".
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Column, Ragged
from stoker.errors import OptionError, require
from stoker.features.base import Context, Feature
from stoker.features.values import Value


@dataclass(frozen=True)
class Sparse(Feature):
    """An array that is stored sparse, as in SageMaker's RecordIO-protobuf files.

    A batch of vectors is a SciPy `csr_array`, and anything else is a `coo_array`. SciPy comes with
    the `sparse` extra. Under the torch format, values are sparse COO tensors.

    Args:
        dtype: The dtype of the values. As an override, leave it out to keep the field's.
        shape: The shape of one row. As an override, leave it out to keep the field's, or give
            another shape with the same number of elements.
        dense: Whether to return ordinary arrays instead.

    Raises:
        OptionError: On decoding, if the field is not stored sparse.

    Example:
        >>> from stoker.extend import Ragged, Source
        >>> class OneHot(Source):
        ...     features = {"x": stoker.Sparse("float32", (4,))}
        ...
        ...     def __len__(self):
        ...         return 4
        ...
        ...     def read(self, rows, fields, reading):
        ...         entries = {"keys": rows, "values": np.ones(len(rows))}
        ...         return {"x": Ragged(entries, np.arange(len(rows) + 1))}
        >>> stoker.open(OneHot()).decode(x=stoker.Sparse(dense=True))[2]["x"]
        array([0., 0., 1., 0.], dtype=float32)
    """

    dtype: str | None = None
    shape: tuple[int, ...] = ()
    dense: bool = field(default=False, kw_only=True)

    def decode(self, column: Column, context: Context) -> Column:
        if not isinstance(column, Ragged) or not self.shape:
            raise OptionError("stoker.Sparse decodes only fields that are stored sparse.")
        values = Value(self.dtype).decode(column.values["values"], context.items(column.offsets))
        return Ragged({**column.values, "values": values}, column.offsets)

    def batch(self, column: Column) -> Any:
        keys, values = column.values["keys"], column.values["values"]
        shape = len(column), *self.shape
        if len(shape) == 2 and not self.dense:
            return _scipy().csr_array((values, keys, column.offsets), shape)
        rows = np.repeat(np.arange(len(column)), column.lengths)
        if not self.dense:
            return _scipy().coo_array((values, (rows, *np.unravel_index(keys, self.shape))), shape)
        dense = np.zeros((len(column), math.prod(self.shape)), values.dtype)
        np.add.at(dense, (rows, keys), values)  # A repeated key adds up, as in SciPy and torch.
        return dense.reshape(shape)

    def rows(self, column: Column) -> list[Any]:
        if self.dense:
            return list(self.batch(column))
        keys, values = (
            columns.split(Ragged(column.values[name], column.offsets))
            for name in ("keys", "values")
        )
        return [
            _scipy().coo_array((data, np.unravel_index(indices, self.shape)), self.shape)
            for indices, data in zip(keys, values, strict=True)
        ]

    def override(self, new: Any) -> Feature:
        if not isinstance(new, Sparse):
            return super().override(new)
        if new.shape and math.prod(new.shape) != math.prod(self.shape):
            raise OptionError(f"A field of shape {self.shape} cannot take the shape {new.shape}.")
        return replace(new, dtype=new.dtype or self.dtype, shape=new.shape or self.shape)


def _scipy() -> Any:
    return require("scipy.sparse", "sparse")
