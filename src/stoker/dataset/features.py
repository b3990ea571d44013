"""`stoker.Features`: the mapping from a dataset's field names to their features."""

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
    """How a field is stored in its source, which `decode_example` needs to parse a record."""

    key: str  # Its name before any renaming.
    stored: Feature  # The source's feature.
    decoded: Feature  # The feature after `Dataset.decode`.


class Features(Mapping[str, Feature]):
    """A read-only mapping from field names to features, as `Dataset.features` returns it.

    It compares equal to a dict with the same items, and `features | {...}` adds or replaces
    fields. It can also decode single `tf.train.Example` records.

    Args:
        fields: The feature of each field. A dict is shorthand for a `Struct`, and a dtype for a
            `Value`.

    Raises:
        ValueError: If a value is not a feature, a dict or a dtype.

    Example:
        >>> features = stoker.Features({"label": stoker.ClassLabel(["cat", "dog"])})
        >>> features["label"].names
        ('cat', 'dog')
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
        """Reads the `features.json` of a TensorFlow Datasets (TFDS) folder, with its class names.

        Args:
            source: The path or URL of the JSON file, or of the folder that contains it.
            stack_steps: Whether a nested dataset, such as an episode's steps, decodes to one dict
                of stacked arrays instead of a list of dicts.
            storage_options: The credentials and settings for a URL, as in `stoker.open`.

        Returns:
            The features that the file describes.

        Raises:
            StorageError: If the file is missing or cannot be read.
            DataError: If it is not a valid description of features.

        Example:
            >>> import json, pathlib
            >>> title = {"pythonClassName": "Text", "text": {}}
            >>> content = {"features": {"title": title}}
            >>> fields = {"pythonClassName": "FeaturesDict", "featuresDict": content}
            >>> _ = pathlib.Path("features.json").write_text(json.dumps(fields))
            >>> stoker.Features.load("features.json")
            Features({'title': Text()})
        """
        from stoker.formats.tfds.schema import read_features

        folder, name = os.path.split(path := os.fspath(source))
        if not name.endswith(".json"):
            folder, name = path, "features.json"
        files = locate([os.path.join(folder, name)], storage_options)
        if not path.startswith("http"):  # A web server cannot be searched for label files.
            with suppress(SourceNotFoundError):
                label_pattern = os.path.join(glob.escape(folder), "*.labels.txt")
                files = locate([os.path.join(folder, name), label_pattern], storage_options)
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
        """Decodes one `tf.train.Example` record.

        Args:
            serialized: The record's bytes, or the nested dict of stored values that they parse to.
            decoders: Overrides for how some fields are decoded, as in `Dataset.decode`.

        Returns:
            A dict with the NumPy value of each field.

        Raises:
            DataError: If the record is damaged or does not match the features.
            KeyError: If `decoders` names an unknown field.

        Example:
            >>> stoker.Features({"title": stoker.Text()}).decode_example({"title": b"Dune"})
            {'title': 'Dune'}
        """
        if not isinstance(decoders, Mapping | None):
            raise OptionError("decoders is a dict from the names of fields to their overrides.")
        layouts, features = self._layouts_and_features
        return decode_record(serialized, layouts, override_fields(features, decoders or {}))

    @cached_property
    def _layouts_and_features(self) -> tuple[dict[str, Part], dict[str, Feature]]:
        """How each field is stored in a record, and the feature that decodes it."""
        origins = {
            name: self._origins.get(name) or _Origin(name, feature, feature)
            for name, feature in self._fields.items()
        }
        layouts = layouts_of({origin.key: as_stored(origin.stored) for origin in origins.values()})
        return layouts, {name: as_stored(origin.decoded) for name, origin in origins.items()}


def features_of(node: Node, fields: Mapping[str, Feature]) -> Features:
    """Returns the `Features` of a node, which remember how the source stores each field."""
    features = Features({})
    features._fields, features._origins = dict(fields), _origins(node)
    return features


def _origins(node: Node) -> dict[str, _Origin]:
    """Traces each field to its source. If several children have a field, the first is used."""
    if isinstance(node, Leaf):
        stored = node.source.features
        return {
            name: _Origin(name, stored[name], feature) for name, feature in node.features.items()
        }
    inherited = {
        name: origin for child in node.children[::-1] for name, origin in _origins(child).items()
    }
    if isinstance(node, Rename):
        return node.renamed(inherited)
    return {name: inherited[name] for name in node.features if name in inherited}
