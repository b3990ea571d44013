"""The node that reads a source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stoker.dataset.node import Node, bad_sample
from stoker.dataset.request import PlannedRead, Request, Table
from stoker.dataset.seek import Seek
from stoker.errors import StorageError
from stoker.features.base import Feature
from stoker.features.nested import override_fields
from stoker.formats.base import Reading, Source
from stoker.order.lanes import Blocks


@dataclass(frozen=True, eq=False)
class Leaf(Node):
    source: Source
    chosen: Mapping[str, Feature]
    seek: Seek
    origin: Mapping[str, Any]  # How the source was opened, as plain data.

    @classmethod
    def of(cls, source: Source, origin: Mapping[str, Any] | None = None) -> Leaf:
        return cls(source, source.features, Seek(source), origin or {})

    def __len__(self) -> int:
        return len(self.source)

    @property
    def features(self) -> Mapping[str, Feature]:
        return self.chosen

    def _fields(self, fields: Sequence[str] | None) -> Sequence[str]:
        return list(self.chosen) if fields is None else fields

    def fetch(self, request: Request) -> Table:
        rows, fields = request.rows, self._fields(request.fields)
        errors: dict[int, Exception] = {}

        def reject(index: int, reason: str, field: str | None = None) -> None:
            if index not in errors:
                errors[index] = bad_sample(self.source.describe(int(rows[index])), field, reason)

        with request.runtime.timed("read"):
            try:
                columns = self.source.read(rows, fields, Reading(reject, request.runtime))
            except StorageError as error:
                raise self._with_record(error, request) from error.__cause__
        features = {name: self.chosen[name] for name in fields}
        table = Table(
            columns, features, np.arange(len(rows)), encoded=set(fields), seek=(self.seek,)
        )
        table.drop(errors)
        return table

    def _with_record(self, error: StorageError, request: Request) -> StorageError:
        """The error, which names a file, with a record that was wanted from that file."""
        for record in map(self.source.describe, request.rows.tolist()):
            file, comma, place = record.rpartition(", ")
            if comma and str(error).startswith(f"{file} "):
                return type(error)(f"{error} (Reading {place}.)")
        return error

    def planned_reads(self, request: Request) -> Iterator[PlannedRead]:
        yield PlannedRead(self.source, request.rows, self._fields(request.fields))

    def identity(self) -> Any:
        return self.source.identity()

    def corrections(self) -> list[str]:
        return list(self.source.corrections())

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        return replace(self, chosen=override_fields(self.chosen, overrides))

    @cached_property
    def blocks(self) -> Blocks | None:
        return self.source.blocks(list(self.chosen))

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        blocks = self.source.blocks(self._fields(fields))
        return [] if blocks is None else [blocks]
