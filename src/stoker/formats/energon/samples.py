"""The three ways in which `dataset.yaml` builds a sample's fields from its parts (tar members)."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Blobs, Column, Nullable
from stoker.features import base as features
from stoker.features.bad_rows import is_sample_error, try_each
from stoker.features.base import Context, Feature, Raw
from stoker.features.extensions import Decoders
from stoker.features.text import Name
from stoker.features.values import Exact
from stoker.formats.base import Reading
from stoker.formats.tar import KEY

_PART_AND_PATH = re.compile(r"([^\[\]]+)((?:\[[^\[\]]+\])*)")
_MISSING = object()


class SampleBuilder(ABC):
    """Builds the fields of samples from their parts."""

    features: dict[str, Feature]

    @abstractmethod
    def needs(self, fields: Sequence[str], part: str) -> bool:
        """Whether `part` must be read to build `fields`."""

    @abstractmethod
    def build(self, parts: Parts, fields: Sequence[str]) -> dict[str, Column]:
        """Returns a column for each of `fields`."""


class Parts:
    """The parts of a batch of samples. Each part is decoded on demand, at most once."""

    def __init__(self, stored: dict[str, Column], decoders: Decoders, reading: Reading) -> None:
        self.stored, self.reading, self.count = stored, reading, len(stored[KEY])
        self._decoders = decoders
        self._decoded: dict[str, list[Any]] = {}

    def encoded(self, part: str) -> Nullable:
        column = self.stored.get(part, Nullable(Blobs.of([]), np.zeros(self.count, bool)))
        return (
            column if isinstance(column, Nullable) else Nullable(column, np.ones(self.count, bool))
        )

    def decoded(self, part: str) -> list[Any]:
        """Returns each sample's decoded value, or `_MISSING` if the sample lacks the part."""
        if part not in self._decoded:
            context = Context(
                lambda index, reason: self.reading.reject(index, reason, part),
                lambda: np.zeros(self.count, np.uint64),
                runtime=self.reading.runtime,
            )
            feature = Name() if part == KEY else self._decoders.feature(part)
            column = self.encoded(part)
            with self.reading.runtime.timed("decode"):
                values = features.to_rows(feature, features.decode(feature, column, context))
            pairs = zip(values, column.valid.tolist(), strict=True)
            self._decoded[part] = [value if valid else _MISSING for value, valid in pairs]
        return self._decoded[part]


class Crude(SampleBuilder):
    """Makes each part a field, like Energon's `CrudeWebdataset`."""

    def __init__(self, parts: Sequence[str], decoders: Decoders) -> None:
        self.features = {part: decoders.feature(part) for part in parts}

    def needs(self, fields: Sequence[str], part: str) -> bool:
        return part in fields

    def build(self, parts: Parts, fields: Sequence[str]) -> dict[str, Column]:
        return {name: parts.stored[name] for name in fields}


class FieldMap(SampleBuilder):
    """Builds fields from expressions such as "png,jpg" or "json[label]".

    The first alternative that exists in a sample is used.
    """

    def __init__(self, expressions: Mapping[str, str], decoders: Decoders) -> None:
        self._expressions = dict(expressions)
        self._alternatives = {
            name: [_parse_expression(alternative) for alternative in text.split(",")]
            for name, text in expressions.items()
        }
        # A field stays encoded if its alternatives are entire parts with the same feature, so that
        # `decode` can override it.
        self._encoded_features: dict[str, Feature] = {}
        for name, alternatives in self._alternatives.items():
            part_features = [
                decoders.feature(part) for part, path in alternatives if not path and part != KEY
            ]
            if len(part_features) == len(alternatives) and part_features.count(
                part_features[0]
            ) == len(part_features):
                self._encoded_features[name] = part_features[0]
        self.features = {name: self._encoded_features.get(name, Raw()) for name in expressions}

    def needs(self, fields: Sequence[str], part: str) -> bool:
        return any(part == used for name in fields for used, _ in self._alternatives[name])

    def build(self, parts: Parts, fields: Sequence[str]) -> dict[str, Column]:
        return {
            name: self._encoded_column(parts, name)
            if name in self._encoded_features
            else self._decoded_column(parts, name)
            for name in fields
        }

    def _encoded_column(self, parts: Parts, name: str) -> Blobs:
        data = np.empty(0, np.uint8)
        starts, lengths = np.zeros(parts.count, np.int64), np.full(parts.count, -1)
        for part, _ in reversed(self._alternatives[name]):
            column = parts.encoded(part)
            if len(column.values):  # All parts lie in one buffer.
                data = column.values.data
                starts[column.valid] = column.values.starts
                lengths[column.valid] = column.values.lengths
        for index in np.flatnonzero(lengths < 0).tolist():
            self._reject(parts, index, name)
        return Blobs(data, starts, lengths.clip(0))

    def _decoded_column(self, parts: Parts, name: str) -> list[Any]:
        values = [_MISSING] * parts.count
        for part, path in self._alternatives[name]:
            pairs = zip(values, parts.decoded(part), strict=True)
            values = [_lookup(new, path) if old is _MISSING else old for old, new in pairs]
        for index in (index for index, value in enumerate(values) if value is _MISSING):
            self._reject(parts, index, name)
        return values

    def _reject(self, parts: Parts, index: int, name: str) -> None:
        reason = f"it has no {self._expressions[name]!r}. Correct the field_map, or exclude it"
        parts.reading.reject(index, reason, name)


