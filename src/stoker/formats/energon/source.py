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
from stoker.formats.energon.samples import Parts, SampleBuilder
from stoker.formats.energon.shards import Shards
from stoker.formats.tar import KEY
from stoker.storage.files import Extents, digest


class EnergonSource(RecordSource):
    """The samples in `subset`, minus those in `excluded`. Both index into the whole split."""

    def __init__(
        self,
        shards: Shards,
        builder: SampleBuilder,
        decoders: Decoders,
        constants: Mapping[str, Any],
        subset: range,
        excluded: Ints,
        settings: Mapping[str, Any],
    ) -> None:
        self._shards, self._builder, self._decoders = shards, builder, decoders
        self._constants, self._subset = dict(constants), subset
        self._excluded = excluded[(subset.start <= excluded) & (excluded < subset.stop)]
        # Excluding a sample shifts all later rows by one. This holds the first such row for each.
        self._first_shifted_rows = self._excluded - subset.start - np.arange(len(self._excluded))
        self.files, self._settings = shards.files, settings
        constant_features = {
            name: Objects() if name.startswith("__") else Raw() for name in constants
        }
        self.features = {KEY: Name(), **builder.features, **constant_features}

    def __len__(self) -> int:
        return len(self._subset) - len(self._excluded)

    @property
    def file_starts(self) -> Ints:
        starts = self._shards.starts.clip(self._subset.start, self._subset.stop)
        return starts - self._subset.start - np.searchsorted(self._excluded, starts)

    def _sample_numbers(self, rows: Ints) -> Ints:
        return self._subset.start + rows + np.searchsorted(self._first_shifted_rows, rows, "right")

    def _built_fields(self, fields: Sequence[str]) -> list[str]:
        return [name for name in fields if name in self._builder.features]

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents:
        needs_part = partial(self._builder.needs, self._built_fields(fields))
        return self._shards.extents(self._sample_numbers(rows), needs_part)

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        built = self._built_fields(fields)
        stored = self._shards.read(
            self._sample_numbers(rows), partial(self._builder.needs, built), reading
        )
        columns = self._builder.build(Parts(stored, self._decoders, reading), built)
        columns[KEY] = stored[KEY]
        return {
            name: columns[name] if name in columns else _repeated(self._constants[name], len(rows))
            for name in fields
        }

    def describe(self, row: int) -> str:
        return self._shards.describe(int(self._sample_numbers(np.array(row))))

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
        # Each row gets its own dict, so that a user's change cannot affect another batch.
        return list(map(dict, [copy.deepcopy(value)] * count))
    return [value] * count
