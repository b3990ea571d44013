"""The `files=` option: fields for the files whose paths are made from the other fields."""

from __future__ import annotations

import os
import re
import string
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stoker import columns
from stoker.columns import Blobs, Column, Ints, Nullable, Ragged
from stoker.errors import FieldError, OptionError, unknown_message
from stoker.features import nested
from stoker.features.base import Context, Feature, Raw, decode
from stoker.features.extensions import Decoders
from stoker.features.text import Integer, Name, Text
from stoker.features.values import Value
from stoker.formats.base import Reading, Source
from stoker.formats.wrapping import SourceWrapper
from stoker.runtime import INLINE

_ZERO_PADDED = re.compile(r"(?:0(\d{1,2}))?d?")
_NUMBER_SPEC = re.compile(r"[bdoxXeEfFgG%]$|^0\d+$")
# If a template does not end in a suffix, the paths of this many rows are searched for one.
_SAMPLED_ROWS = 64


class _Slot(NamedTuple):
    """A placeholder, with the literal text before it."""

    before: bytes
    field: str
    entries: tuple[str, ...]  # These lead to the value, if the field holds dicts.
    spec: str


@dataclass(frozen=True)
class Template:
    """Text such as `images/{id:06d}.jpg`. Placeholders name fields, and are never evaluated."""

    slots: tuple[_Slot, ...]
    end: bytes

    @classmethod
    def parse(cls, text: Any, features: Mapping[str, Feature]) -> Template:
        if not isinstance(text, str | os.PathLike):
            raise OptionError(f'files= takes templates such as "images/{{id}}.jpg", not {text!r}.')
        try:
            parts = list(string.Formatter().parse(text := os.path.expanduser(os.fsdecode(text))))
        except ValueError as error:
            raise OptionError(f"The template {text!r} is not valid: {error}.") from None
        slots, literal = [], b""
        for before, name, spec, conversion in parts:
            literal += os.fsencode(before)
            if name is not None:
                if conversion or "{" in (spec := spec or "") or not _is_spec(spec):
                    raise OptionError(
                        f"In the template {text!r}, a placeholder is a field's name and perhaps a "
                        "format, as in {id} or {id:06d}."
                    )
                slots.append(_Slot(literal, *_field_and_entries(name, features), spec))
                literal = b""
        if not slots:
            raise OptionError(f"The template {text!r} names no field. Write one as in {{id}}.")
        return cls(tuple(slots), literal)

    @property
    def folder(self) -> str:
        """The folder that the literal start of the template names, or an empty string."""
        start = os.fsdecode(self.slots[0].before)
        return start[: start.rfind("/") + 1]


def _is_spec(spec: str) -> bool:
    for value in (0, 0.0, ""):
        try:
            return not re.search(r"\d{4}", spec) and format(value, spec) is not None
        except ValueError:
            continue
    return False


def _field_and_entries(name: str, features: Mapping[str, Feature]) -> tuple[str, tuple[str, ...]]:
    """Splits a placeholder into a field and the entries of its dicts. Names may hold dots."""
    field, *entries = [name] if name in features else name.split(".")
    if field not in features or (entries and _leaf(features[field], entries) is None):
        raise FieldError(unknown_message("field", name, features))
    return field, tuple(entries)


def _leaf(feature: Feature, entries: Sequence[str]) -> tuple[Feature, int] | None:
    """Returns the feature of the values at some entries, and the number of lists around them."""
    if isinstance(feature, nested.Sequence):
        inner = _leaf(feature.feature, entries)
        return inner and (inner[0], inner[1] + 1)
    if not entries:
        return feature, 0
    has_entry = isinstance(feature, nested.Struct) and entries[0] in feature.fields
    return _leaf(feature.child(entries[0]), entries[1:]) if has_entry else None


def with_templates(
    source: Source,
    templates: Any,
    *,
    features: Mapping[str, Feature] | None = None,
    drop: Collection[str] = (),
) -> Templated:
    """Adds a field for each template, which replaces one of the same name.

    Its feature comes from `features`, or else from the files' suffix. Fields in `drop` are hidden.
    """
    if not isinstance(templates, Mapping) or not all(isinstance(key, str) for key in templates):
        raise OptionError(
            f'files= maps new fields to templates, as in {{"image": "images/{{id}}.jpg"}}, and '
            f"is not {templates!r}."
        )
    parsed = {name: Template.parse(text, source.features) for name, text in templates.items()}
    shown = {name: feature for name, feature in source.features.items() if name not in drop}
    for name, template in parsed.items():
        slots = []
        for slot in template.slots:
            # A number in a text file is used as it is written, such as 007 or 1e5.
            if not slot.spec and isinstance(source.features[slot.field], Value):
                text_field = f"{slot.field}\0text"
                if (with_text := source.with_text(text_field, slot.field)) is not None:
                    source, slot = with_text, slot._replace(field=text_field)
            slots.append(slot)
        parsed[name] = replace(template, slots=tuple(slots))
    return Templated(source, shown, parsed, features or {})


