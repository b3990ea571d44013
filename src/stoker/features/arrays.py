"""Tensors that a table stores as flat lists, in the cases that `Value` cannot reshape."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Column, Nullable, Ragged
from stoker.features.base import Context, Feature, Kind, decode, to_rows
from stoker.features.values import Value


@dataclass(frozen=True)
class Array(Feature):
    """Reshapes each row's items. Numbers become a NumPy array, and other items nested lists.

    If `shape` is None, each stored row is a dict of its flat "data" and its own "shape".
    """

    item: Feature
    shape: tuple[int, ...] | None = None
    permutation: tuple[int, ...] = ()

    @property
    def kind(self) -> Kind:
        return self.item.kind

    def decode(self, column: Column, context: Context) -> Column:
        if self.shape is None:
            lists, shapes = column["data"], columns.split(column["shape"])
        else:
            lists, shapes = column, [self.shape] * len(column)
        if isinstance(lists, Nullable):
            lengths = np.zeros(len(lists), np.int64)
            lengths[lists.valid] = lists.values.lengths
            lists = Ragged(lists.values.values, columns.offsets_of(lengths))
        values = decode(self.item, lists.values, context.items(lists.offsets))
        if not (is_numeric := isinstance(values, np.ndarray)):
            values = np.fromiter(to_rows(self.item, values), object)
        arrays: list[Any] = []
        for index, (flat, shape) in enumerate(
            zip(columns.split(Ragged(values, lists.offsets)), shapes, strict=True)
        ):
            if not self._fits_shape(len(flat), shape):
                reason = f"{len(flat)} values do not fill its shape {shape}. Fix the row"
                context.reject(index, reason)
                arrays.append(None)
                continue
            array = flat.reshape(shape).transpose(self.permutation or range(len(shape)))
            arrays.append(np.asarray(array, order="C") if is_numeric else array.tolist())
        return arrays

    def _fits_shape(self, item_count: int, shape: Any) -> bool:
        if not isinstance(shape, np.ndarray | tuple):
            return False
        sizes = [*map(int, shape)]
        # NumPy 1 allows at most 32 dimensions.
        valid_rank = len(self.permutation) in (0, len(sizes)) and len(sizes) <= 32
        return valid_rank and min(sizes, default=0) >= 0 and math.prod(sizes) == item_count

    def override(self, new: Any) -> Feature:
        if isinstance(new, Value) and not new.shape:
            return replace(self, item=self.item.override(new))
        return super().override(new)
