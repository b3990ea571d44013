"""The base class of sources that add fields to the rows of another source."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

from stoker.columns import Column, Ints
from stoker.formats.base import ListLengths, Matrix, Reading, Source
from stoker.order.lanes import Blocks
from stoker.storage.files import Extents, Files


class SourceWrapper(Source):
    """Has the rows, the identity and the blocks of `inner`, and by default its fields too."""

    def __init__(self, inner: Source) -> None:
        self.inner, self.files, self.features = inner, inner.files, inner.features
        self.path_fields, self.resolver = inner.path_fields, inner.resolver
        self.excerpt_fields = inner.excerpt_fields

    def is_added(self, field: str) -> bool:
        """Whether this source makes the field's column, rather than passing on that of `inner`."""
        return field not in self.inner.features

    def inner_fields(self, fields: Sequence[str]) -> list[str]:
        """Returns the fields of `inner` that are read for these fields."""
        return [name for name in fields if not self.is_added(name)]

    def _over(self, inner: Source, changed: Sequence[str]) -> Self:
        """Returns a copy that wraps `inner`, in which some fields are new or have changed."""
        source = copy.copy(self)
        source.inner = inner
        source.features = {**self.features, **{name: inner.features[name] for name in changed}}
        return source

    def __len__(self) -> int:
        return len(self.inner)

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        return self.inner.read(rows, fields, reading)

    def with_matrix(self, field: str, matrix: Matrix) -> Source | None:
        if any(map(self.is_added, matrix.columns)):
            return None
        inner = self.inner.with_matrix(field, matrix)
        return None if inner is None else self._over(inner, [field])

    def with_text(self, field: str, column: str) -> Source | None:
        inner = None if self.is_added(column) else self.inner.with_text(field, column)
        return None if inner is None else self._over(inner, [field])

    def with_json_objects(self, fields: Sequence[str]) -> Source:
        passed = [name for name in fields if not self.is_added(name)]
        return self._over(self.inner.with_json_objects(passed), passed)

    def list_lengths(self, field: str) -> ListLengths | None:
        return None if self.is_added(field) else self.inner.list_lengths(field)

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents | None:
        needed = self.inner_fields(fields)
        return self.inner.extents(rows, needed) if needed or not fields else None

    def blocks(self, fields: Sequence[str]) -> Blocks | None:
        return self.inner.blocks(self.inner_fields(fields))

    def shard_starts(self) -> Ints | None:
        return self.inner.shard_starts()

    def byte_offsets(self, rows: Ints) -> Ints | None:
        return self.inner.byte_offsets(rows)

    def describe(self, row: int) -> str:
        return self.inner.describe(row)

    def identity(self) -> Any:
        return self.inner.identity()

    def hashed_files(self) -> Files | None:
        return self.inner.hashed_files()

    def corrections(self) -> Sequence[str]:
        return self.inner.corrections()

    def settings(self) -> Mapping[str, Any]:
        return self.inner.settings()
