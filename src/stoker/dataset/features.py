"""`stoker.Features`."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from stoker.dataset.node import Node
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.ops.views import Rename
from stoker.errors import FieldError, OptionError, SourceNotFoundError, unknown_message
from stoker.features.base import Feature
from stoker.features.nested import override_fields
from stoker.features.records.example import Part, as_feature, as_stored, layouts_of
from stoker.features.records.single import decode_record
from stoker.storage.locate import locate


class _Origin(NamedTuple):
    """A field as its source has it, which renaming and overriding hide."""

    key: str
    stored: Feature
    chosen: Feature


class Features(Mapping[str, Feature]):
    """Each field's feature. It equals a dict of the same, and can decode a `tf.train.Example`.

    When it is written by hand, a dict stands for a `Struct` and a dtype for a `Value`.
    """

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = {name: as_feature(spec) for name, spec in fields.items()}
        self._origins: dict[str, _Origin] = getattr(fields, "_origins", {})

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        *,
        stack_steps: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Features:
        """Reads a `features.json` of TFDS, or the folder that holds it, with its class names."""
        from stoker.formats.tfds.schema import read_features

        folder, name = os.path.split(path := os.fspath(source))
        if not name.endswith(".json"):
            folder, name = path, "features.json"
        files = locate([os.path.join(folder, name)], storage_options)
        if not path.startswith("http"):  # A web server cannot be listed for files of names.
            with suppress(SourceNotFoundError):
                labels = os.path.join(glob.escape(folder), "*.labels.txt")
                files = locate([os.path.join(folder, name), labels], storage_options)
        return cls(read_features(files, name, stack_steps))

    def __getitem__(self, name: str) -> Feature:
        if name not in self._fields:
            raise FieldError(unknown_message("field", name, self._fields))
        return self._fields[name]

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __or__(self, other: Mapping[str, Any]) -> Features:
        return Features({**self, **other})

    def __repr__(self) -> str:
        return f"Features({self._fields!r})"

    def decode_example(
        self, serialized: bytes | Mapping[str, Any], decoders: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """One record as NumPy values, from its bytes or from the nested dict they parse to.

        `decoders` overrides how fields decode, as in `Dataset.decode`.
        """
        if not isinstance(decoders, Mapping | None):
            raise OptionError("decoders is a dict from the names of fields to their overrides.")
        layouts, features = self._plan
        return decode_record(serialized, layouts, override_fields(features, decoders or {}))

    @cached_property
    def _plan(self) -> tuple[dict[str, Part], dict[str, Feature]]:
        origins = {
            name: self._origins.get(name) or _Origin(name, feature, feature)
            for name, feature in self._fields.items()
        }
        layouts = layouts_of({origin.key: as_stored(origin.stored) for origin in origins.values()})
        return layouts, {name: as_stored(origin.chosen) for name, origin in origins.items()}


def features_of(node: Node, fields: Mapping[str, Feature]) -> Features:
    features = Features({})
    features._fields, features._origins = dict(fields), _origins(node)
    return features


def _origins(node: Node) -> dict[str, _Origin]:
    if isinstance(node, Leaf):
        stored = node.source.features
        return {name: _Origin(name, stored[name], one) for name, one in node.features.items()}
    found = {name: one for child in node.children[::-1] for name, one in _origins(child).items()}
    if isinstance(node, Rename):
        return node.renamed(found)
    return {name: found[name] for name in node.features if name in found}
