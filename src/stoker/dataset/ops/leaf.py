"""The node that reads a source."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stoker.dataset.config import to_json_data, with_view
from stoker.dataset.linked import LinkedFiles, LinkedRead
from stoker.dataset.node import Node, bad_sample
from stoker.dataset.ops.follow import with_followers
from stoker.dataset.request import PlannedRead, Request, Table
from stoker.dataset.seek_lookup import LazySeekIndex
from stoker.dataset.segment_downloads import plan_downloads
from stoker.errors import StorageError
from stoker.features.base import Feature
from stoker.features.follow.overrides import override_fields
from stoker.formats.base import Reading, Source
from stoker.order.lanes import Blocks
from stoker.storage.references import PathResolver


@dataclass(frozen=True, eq=False)
class Leaf(Node):
    """Reads encoded columns from one source."""

    source: Source
    field_features: Mapping[str, Feature]  # The source's features, after `Dataset.decode`.
    seek: LazySeekIndex
    origin: Mapping[str, Any]  # How the source was opened, as JSON data.
    resolver: PathResolver  # Where the paths in its columns lead.

    @classmethod
    def of(
        cls,
        source: Source,
        origin: Mapping[str, Any] | None = None,
        resolver: PathResolver | None = None,
    ) -> Leaf:
        resolver = resolver or source.resolver or PathResolver.of(source.files)
        return cls(source, source.features, LazySeekIndex(source), origin or {}, resolver)

    @cached_property
    def linked(self) -> LinkedFiles:
        return LinkedFiles(self.source, self.field_features, self.resolver)

    def __len__(self) -> int:
        return len(self.source)

    @property
    def features(self) -> Mapping[str, Feature]:
        return self.field_features

    def _fields(self, fields: Sequence[str] | None) -> Sequence[str]:
        return list(self.field_features) if fields is None else fields

    def fetch(self, request: Request) -> Table:
        rows, fields = request.rows, self._fields(request.fields)
        errors: dict[int, Exception] = {}

        def reject(index: int, reason: str, field: str | None = None) -> None:
            if index not in errors:
                errors[index] = bad_sample(self.source.describe(int(rows[index])), field, reason)

        reading = Reading(reject, request.runtime, self.linked.on_demand)
        with request.runtime.timed("read"):
            try:
                columns = self.source.read(rows, fields, reading)
                if self.linked.places:
                    self.linked.read(columns, rows, reading)
            except StorageError as error:
                raise self._with_record(error, request) from error.__cause__
        features = {name: self.field_features[name] for name in fields}
        table = Table(
            columns, features, np.arange(len(rows)), encoded=set(fields), seek=(self.seek,)
        )
        table.drop(errors)
        return table

    def _with_record(self, error: StorageError, request: Request) -> StorageError:
        """Returns the error with the name of a requested record in the unreadable file added."""
        if error.file_label is not None:
            prefix = f"{error.file_label}, "
            for record in map(self.source.describe, request.rows.tolist()):
                if record.startswith(prefix):
                    message = f"{error} (Reading {record.removeprefix(prefix)}.)"
                    return type(error)(message).in_file(error.file_label)
        return error

    def planned_reads(self, request: Request) -> Iterator[PlannedRead]:
        fields = self._fields(request.fields)
        if request.linked is not None:
            request.linked.append(LinkedRead(self.linked, request.rows, fields))
        if request.downloads is not None:
            in_parts = [
                name
                for name in fields
                if name in self.source.excerpt_fields or self.field_features[name].reads_on_demand
            ]
            plan_downloads(self, request, in_parts)
        yield PlannedRead(self.source, request.rows, fields)

    def identity(self) -> Any:
        return self.source.identity()

    def config(self) -> dict[str, Any]:
        source = self.source
        description = {**copy.deepcopy(self.origin), "rows": len(source)}
        description |= to_json_data(source.settings())
        if (files := source.files) is not None:
            root, total_bytes = to_json_data(files.root), int(files.sizes.sum())
            description |= {"root": root, "files": len(files), "bytes": total_bytes}
        config = {"source": description, "views": []}
        overridden = {
            name: feature
            for name, feature in self.field_features.items()
            if feature != source.features.get(name)
        }
        return with_view(config, "decode", features=overridden) if overridden else config

    def corrections(self) -> list[str]:
        return list(self.source.corrections())

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        features = override_fields(self.field_features, overrides)
        return with_followers(replace(self, field_features=features))

    @cached_property
    def blocks(self) -> Blocks | None:
        return self.source.blocks(list(self.field_features))

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        blocks = self.source.blocks(self._fields(fields))
        return [] if blocks is None else [blocks]
