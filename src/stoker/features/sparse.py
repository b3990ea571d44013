"""`stoker.Sparse`."""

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
    """Arrays that are mostly zero: SciPy sparse arrays or, under torch, sparse COO tensors.

    A batch of vectors is a `csr_array`; all else is a `coo_array`. `dense=True` gives plain
    arrays instead. As an override, it may leave out `dtype` and `shape` to keep them.

    The encoded column is `Ragged`, of a dict of row-major flat "keys" and their "values".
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
            _scipy().coo_array((data, np.unravel_index(places, self.shape)), self.shape)
            for places, data in zip(keys, values, strict=True)
        ]

    def override(self, new: Any) -> Feature:
        if not isinstance(new, Sparse):
            return super().override(new)
        if new.shape and math.prod(new.shape) != math.prod(self.shape):
            raise OptionError(f"A field of shape {self.shape} cannot take the shape {new.shape}.")
        return replace(new, dtype=new.dtype or self.dtype, shape=new.shape or self.shape)


def _scipy() -> Any:
    return require("scipy.sparse", "sparse")