class Templated(SourceWrapper):
    """Wraps a source, and adds fields of paths that are made from its other fields."""

    def __init__(
        self,
        inner: Source,
        shown: Mapping[str, Feature],
        templates: Mapping[str, Template],
        features: Mapping[str, Feature],
    ) -> None:
        super().__init__(inner)
        self.templates = templates
        self.path_fields = [*inner.path_fields, *templates]
        added = {name: self._feature(name, features.get(name)) for name in templates}
        self.features = {**shown, **added}

    def _feature(self, name: str, feature: Feature | None) -> Feature:
        template, depths = self.templates[name], []
        for slot in template.slots:
            leaf, depth = _leaf(self.inner.features[slot.field], slot.entries) or (Raw(), 0)
            if isinstance(leaf, nested.Struct) or slot.field in self.inner.path_fields:
                raise OptionError(
                    f"The template for {name!r} needs text or numbers, but {slot.field!r} is "
                    f"{leaf!r}. An entry of a dict is written as in {{field.entry}}."
                )
            depths.append(depth)
        if sum(map(bool, depths)) > 1:
            raise OptionError(f"The template for {name!r} can name only one field of lists.")
        feature = feature or self._feature_by_suffix(name)
        for _ in range(max(depths)):
            feature = nested.Sequence(feature)
        return feature

    def _feature_by_suffix(self, name: str) -> Feature:
        path = self.templates[name].end
        if b"." not in path:
            rows = np.arange(min(len(self), _SAMPLED_ROWS))
            paths = self.read(rows, [name], Reading(lambda *_, **__: None, INLINE))[name]
            while not isinstance(paths, Blobs):
                paths = paths.values
            path = next((path for path in paths if b"." in path.rpartition(b"/")[2]), b"")
        text = os.fsdecode(path).strip()
        return Decoders().feature(text.partition("?")[0] if "://" in text else text)

    def is_added(self, field: str) -> bool:
        return field in self.templates

    def inner_fields(self, fields: Sequence[str]) -> list[str]:
        needed = (
            [slot.field for slot in self.templates[name].slots] if self.is_added(name) else [name]
            for name in fields
        )
        return list(dict.fromkeys(name for names in needed for name in names))

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        inner_reading = replace(reading, on_demand=reading.on_demand.difference(self.templates))
        stored = self.inner.read(rows, self.inner_fields(fields), inner_reading)
        result = {}
        for name in fields:
            if (template := self.templates.get(name)) is None:
                result[name] = stored[name]
                continue
            reject = partial(reading.reject, field=name)
            context = Context(reject, lambda: np.zeros(len(rows), np.uint64))
            values = [
                _texts(self.inner.features[slot.field], stored[slot.field], slot, context)
                for slot in template.slots
            ]
            result[name] = _filled(template, values)
        return result


def _texts(feature: Feature, column: Column, slot: _Slot, context: Context) -> Column:
    """Returns a placeholder's values as text, under the same lists and nulls."""
    if isinstance(column, Nullable):
        context = context.subset(np.flatnonzero(column.valid))
        return columns.nullable(_texts(feature, column.values, slot, context), column.valid)
    if isinstance(feature, nested.Sequence):
        lists = Ragged.of(column)
        items = _texts(feature.feature, lists.values, slot, context.items(lists.offsets))
        return Ragged(items, lists.offsets)
    if slot.entries:
        name, inner = slot.entries[0], slot._replace(entries=slot.entries[1:])
        return _texts(feature.child(name), column[name], inner, context)
    padded = _ZERO_PADDED.fullmatch(slot.spec)
    if isinstance(feature, Text | Name | Raw) and isinstance(column, Blobs):
        if not slot.spec:
            return column
        feature = Integer() if padded and slot.spec.endswith("d") else Name()
    values = decode(feature, column, context)
    if padded and isinstance(values, np.ndarray) and values.dtype.kind in "iu" and values.ndim == 1:
        digits = np.char.zfill(values.astype("S20"), int(padded[1] or 0)) if len(values) else values
        starts = np.arange(len(digits)) * digits.itemsize
        lengths = np.char.str_len(digits).astype(np.int64) if len(digits) else starts
        return Blobs(digits.view(np.uint8), starts, lengths)
    texts = context.parse_each(values, partial(_formatted, slot.spec))
    return Blobs.of(text or b"" for text in texts)


def _formatted(spec: str, value: Any) -> bytes:
    if isinstance(value, np.number | np.bool_):
        value = float(str(value)) if isinstance(value, np.floating) else value.item()
    if isinstance(value, list | dict | np.ndarray):
        raise ValueError(f"{value!r:.60} cannot be part of a path. Correct it")
    try:
        if isinstance(value, str) and _NUMBER_SPEC.search(spec):
            value = int(value) if value.strip().lstrip("-").isdecimal() else float(value)
        # A column of whole numbers is often stored as floats, because it has gaps.
        if isinstance(value, float) and value.is_integer() and not re.search("[eEfFgG%]$", spec):
            value = int(value)
        return os.fsencode(format(value, spec))
    except (ValueError, TypeError):
        raise ValueError(f"{value!r:.60} does not fit the format {spec!r}. Correct it") from None


def _filled(template: Template, values: list[Column]) -> Column:
    """Joins the template's text and its values. A path is null if one of its values is."""
    if masks := [column.valid for column in values if isinstance(column, Nullable)]:
        valid = np.logical_and.reduce(masks)
        present = [columns.take(column, np.flatnonzero(valid)) for column in values]
        return columns.nullable(_filled(template, present), valid)
    if lists := [column for column in values if isinstance(column, Ragged)]:
        parents = np.repeat(np.arange(len(lists[0])), lists[0].lengths)
        items = [
            part.values if part is lists[0] else columns.take(part, parents) for part in values
        ]
        return Ragged(_filled(template, items), lists[0].offsets)
    count, pieces = len(values[0]), []
    literals = Blobs.of([*(slot.before for slot in template.slots), template.end])
    for number, column in enumerate([*values, None]):
        pieces.append(columns.take(literals, np.full(count, number)))
        pieces += [] if column is None else [column]
    joined = columns.concat(pieces)
    starts, lengths = (
        part.reshape(len(pieces), count).T for part in (joined.starts, joined.lengths)
    )
    data = joined.data[columns.runs(starts.ravel(), lengths.ravel())]
    return Blobs.packed(data, columns.offsets_of(lengths.sum(axis=1)))
