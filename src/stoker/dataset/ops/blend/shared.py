"""Decodes the rows of a blend's sources together, where their features are the same.

Sources that also keep blocks of the same types in memory are read together too.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker import _native, columns, memory
from stoker.columns import Blobs, Column, Ints, Nullable, Ragged, offsets_of
from stoker.dataset.node import Node, View, bad_sample
from stoker.dataset.ops.blend.draws import Draws, Partition
from stoker.dataset.ops.blend.schema import Member, Schema, SourceField, has_new_numbers
from stoker.dataset.ops.resident import StoredFields, StoredGroup
from stoker.dataset.request import Request, Shuffle, Table, check_fields
from stoker.errors import StorageError
from stoker.features.base import Feature, walk_features
from stoker.formats.base import Reading


class SharedReads:
    """Fetches some fields of a blend, or all if `fields` is None."""

    def __init__(
        self, sources: Sequence[Node], schema: Schema, fields: Sequence[str] | None
    ) -> None:
        check_fields(fields or (), schema.features)
        self._sources, self._schema = sources, schema
        features = [_shared_features(source, fields) for source in sources]
        stored = [*map(_stored, sources, features)]
        kinds = [own.resident.kind if own else None for own in stored]
        self._partition = Partition(zip(_equal_features(features), kinds, strict=True))
        self._readers: list[_StoredReader | None] = []
        self._shares: list[bool] = []
        for group in self._partition.groups:
            own = features[group[0]]
            self._shares.append(own is not None)
            members = {number: stored[number] for number in group}
            is_stored = own and stored[group[0]]
            self._readers.append(_StoredReader(sources, members, own) if is_stored else None)

    def fetch(self, request: Request, draws: Draws) -> list[tuple[Table, Ints]]:
        """Returns decoded tables with the blend's fields, each with its rows' slots."""
        parts = []
        for group, slots, own in self._partition.split(draws):
            reader = self._readers[group]
            keys = request.keys[slots]
            part = replace(request, rows=own.rows, keys=keys, shuffle=None, final_names={})
            if reader and (table := reader.read(part, own)):
                tables = [(table, np.arange(len(slots)))]
            else:
                tables = [
                    (self._member(route.source).fetch_stored(route.request(part)), route.indices)
                    for route in own.routes()
                ]
                tables = [*_joined(tables)] if self._shares[group] else tables
            for table, at in tables:
                parts.append((self._decoded(part, table, own.take(at), at), slots[at]))
        return parts

    def _member(self, source: int) -> Member:
        return Member(self._sources[source], self._schema, source)

    def _decoded(self, request: Request, table: Table, draws: Draws, at: Ints) -> Table:
        first = int(draws.sources[0])
        node = _Fetched(self._sources[first], table, self._sources, draws)
        shuffle = draws.passes[draws.which[0]].shuffle
        request = replace(request, rows=np.arange(len(at)), keys=request.keys[at], shuffle=shuffle)
        return Member(node, self._schema, first).fetch(request)


@dataclass(frozen=True, eq=False)
class _Fetched(View):
    """A table that has been read, whose row i is draw i. `child` is one of its sources."""

    table: Table
    sources: Sequence[Node]
    draws: Draws

    def fetch(self, request: Request) -> Table:
        return self.table

    def config(self) -> dict[str, Any]:
        return self.child.config()

    def describe(self, row: int, shuffle: Shuffle | None = None, limit: int = 3) -> str:
        one = self.draws.passes[self.draws.which[row]]
        return self.sources[one.source].describe(int(self.draws.rows[row]), one.shuffle, limit)


class _StoredReader:
    """Reads the rows of several sources from their blocks in memory."""

    def __init__(
        self,
        sources: Sequence[Node],
        members: Mapping[int, StoredFields | None],
        features: Mapping[str, Feature],
    ) -> None:
        self._members = {number: stored for number, stored in members.items() if stored}
        self._group = StoredGroup([members.get(number) for number in range(len(sources))])
        self._features, self._sources = features, sources
        self._names = _stored_names(sources[min(members)], features)
        self._numbers = np.array([s.number if isinstance(s, SourceField) else 0 for s in sources])
        self._has_files = any(feature.kind == "pixels" for feature in walk_features(features))

    def read(self, request: Request, draws: Draws) -> Table | None:
        """Returns None if each source has to read its own rows, or to report an error."""
        errors: dict[int, Exception] = {}

        def reject(index: int, reason: str, field: str | None = None) -> None:
            record = self._sources[draws.sources[index]].describe(int(draws.rows[index]))
            errors.setdefault(index, bad_sample(record, field, reason))

        with request.runtime.timed("read"):
            rows = self._group.rows(draws.sources, draws.rows)
            try:
                reading = Reading(reject, request.runtime)
                read = self._group.together.columns(draws.sources, rows, reading)
            except StorageError:
                return None
        if read is None:
            return None
        stored = dict(zip(self._names, read, strict=True))
        by_name = {
            name: stored[name] if name in stored else self._numbers[draws.sources]
            for name in self._features
        }
        table = Table(by_name, dict(self._features), np.arange(len(rows)), {}, set(by_name))
        if self._has_files:
            table.seek = tuple(self._members[n].leaf.seek for n in set(draws.sources.tolist()))
        table.drop(errors)
        return table


def _shared_features(source: Node, fields: Sequence[str] | None) -> dict[str, Feature] | None:
    """Returns the features of the fields, or None if the source must decode them by itself."""
    if source.opaque or source.maps or source.depends_on_batch:
        return None
    known = source.features
    features = {
        name: known[name] for name in (known if fields is None else fields) if name in known
    }
    return None if has_new_numbers(features) else features


def _stored_names(source: Node, features: Mapping[str, Feature]) -> list[str]:
    added = source.name if isinstance(source, SourceField) else None
    return [name for name in features if name != added]


def _stored(source: Node, features: Mapping[str, Feature] | None) -> StoredFields | None:
    return StoredFields.of(source, _stored_names(source, features)) if features else None


def _equal_features(sources: Sequence[Mapping[str, Feature] | None]) -> Iterator[int]:
    """Yields for each source the first one that decodes in exactly the same way, or -1."""
    seen: dict[str, list[tuple[int, Any]]] = {}
    for number, features in enumerate(sources):
        if features is None:
            yield -1
            continue
        # Equal features can differ in settings such as the folder in which they look for files.
        uncompared = [
            getattr(feature, field.name)
            for feature in walk_features(features)
            if dataclasses.is_dataclass(feature)
            for field in dataclasses.fields(feature)  # type: ignore[arg-type]
            if not field.compare
        ]
        similar = seen.setdefault(repr(features), [])
        first = next((n for n, other in similar if other == (features, uncompared)), number)
        if first == number:
            similar.append((number, (features, uncompared)))
        yield first


def _joined(parts: Sequence[tuple[Table, Ints]]) -> Iterator[tuple[Table, Ints]]:
    """Joins the encoded tables whose columns have the same forms. Each comes with its slots."""
    by_form: dict[Hashable, list[tuple[Table, Ints]]] = {}
    for number, (table, at) in enumerate(parts):
        is_plain = not table.errors and len(table.encoded) == len(table.columns)
        form = _form(table.columns) if is_plain else None
        by_form.setdefault(number if form is None else form, []).append((table, at))
    for same in by_form.values():
        if len(same) == 1:
            yield same[0]
            continue
        tables, slots = [table for table, _ in same], np.concatenate([at for _, at in same])
        order, first = np.argsort(slots), tables[0]
        joined = _in_order([table.columns for table in tables], order)
        seek = tuple(dict.fromkeys(lookup for table in tables for lookup in table.seek))
        table = Table(joined, first.features, np.arange(len(slots)), {}, first.encoded, seek)
        yield table, slots[order]


def _form(column: Column) -> Hashable | None:
    """Returns a key that is equal for columns that can be joined, or None for an unknown form."""
    match column:
        case np.ndarray():
            return column.dtype, column.shape[1:]
        case Blobs():
            return Blobs
        case Nullable():
            return _form(column.values)
        case Ragged():
            return (inner := _form(column.values)) and (Ragged, inner)
        case dict():
            forms = tuple(map(_form, column.values()))
            return None if None in forms else (*column, forms)
    return None


def _in_order(parts: Sequence[Column], order: Ints) -> Column:
    """Concatenates columns of one form and reorders the result. Long values are copied once."""
    first = parts[0]
    if all(type(part) is dict for part in parts):
        return {name: _in_order([part[name] for part in parts], order) for name in first}
    if not all(type(part) is Blobs for part in parts):
        return columns.take(columns.concat(parts), order)
    which = np.arange(len(parts)).repeat([len(part) for part in parts])[order]
    starts = np.concatenate([part.starts for part in parts], dtype=np.int64)[order]
    lengths = np.concatenate([part.lengths for part in parts], dtype=np.int64)[order]
    offsets = offsets_of(lengths)
    data = memory.empty((offsets[-1],), np.uint8)
    _native.gather([part.data for part in parts], which, starts, lengths, 1, data)
    return Blobs(data, offsets[:-1], lengths)
