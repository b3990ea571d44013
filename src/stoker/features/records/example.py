"""Maps features to the keys of a `tf.train.Example`, and infers features from the keys."""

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
from stoker.features.records.messages import Key, ParsedBatch, check
from stoker.features.records.slots import Levels, Slot
from stoker.features.records.survey import KeyStats
from stoker.features.tensor import STRINGS, Tensor, dtype_name, feature_of_dtype
from stoker.features.text import Text
from stoker.features.values import Value
from stoker.features.video.stored import ChosenFrames

# Distinguishes a feature list from a context feature of the same name.
LIST_PREFIX = "feature_lists/"

Part: TypeAlias = "Slot | ListLayout | StructLayout | EmptyLayout"


@dataclass(frozen=True)
class ListLayout:
    """The layout of a `Sequence`, which wraps its inner column in one level of lists."""

    inner: Part

    @property
    def keys(self) -> list[Key]:
        return self.inner.keys

    def column(self, parsed: ParsedBatch, record_count: int) -> Column:
        return self.build(parsed, record_count)[0]

    def build(self, parsed: ParsedBatch, record_count: int) -> tuple[Column, Levels]:
        column, levels = self.inner.build(parsed, record_count)
        return Ragged(column, offsets_of(levels[-1])), levels[:-1]


@dataclass(frozen=True)
class StructLayout:
    """The layout of a `Struct`. Inside a sequence, all its fields must have equal lengths."""

    parts: Mapping[str, Part]

    @cached_property
    def keys(self) -> list[Key]:
        return [key for part in self.parts.values() for key in part.keys]

    def column(self, parsed: ParsedBatch, record_count: int) -> Column:
        return self.build(parsed, record_count)[0]

    def build(self, parsed: ParsedBatch, record_count: int) -> tuple[Column, Levels]:
        built = {
            name: part.build(parsed, record_count) for name, part in self.parts.items() if part.keys
        }
        first_name = next(iter(built), "")
        levels = built[first_name][1] if built else []
        for name, (_, other_levels) in built.items():
            _check_same_lengths(
                levels, other_levels, f"{name!r} and {first_name!r} differ in length"
            )
        count = int(levels[-1].sum()) if levels else record_count
        return {
            name: built[name][0] if name in built else part.column(parsed, count)
            for name, part in self.parts.items()
        }, levels


@dataclass(frozen=True)
class EmptyLayout:
    """The layout of `Empty`."""

    @property
    def keys(self) -> list[Key]:
        return []

    def column(self, parsed: ParsedBatch, record_count: int) -> Column:
        return np.empty((record_count, 0), bool)

    def build(self, parsed: ParsedBatch, record_count: int) -> tuple[Column, Levels]:
        return self.column(parsed, record_count), []


@dataclass(frozen=True)
class Empty(Feature):
    """An empty dict. It needs its own feature, because a dict of no columns has no length."""

    def batch(self, column: Column) -> Any:
        return {}

    def rows(self, column: Column) -> list[Any]:
        return [{} for _ in range(len(column))]

    def override(self, new: Any) -> Feature:
        if isinstance(new, Mapping):
            override_fields({}, new)
        return self


def _check_same_lengths(levels: Levels, other_levels: Levels, reason: str) -> None:
    for depth, lengths in enumerate(levels):
        check(lengths != other_levels[depth], lambda _: reason, levels[:depth])


def as_feature(spec: Any) -> Feature:
    """Converts a schema entry to a feature. It may be a dict, a dtype, or a `Sequence` of those."""
    if isinstance(spec, Mapping):
        return Struct({name: as_feature(inner) for name, inner in spec.items()})
    if isinstance(spec, Struct):
        return replace(spec, fields={name: as_feature(item) for name, item in spec.fields.items()})
    if isinstance(spec, Sequence):
        return replace(spec, feature=as_feature(spec.feature))
    if isinstance(spec, Feature):
        return spec
    if isinstance(spec, type) and issubclass(spec, Feature):
        raise OptionError(f"Pass a feature, not its class: {spec.__name__}().")
    return feature_of_dtype(spec)


def as_stored(feature: Feature) -> Feature:
    """Rewrites each sequence of dicts as a dict of sequences, which is how Examples store it."""
    if isinstance(feature, Struct):
        fields = {name: as_stored(inner) for name, inner in feature.fields.items()}
        return replace(feature, fields=fields) if fields else Empty()
    if not isinstance(feature, Sequence):
        return feature
    inner = as_stored(feature.feature)
    if isinstance(inner, Struct) and not inner.records:
        lists = {name: replace(feature, feature=item) for name, item in inner.fields.items()}
        return as_stored(replace(inner, fields=lists))
    return replace(feature, feature=inner) if _has_keys(inner) else Empty()


def _has_keys(feature: Feature) -> bool:
    if isinstance(feature, Struct):
        return any(map(_has_keys, feature.fields.values()))
    return not isinstance(feature, Empty)


def layouts_of(features: Mapping[str, Feature]) -> dict[str, Part]:
    """Returns the layout of each field. The features must come from `as_stored`."""
    layouts = {}
    for name, feature in features.items():
        if name.startswith(LIST_PREFIX) and name.removeprefix(LIST_PREFIX) in features:
            layouts[name] = _layout(feature, "feature_lists", name.removeprefix(LIST_PREFIX), ())
        else:
            group = "context" if LIST_PREFIX + name in features else "either"
            layouts[name] = _layout(feature, group, name, ())
    return layouts


def _layout(feature: Feature, group: str, name: str, lengths: tuple[int | None, ...]) -> Part:
    """Builds a feature's layout. `lengths` has the fixed length, if any, of each outer list."""

    def slot(name: str, dtype: str, shape: Any = (), **options: Any) -> Slot:
        return Slot(group, name, dtype, tuple(shape), lengths, **options)

    match feature:
        case Empty():
            return EmptyLayout()
        case Struct():
            fields = feature.fields.items()
            return StructLayout(
                {key: _layout(item, group, f"{name}/{key}", lengths) for key, item in fields}
            )
        case Sequence():
            length = feature.length if feature.layout == "list" else None
            return ListLayout(_layout(feature.feature, group, name, (*lengths, length)))
        case Waveform() | ChosenFrames() | Custom():
            return _layout(feature.stored, group, name, lengths)
        case Text():  # TFDS does not record whether a text feature is optional.
            return slot(name, "bytes", optional=True)
        case ClassLabel():
            return slot(name, "int64")
        case Tensor(stores_shape=True):
            shape = slot(f"{name}/shape", "int32", [len(feature.shape)])
            return StructLayout({"shape": shape, "value": slot(f"{name}/value", "bytes")})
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


def infer_features(survey: list[tuple[KeyStats, bool]]) -> dict[str, Feature]:
    """Returns features that fit every record in a survey."""
    context = {stats.name for stats, _ in survey if stats.group == "context"}
    features: dict[str, Feature] = {}
    for stats, optional in survey:
        if stats.group == "context":
            features[stats.name] = _inferred(stats, optional)
        else:
            name = LIST_PREFIX + stats.name if stats.name in context else stats.name
            features[name] = Sequence(_inferred(stats, False))
    return features


def _inferred(stats: KeyStats, optional: bool) -> Feature:
    item = Raw() if stats.kind == "bytes" else Value(stats.kind)
    if stats.width == 1:
        return Tensor(stats.kind, optional=True) if optional else item
    if stats.width is None or stats.kind == "bytes" or optional:
        return Sequence(item)
    return Value(stats.kind, (stats.width,))
