"""Files inside tables. Hugging Face stores each as a struct of `bytes` and `path`."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Blobs, Column, Nullable, Ragged
from stoker.features.base import Context, Feature, Kind, Raw
from stoker.features.nested import Sequence, Struct
from stoker.storage.files import Files
from stoker.storage.local import LOCAL
from stoker.storage.locate import collect
from stoker.storage.remote.store import RemoteStore


@dataclass(frozen=True)
class FileStruct(Struct):
    """A file that nothing declares the kind of. A feature such as `Image` decodes its content."""

    home: Files | None = field(default=None, kw_only=True, compare=False, repr=False)

    def override(self, new: Any) -> Feature:
        plain = isinstance(new, Raw | Struct | Mapping) or not isinstance(new, Feature)
        return super().override(new) if plain else _Content(new, self.home)


@dataclass(frozen=True, repr=False)
class _Content(Feature):
    feature: Feature
    home: Files | None = field(compare=False)

    def __repr__(self) -> str:
        return repr(self.feature)

    @property
    def kind(self) -> Kind:
        return self.feature.kind

    def decode(self, column: Column, context: Context) -> Column:
        return self.feature.decode(_contents(column, context, self.home), context)

    def batch(self, column: Column) -> Any:
        return self.feature.batch(column)

    def rows(self, column: Column) -> list[Any]:
        return self.feature.rows(column)

    def batch_with_nulls(self, column: Nullable) -> Any:
        return self.feature.batch_with_nulls(column)

    def child(self, name: str) -> Feature:
        return self.feature.child(name)

    def override(self, new: Any) -> Feature:
        return replace(self, feature=self.feature.override(new))

    def pictures(self, column: Column) -> Iterator[Blobs]:
        return self.feature.pictures(_present(column["bytes"])[0])


def at_home(feature: Feature, home: Files) -> Feature:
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


def no_keys() -> Any:
    """The keys of a context in which nothing is random."""
    raise AssertionError("stored features draw no random numbers")


def unwrap(feature: Feature, column: Column, context: Context, home: Files | None) -> Column:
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
        case dict(), _:
            return _contents(column, context, home)
    return column


def _present(column: Column) -> tuple[Blobs, Any]:
    if isinstance(column, Nullable):
        return Blobs.of(column.values), column.valid
    return Blobs.of(column), np.ones(len(column), bool)


def _contents(column: dict[str, Column], context: Context, home: Files | None) -> Blobs:
    """The stored bytes or, where there are none, those of the file at the stored path."""
    embedded, has_bytes = _present(column["bytes"])
    if has_bytes.all():
        return embedded
    places = np.flatnonzero(~has_bytes)
    paths = columns.split(columns.take(column["path"], places))
    found = {}
    for place, path in zip(places.tolist(), paths, strict=True):
        if entry := path and _find(os.fsdecode(path), home):
            found[place] = entry
        else:
            what = f"no file is at its path {os.fsdecode(path)!r}" if path else "no path"
            context.reject(place, f"it has no bytes, and {what}. Restore the file, or embed it")
    store = home.store if home is not None and home.store.remote else LOCAL
    files = collect(store, found.values(), "")
    linked = files.read_whole(np.arange(len(files)), context.runtime)
    order = np.full(len(has_bytes), len(embedded) + len(linked))
    order[has_bytes] = np.arange(len(embedded))
    order[list(found)] = len(embedded) + np.arange(len(linked))
    return columns.take(columns.concat([embedded, linked, Blobs.of([b""])]), order)


def _find(path: str, home: Files | None) -> tuple[str, int, int] | None:
    """Path, size and stamp. A table may name no other host, and a remote one no local file."""
    if home is not None and home.store.remote:
        path = path.removeprefix(home.root)
        if "://" in path or path.startswith("/") or ".." in path.split("/"):
            return None
        return home.store.find(home.root + path) if isinstance(home.store, RemoteStore) else None
    roots = [""] if home is None else [home.root, os.path.dirname(home.root[:-1]), ""]
    for root in roots:
        full = os.path.abspath(os.path.join(root, path.removeprefix("file://")))
        try:
            status = os.stat(full)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            continue
        if stat.S_ISREG(status.st_mode):
            return full, status.st_size, status.st_mtime_ns
    return None