def _parse_expression(alternative: str) -> tuple[str, list[str]]:
    """Splits an expression such as `json[a][0]` into its part and the path within it."""
    match = _PART_AND_PATH.fullmatch(alternative)
    if match is None or not match[2]:
        return alternative.lower(), []
    return match[1].lower(), match[2][1:-1].split("][")


def _lookup(value: Any, path: list[str]) -> Any:
    """Follows a path of keys and list indices, or returns `_MISSING` if it does not exist."""
    try:
        for step in path:
            if not isinstance(value, dict | list):
                return _MISSING
            value = value[step] if isinstance(value, dict) else value[int(step)]
    except (LookupError, ValueError):
        return _MISSING
    return value


@dataclass(frozen=True)
class Script:
    """A function in one of the dataset's Python files. It pickles as its source."""

    source: bytes
    path: str
    name: str

    def load(self) -> Any:
        return _run(self.source, self.path).get(self.name)

    def __call__(self, argument: Any) -> Any:
        return self.load()(argument)


@lru_cache(maxsize=1024)
def _run(source: bytes, path: str) -> dict[str, Any]:
    """Runs a Python file once, and returns its global names."""
    namespace: dict[str, Any] = {}
    exec(compile(source, path, "exec", dont_inherit=True), namespace)
    return namespace


class _CaseInsensitiveDict(dict[str, Any]):
    """A dict with lower-case keys, in which a script can look up a part in any case."""

    def __missing__(self, key: str) -> Any:
        if key.lower() not in self:
            raise KeyError(key)
        return self[key.lower()]


class Scripted(SampleBuilder):
    """Builds the fields by calling the dataset's `sample_loader` on the decoded parts."""

    def __init__(
        self, loader: Script, part_filter: Callable[[str], bool], defaults: Mapping[str, Any]
    ) -> None:
        self._loader, self._filter, self._defaults = loader, part_filter, dict(defaults)
        self.features = dict.fromkeys(defaults, Exact())

    def needs(self, fields: Sequence[str], part: str) -> bool:
        return bool(fields) and bool(self._filter(part) or self._filter(part.upper()))

    def samples(self, parts: Parts) -> list[dict[str, Any]]:
        decoded = {part: parts.decoded(part) for part in parts.stored}

        def load(row: dict[str, Any]) -> dict[str, Any]:
            present = ((part, value) for part, value in row.items() if value is not _MISSING)
            return dict(self._loader(_CaseInsensitiveDict(present)))

        def on_error(index: int, error: Exception) -> str | None:
            return f"{self._loader.path} raised {error!r}" if is_sample_error(error) else None

        with parts.reading.runtime.timed("function"):
            samples, reasons = try_each(load, columns.split(decoded), on_error)
        for index, reason in reasons.items():
            parts.reading.reject(index, reason)
        return [sample or {} for sample in samples]

    def build(self, parts: Parts, fields: Sequence[str]) -> dict[str, Column]:
        samples = self.samples(parts) if fields else []
        for index, sample in enumerate(samples):
            for name in sample.keys() - self.features.keys() - {KEY}:
                parts.reading.reject(
                    index, f"{self._loader.path} returned the unexpected field {name!r}"
                )
        return {
            name: [sample.get(name, self._defaults[name]) for sample in samples] for name in fields
        }
