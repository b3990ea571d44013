"""Which keys of an Example a feature is stored under, and which features some keys call for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from stoker.columns import Column, Ragged, offsets_of
from stoker.errors import OptionError
from stoker.features.audio.stored import Waveform
from stoker.features.base import Feature, Raw
from stoker.features.custom import Custom
from stoker.features.labels import ClassLabel
from stoker.features.nested import Sequence, Struct, override_fields
from stoker.features.records.messages import Found, Key, check
from stoker.features.records.slots import Levels, Slot
from stoker.features.records.survey import Seen
from stoker.features.tensor import STRINGS, Tensor, dtype_name, feature_of_dtype
from stoker.features.text import Text
from stoker.features.values import Value
from stoker.features.video.stored import ChosenFrames

# Tells a feature list from a context feature of the same name.
LIST_PREFIX = "feature_lists/"

Part: TypeAlias = "Slot | Lists | Parts | Nothing"


@dataclass(frozen=True)
class Lists:
    inner: Part

    @property
    def keys(self) -> list[Key]:
        return self.inner.keys

    def column(self, found: Found, records: int) -> Column:
        return self.build(found, records)[0]

    def build(self, found: Found, records: int) -> tuple[Column, Levels]:
        column, levels = self.inner.build(found, records)
        return Ragged(column, offsets_of(levels[-1])), levels[:-1]


@dataclass(frozen=True)
class Parts:
    parts: Mapping[str, Part]

    @cached_property
    def keys(self) -> list[Key]:
        return [key for part in self.parts.values() for key in part.keys]

    def column(self, found: Found, records: int) -> Column:
        return self.build(found, records)[0]

    def build(self, found: Found, records: int) -> tuple[Column, Levels]:
        built = {name: part.build(found, records) for name, part in self.parts.items() if part.keys}
        first = next(iter(built), "")
        levels = built[first][1] if built else []
        for name, (_, others) in built.items():
            _check_alike(levels, others, f"{name!r} and {first!r} differ in length")
        count = int(levels[-1].sum()) if levels else records
        return {
            name: built[name][0] if name in built else part.column(found, count)
            for name, part in self.parts.items()
        }, levels


@dataclass(frozen=True)
class Nothing:
    """The layout of `Empty`."""

    @property
    def keys(self) -> list[Key]:
        return []

    def column(self, found: Found, records: int) -> Column:
        return np.empty((records, 0), bool)

    def build(self, found: Found, records: int) -> tuple[Column, Levels]:
        return self.column(found, records), []


@dataclass(frozen=True)
class Empty(Feature):
    """A dict with no entries, which as a column of columns would have no length."""

    def batch(self, column: Column) -> Any:
        return {}

    def rows(self, column: Column) -> list[Any]:
        return [{} for _ in range(len(column))]

    def override(self, new: Any) -> Feature:
        if isinstance(new, Mapping):
            override_fields({}, new)
        return self


def _check_alike(levels: Levels, others: Levels, reason: str) -> None:
    for depth, lengths in enumerate(levels):
        check(lengths != others[depth], lambda _: reason, levels[:depth])


def as_feature(spec: Any) -> Feature:
    """A feature from what may be written for one: a dict, a dtype, or a `Sequence` of those."""
    if isinstance(spec, Mapping):
        return Struct({name: as_feature(inner) for name, inner in spec.items()})
    if isinstance(spec, Struct):
        return replace(spec, fields={name: as_feature(one) for name, one in spec.fields.items()})
    if isinstance(spec, Sequence):
        return replace(spec, feature=as_feature(spec.feature))
    if isinstance(spec, Feature):
        return spec
    if isinstance(spec, type) and issubclass(spec, Feature):
        raise OptionError(f"Pass a feature, not its class: {spec.__name__}().")
    return feature_of_dtype(spec)


def as_stored(feature: Feature) -> Feature:
    """The same tree with each sequence of dicts as a dict of sequences, as an Example has it."""
    if isinstance(feature, Struct):
        fields = {name: as_stored(inner) for name, inner in feature.fields.items()}
        return replace(feature, fields=fields) if fields else Empty()
    if not isinstance(feature, Sequence):
        return feature
    inner = as_stored(feature.feature)
    if isinstance(inner, Struct) and not inner.records:
        lists = {name: replace(feature, feature=one) for name, one in inner.fields.items()}
        return as_stored(replace(inner, fields=lists))
    return replace(feature, feature=inner) if _has_keys(inner) else Empty()


def _has_keys(feature: Feature) -> bool:
    if isinstance(feature, Struct):
        return any(map(_has_keys, feature.fields.values()))
    return not isinstance(feature, Empty)


def layouts_of(features: Mapping[str, Feature]) -> dict[str, Part]:
    """The layout of each field. The features have been through `as_stored`."""
    layouts = {}
    for name, feature in features.items():
        if name.startswith(LIST_PREFIX) and name.removeprefix(LIST_PREFIX) in features:
            layouts[name] = _layout(feature, "feature_lists", name.removeprefix(LIST_PREFIX), ())
        else:
            group = "context" if LIST_PREFIX + name in features else "either"
            layouts[name] = _layout(feature, group, name, ())
    return layouts


def _layout(feature: Feature, group: str, name: str, lengths: tuple[int | None, ...]) -> Part:
    def slot(name: str, dtype: str, shape: Any = (), **options: Any) -> Slot:
        return Slot(group, name, dtype, tuple(shape), lengths, **options)

    match feature:
        case Empty():
            return Nothing()
        case Struct():
            fields = feature.fields.items()
            return Parts(
                {key: _layout(one, group, f"{name}/{key}", lengths) for key, one in fields}
            )
        case Sequence():
            length = feature.length if feature.layout == "list" else None
            return Lists(_layout(feature.feature, group, name, (*lengths, length)))
        case Waveform() | ChosenFrames() | Custom():
            return _layout(feature.stored, group, name, lengths)
        case Text():  # TFDS does not write down whether a text is optional.
            return slot(name, "bytes", optional=True)
        case ClassLabel():
            return slot(name, "int64")
        case Tensor(stores_shape=True):
            shape = slot(f"{name}/shape", "int32", [len(feature.shape)])
            return Parts({"shape": shape, "value": slot(f"{name}/value", "bytes")})
        case Tensor(encoding="bytes" | "zlib"):
            return slot(name, "bytes", optional=_takes_nulls(feature))
        case Value(dtype=None):
            raise OptionError(f"The feature of {name!r} needs a dtype, as in Value('int64').")
        case Value():
            dtype = dtype_name(feature.dtype).replace("bfloat16", "float32")
            return slot(
                name,
                "bytes" if dtype in STRINGS else dtype,
                feature.shape,
                optional=_takes_nulls(feature),
                default=getattr(feature, "default", None),
            )
    return slot(name, "bytes")


def _takes_nulls(feature: Value) -> bool:
    return getattr(feature, "optional", False) or feature.mask or feature.fill is not None


def infer_features(survey: list[tuple[Seen, bool]]) -> dict[str, Feature]:
    """The features that fit every record."""
    context = {seen.name for seen, _ in survey if seen.group == "context"}
    features: dict[str, Feature] = {}
    for seen, sometimes in survey:
        if seen.group == "context":
            features[seen.name] = _inferred(seen, sometimes)
        else:
            name = LIST_PREFIX + seen.name if seen.name in context else seen.name
            features[name] = Sequence(_inferred(seen, False))
    return features


def _inferred(seen: Seen, optional: bool) -> Feature:
    one = Raw() if seen.kind == "bytes" else Value(seen.kind)
    if seen.width == 1:
        return Tensor(seen.kind, optional=True) if optional else one
    if seen.width is None or seen.kind == "bytes" or optional:
        return Sequence(one)
    return Value(seen.kind, (seen.width,))
