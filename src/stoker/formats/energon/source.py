"""The rows of one split of a prepared dataset."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from stoker.columns import Column, Ints, Nullable
from stoker.features.base import Raw
from stoker.features.extensions import Decoders
from stoker.features.text import Name
from stoker.features.values import Objects
from stoker.formats.base import Reading, RecordSource
from stoker.formats.energon.samples import Parts, Recipe
from stoker.formats.energon.shards import Shards
from stoker.formats.tar import KEY
from stoker.storage.files import Extents, digest


class EnergonSource(RecordSource):
    def __init__(
        self,
        shards: Shards,
        recipe: Recipe,
        decoders: Decoders,
        constants: Mapping[str, Any],
        subset: range,
        excluded: Ints,
        settings: Mapping[str, Any],
    ) -> None:
        """`subset` and `excluded` number the samples of the whole split."""
        self._shards, self._recipe, self._decoders = shards, recipe, decoders
        self._constants, self._subset = dict(constants), subset
        self._excluded = excluded[(subset.start <= excluded) & (excluded < subset.stop)]
        # Each excluded sample moves the rows from this one on.
        self._gaps = self._excluded - subset.start - np.arange(len(self._excluded))
        self.files, self._settings = shards.files, settings
        fixed = {name: Objects() if name.startswith("__") else Raw() for name in constants}
        self.features = {KEY: Name(), **recipe.features, **fixed}

    def __len__(self) -> int:
        return len(self._subset) - len(self._excluded)

    @property
    def file_starts(self) -> Ints:
        starts = self._shards.starts.clip(self._subset.start, self._subset.stop)
        return starts - self._subset.start - np.searchsorted(self._excluded, starts)

    def _samples(self, rows: Ints) -> Ints:
        return self._subset.start + rows + np.searchsorted(self._gaps, rows, "right")

    def _made(self, fields: Sequence[str]) -> list[str]:
        return [name for name in fields if name in self._recipe.features]

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents:
        wanted = partial(self._recipe.needs, self._made(fields))
        return self._shards.extents(self._samples(rows), wanted)

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        made = self._made(fields)
        stored = self._shards.read(self._samples(rows), partial(self._recipe.needs, made), reading)
        columns = self._recipe.make(Parts(stored, self._decoders, reading), made)
        columns[KEY] = stored[KEY]
        return {
            name: columns[name] if name in columns else _repeated(self._constants[name], len(rows))
            for name in fields
        }

    def describe(self, row: int) -> str:
        return self._shards.describe(int(self._samples(np.array(row))))

    def settings(self) -> Mapping[str, Any]:
        return {
            **self._settings,
            "subflavors": self._constants["__subflavors__"],
            "subset": self._subset,
            "excluded": len(self._excluded),
        }

    def identity(self) -> Any:
        excluded = digest(self._excluded.astype("<i8").tobytes())
        return [*super().identity(), self._subset.start, excluded]


def _repeated(value: Any, count: int) -> Column:
    if value is None:
        return Nullable([], np.zeros(count, bool))
    if isinstance(value, dict):
        # Each row has a dict of its own, and nothing that a user changes reaches another batch.
        return list(map(dict, [copy.deepcopy(value)] * count))
    return [value] * count
