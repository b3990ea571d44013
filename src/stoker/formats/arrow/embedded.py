"""Columns that hold files. Hugging Face stores each file as a struct of `bytes` and `path`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Blobs, Column, Nullable, Ragged
from stoker.features.arrays import Array
from stoker.features.base import Context, Feature, Raw
from stoker.features.nested import Sequence, Struct
from stoker.features.wrapper import Wrapper
from stoker.storage.references import UNRESTRICTED, PathResolver

# `Dataset.config()` prints the resolver under this key.
_RESOLVER_METADATA = {"config_name": "home"}


@dataclass(frozen=True)
class FileStruct(Struct):
    """A `{bytes, path}` struct whose media type the table does not declare.

    It is read as a plain struct. If a feature such as `Image` overrides it, that feature decodes
    the file's content.
    """

    resolver: PathResolver = field(
        default=UNRESTRICTED, kw_only=True, compare=False, repr=False, metadata=_RESOLVER_METADATA
    )

    def override(self, new: Any) -> Feature:
        keeps_struct = isinstance(new, Raw | Struct | Mapping) or not isinstance(new, Feature)
        return super().override(new) if keeps_struct else _Content(new, self.resolver)


@dataclass(frozen=True, repr=False)
class _Content(Wrapper):
    """Applies `feature` to the content of each file in a `FileStruct` column."""

    feature: Feature
    resolver: PathResolver = field(compare=False, metadata=_RESOLVER_METADATA)

    def __repr__(self) -> str:
        return repr(self.feature)

    @property
    def output_feature(self) -> Feature:
        return self.feature

    def decode(self, column: Column, context: Context) -> Column:
        return self.feature.decode(_file_contents(column, context, self.resolver), context)

    def override(self, new: Any) -> Feature:
        return replace(self, feature=self.feature.override(new))

    def encoded_images(self, column: Column) -> Iterator[Blobs]:
        return self.feature.encoded_images(_valid_values(column["bytes"])[0])


def with_resolver(feature: Feature, resolver: PathResolver) -> Feature:
    """Returns the feature with `resolver` set on every `FileStruct` in it."""
    match feature:
        case FileStruct():
            return replace(feature, resolver=resolver)
        case Sequence():
            return replace(feature, feature=with_resolver(feature.feature, resolver))
        case Struct():
            parts = {name: with_resolver(part, resolver) for name, part in feature.fields.items()}
            return replace(feature, fields=parts)
    return feature


def load_file_contents(
    feature: Feature, column: Column, context: Context, resolver: PathResolver
) -> Column:
    """Replaces each declared file in the column, at any depth, with the file's content."""
    match column, feature:
        case Nullable(), _:
            valid_context = context.subset(np.flatnonzero(column.valid))
            return Nullable(
                load_file_contents(feature, column.values, valid_context, resolver), column.valid
            )
        case Ragged(), Sequence():
            items = load_file_contents(
                feature.feature, column.values, context.items(column.offsets), resolver
            )
            return Ragged(items, column.offsets)
        case dict(), Struct():
            return {
                name: load_file_contents(feature[name], inner, context.field(name), resolver)
                for name, inner in column.items()
            }
        case dict(), _ if not isinstance(feature, Array):
            return _file_contents(column, context, resolver)
    return column


def _valid_values(column: Column) -> tuple[Blobs, Any]:
    """Returns the values that are not null, and a mask of their rows."""
    if isinstance(column, Nullable):
        return Blobs.of(column.values), column.valid
    return Blobs.of(column), np.ones(len(column), bool)


def _file_contents(column: dict[str, Column], context: Context, resolver: PathResolver) -> Blobs:
    """Returns each row's embedded bytes or, if it has none, the content of the file at its path."""
    embedded, has_bytes = _valid_values(column["bytes"])
    if has_bytes.all():
        return embedded
    linked_rows = np.flatnonzero(~has_bytes)
    stored_paths = columns.split(columns.take(column["path"], linked_rows))
    paths = [os.fsdecode(path or "") for path in stored_paths]
    linked_contents, was_read = resolver.read_files(paths, context.runtime)
    for i in np.flatnonzero(~was_read).tolist():
        row, path = int(linked_rows[i]), paths[i]
        if path:
            context.reject(row, f"it has no bytes, and {resolver.explain(path)}")
        else:
            context.reject(row, "it has neither bytes nor a path. Leave it out")
    # Bad rows point to an empty value at the end.
    positions = np.full(len(has_bytes), len(embedded) + len(linked_contents))
    positions[has_bytes] = np.arange(len(embedded))
    positions[linked_rows[was_read]] = len(embedded) + np.arange(len(linked_contents))
    return columns.take(columns.concat([embedded, linked_contents, Blobs.of([b""])]), positions)
