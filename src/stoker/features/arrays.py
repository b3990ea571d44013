"""Tensors that a table stores as flat lists, where `Value` cannot give them their shape."""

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
    """An array of `item` values: one of NumPy if those are numbers, else nested lists.

    With no `shape`, each row is a dict of its flat "data" and its own "shape".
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
        if not (numbers := isinstance(values, np.ndarray)):
            values = np.fromiter(to_rows(self.item, values), object)
        arrays: list[Any] = []
        for index, (flat, shape) in enumerate(
            zip(columns.split(Ragged(values, lists.offsets)), shapes, strict=True)
        ):
            if not self._fills(len(flat), shape):
                context.reject(index, f"{len(flat)} values do not fill its shape {shape}. Mend it")
                arrays.append(None)
                continue
            array = flat.reshape(shape).transpose(self.permutation or range(len(shape)))
            arrays.append(np.asarray(array, order="C") if numbers else array.tolist())
        return arrays

    def _fills(self, count: int, shape: Any) -> bool:
        if not isinstance(shape, np.ndarray | tuple):
            return False
        sizes = [*map(int, shape)]
        fits = len(self.permutation) in (0, len(sizes)) and len(sizes) <= 32
        return fits and min(sizes, default=0) >= 0 and math.prod(sizes) == count

    def override(self, new: Any) -> Feature:
        if isinstance(new, Value) and not new.shape:
            return replace(self, item=self.item.override(new))
        return super().override(new)
