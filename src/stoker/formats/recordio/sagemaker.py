"""Parses SageMaker's protobuf payload, which holds dense or sparse features and labels."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.columns import Blobs, Column, Ints, Ragged, offsets_of, runs, with_nulls
from stoker.errors import DataError
from stoker.features.base import Feature, Raw
from stoker.features.nested import Sequence
from stoker.features.records import survey
from stoker.features.records.messages import Key, KeyValues, ParsedBatch, check
from stoker.features.sparse import Sparse
from stoker.features.text import Text
from stoker.features.values import Value

_MAX_RANK = 32


@dataclass(frozen=True)
class Tensors:
    """The layout of one key's tensors. A `shape` of None means a list of any length."""

    key: Key
    shape: tuple[int, ...] | None
    sparse: bool = False
    optional: bool = False

    @property
    def keys(self) -> list[Key]:
        return [self.key]

    @property
    def feature(self) -> Feature:
        if self.key.group == "strings":
            return Text()
        if self.shape is None:
            return Sequence(Raw() if self.key.kind == "bytes" else Value(self.key.kind))
        return (Sparse if self.sparse else Value)(self.key.kind, self.shape)

    def column(self, parsed: ParsedBatch, record_count: int) -> Column:
        stored = parsed[self.key]
        present = np.broadcast_to(stored.counts, record_count) >= 0
        check(~(present | self.optional), lambda _: f"it lacks {self.key}")
        if self.key.group == "strings":
            return with_nulls(stored.values, present)
        counts = stored.counts_per_record(record_count)
        index_counts = stored.keys.counts_per_record(record_count) if stored.keys else counts * 0
        check(
            (index_counts > 0) & (not self.sparse),
            lambda _: f"{self.key} is sparse, unlike the others",
        )
        if self.shape is None:
            return with_nulls(Ragged(stored.values, offsets_of(counts[present])), present)
        if stored.sizes:
            self._check_shapes(stored.sizes, record_count, self.shape)
        size = math.prod(self.shape)
        expected = np.where(
            (index_counts > 0) | (self.sparse & (counts == 0)), index_counts, size * present
        )
        check(
            counts != expected, lambda i: f"{self.key} has {counts[i]} value(s), not {expected[i]}"
        )
        if not self.sparse:
            return with_nulls(stored.values.reshape(present.sum(), *self.shape), present)
        parts = {"keys": self._indices(stored, counts, index_counts, size), "values": stored.values}
        return with_nulls(Ragged(parts, offsets_of(counts[present])), present)

    def _check_shapes(self, sizes: KeyValues, record_count: int, shape: tuple[int, ...]) -> None:
        def reason(_: int) -> str:
            return f"the shape of {self.key} is not {shape}, as in the other records"

        ranks = sizes.counts_per_record(record_count)
        check((ranks > 0) & (ranks != len(shape)), reason)
        check(sizes.values != np.tile(shape, np.count_nonzero(ranks)), reason, [ranks])

    def _indices(self, stored: KeyValues, counts: Ints, index_counts: Ints, size: int) -> Ints:
        """Returns the flat index of each value, after checking that it lies within the shape."""
        indices = stored.keys.values if stored.keys else np.empty(0, np.int64)
        check(
            (indices < 0) | (indices >= size),
            lambda i: f"{self.key} has the index {indices[i]}, outside its shape {self.shape}",
            [index_counts],
        )
        if len(indices) == len(stored.values):
            return indices
        all_indices = runs(counts * 0, counts)  # A dense record among sparse ones uses every index.
        all_indices[np.repeat(index_counts > 0, counts)] = indices
        return all_indices


def layouts_of(survey_json: dict[str, Any], file: str) -> dict[str, Tensors]:
    """Returns a survey's fields: `label_KEY` for each label, then features, `uid` and so on."""
    layouts: dict[str, Tensors] = {}
    keys = sorted(survey.from_json(survey_json), key=lambda item: item[0].group != "labels")
    for stats, optional in keys:
        name = f"label_{stats.name}" if stats.group == "labels" else stats.name
        while name in layouts:
            name += "_"
        shape = tuple(stats.shape) or (stats.width and (stats.width,)) or None
        if stats.sparse and not stats.shape:
            raise DataError(f"{file}: {name!r} is sparse but has no shape. Write it with one.")
        # The limit of 2**59 values keeps the size of an array in bytes within an int64.
        if shape and (len(shape) > _MAX_RANK or not 0 <= min(shape) <= math.prod(shape) < 2**59):
            raise DataError(f"{file}: the shape of {name!r} is damaged or too large: {shape}.")
        key = Key.of(stats.group, stats.name, stats.kind)
        layouts[name] = Tensors(
            key, None if stats.kind == "bytes" else shape, stats.sparse, optional
        )
    return layouts


def layouts_from(records: Blobs, file: str) -> dict[str, Tensors]:
    """Infers the fields from some records. There are none if no record is a SageMaker message."""
    key_survey = survey.Survey("sagemaker")
    key_survey.add(records, file)
    return layouts_of(key_survey.to_json(), file)
