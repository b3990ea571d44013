"""Columns that hold files. Hugging Face stores each file as a struct of `bytes` and `path`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from stoker.columns import Blobs, Column
from stoker.features.base import Context, Feature, Raw
from stoker.features.nested import Sequence, Struct
from stoker.features.wrapper import Wrapper
from stoker.storage.files import Store
from stoker.storage.local import LOCAL
from stoker.storage.references import PathResolver


@dataclass(frozen=True)
class Home:
    """Where the paths of a table lead, as `Dataset.config()` prints it. "" allows any path."""

    store: Store = LOCAL
    roots: tuple[str, ...] = ("",)

    @classmethod
    def of(cls, resolver: PathResolver) -> Home:
        roots = (*resolver.first, *resolver.last[:1])
        is_local = not roots or roots[0].startswith("/") or resolver.remote_store is None
        if is_local:
            return cls(LOCAL, tuple(root for root in roots if root.startswith("/")))
        return cls(resolver.remote_store or LOCAL, roots)


@dataclass(frozen=True)
class FileStruct(Struct):
    """A `{bytes, path}` struct whose media type the table does not declare.

    It is read as a plain struct. If a feature such as `Image` overrides it, that feature decodes
    the file's content.
    """

    home: Home = field(default=Home(), kw_only=True, compare=False, repr=False)

    def override(self, new: Any) -> Feature:
        keeps_struct = isinstance(new, Raw | Struct | Mapping) or not isinstance(new, Feature)
        return super().override(new) if keeps_struct else _Content(new, self.home)


@dataclass(frozen=True, repr=False)
class _Content(Wrapper):
    """Applies `feature` to a `FileStruct` column, for which the leaf then reads the files."""

    feature: Feature
    home: Home = field(compare=False)

    def __repr__(self) -> str:
        return repr(self.feature)

    @property
    def output_feature(self) -> Feature:
        return self.feature

    def decode(self, column: Column, context: Context) -> Column:
        return self.feature.decode(column, context)

    def override(self, new: Any) -> Feature:
        return replace(self, feature=self.feature.override(new))

    def encoded_images(self, column: Column) -> Iterator[Blobs]:
        return self.feature.encoded_images(column)


def with_resolver(feature: Feature, resolver: PathResolver) -> Feature:
    """Returns the feature with the resolver's folders noted in every `FileStruct` in it."""
    match feature:
        case FileStruct():
            return replace(feature, home=Home.of(resolver))
        case Sequence():
            return replace(feature, feature=with_resolver(feature.feature, resolver))
        case Struct():
            parts = {name: with_resolver(part, resolver) for name, part in feature.fields.items()}
            return replace(feature, fields=parts)
    return feature
