"""Files inside tables. Hugging Face stores each as a struct of `bytes` and `path`."""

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
from stoker.storage.locate import collect
from stoker.storage.references import ANYWHERE, Home


@dataclass(frozen=True)
class FileStruct(Struct):
    """A file that nothing declares the kind of. A feature such as `Image` decodes its content."""

    home: Home = field(default=ANYWHERE, kw_only=True, compare=False, repr=False)

    def override(self, new: Any) -> Feature:
        plain = isinstance(new, Raw | Struct | Mapping) or not isinstance(new, Feature)
        return super().override(new) if plain else _Content(new, self.home)


@dataclass(frozen=True, repr=False)
class _Content(Wrapper):
    feature: Feature
    home: Home = field(compare=False)

    def __repr__(self) -> str:
        return repr(self.feature)

    @property
    def output_feature(self) -> Feature:
        return self.feature

    def decode(self, column: Column, context: Context) -> Column:
        return self.feature.decode(_contents(column, context, self.home), context)

    def override(self, new: Any) -> Feature:
        return replace(self, feature=self.feature.override(new))

    def pictures(self, column: Column) -> Iterator[Blobs]:
        return self.feature.pictures(_present(column["bytes"])[0])


def at_home(feature: Feature, home: Home) -> Feature:
    """The feature, with each undeclared file in it told where its table lies."""
    match feature:
        case FileStruct():
            return replace(feature, home=home)
        case Sequence():
            return replace(feature, feature=at_home(feature.feature, home))
        case Struct():
            parts = {name: at_home(part, home) for name, part in feature.fields.items()}
            return replace(feature, fields=parts)
    return feature


def unwrap(feature: Feature, column: Column, context: Context, home: Home) -> Column:
    """The column with each declared file, at any depth, replaced by its content."""
    match column, feature:
        case Nullable(), _:
            present = context.subset(np.flatnonzero(column.valid))
            return Nullable(unwrap(feature, column.values, present, home), column.valid)
        case Ragged(), Sequence():
            items = unwrap(feature.feature, column.values, context.items(column.offsets), home)
            return Ragged(items, column.offsets)
        case dict(), Struct():
            return {
                name: unwrap(feature[name], inner, context.field(name), home)
                for name, inner in column.items()
            }
        case dict(), _ if not isinstance(feature, Array):
            return _contents(column, context, home)
    return column


def _present(column: Column) -> tuple[Blobs, Any]:
    if isinstance(column, Nullable):
        return Blobs.of(column.values), column.valid
    return Blobs.of(column), np.ones(len(column), bool)


def _contents(column: dict[str, Column], context: Context, home: Home) -> Blobs:
    """The stored bytes or, where there are none, those of the file at the stored path."""
    embedded, has_bytes = _present(column["bytes"])
    if has_bytes.all():
        return embedded
    places = np.flatnonzero(~has_bytes)
    paths = columns.split(columns.take(column["path"], places))
    found = {}
    for place, path in zip(places.tolist(), paths, strict=True):
        if not path:
            context.reject(place, "it has neither bytes nor a path. Leave it out")
        elif entry := home.find(os.fsdecode(path)):
            found[place] = entry
        else:
            context.reject(place, f"it has no bytes, and {home.explain(os.fsdecode(path))}")
    files = collect(home.store, found.values(), "")
    linked = files.read_whole(np.arange(len(files)), context.runtime)
    order = np.full(len(has_bytes), len(embedded) + len(linked))
    order[has_bytes] = np.arange(len(embedded))
    order[list(found)] = len(embedded) + np.arange(len(linked))
    return columns.take(columns.concat([embedded, linked, Blobs.of([b""])]), order)
