"""Decodes a single record, given as the bytes of an Example or as a parsed nested dict."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.columns import Blobs, Column
from stoker.errors import DataError, OptionError
from stoker.features import base
from stoker.features.base import Context, Feature
from stoker.features.nested import Struct, override_fields
from stoker.features.records.example import ListLayout, Part, StructLayout, as_stored, layouts_of
from stoker.features.records.messages import Key, KeyValues, RecordMismatch, read_columns
from stoker.features.records.slots import Slot

_ABSENT = object()


def decode_value(feature: Feature, value: Any, decoders: Any) -> Any:
    """Implements `Feature.decode_example`."""
    stored = as_stored(feature)
    if isinstance(stored, Struct):
        if not isinstance(decoders, Mapping | None):
            decoders = dict.fromkeys(stored.fields, decoders)
        fields = override_fields(stored.fields, decoders or {})
        return decode_record(value, layouts_of(stored.fields), fields)
    fields = {"value": stored}
    overridden = override_fields(fields, {"value": decoders})
    return decode_record({"value": value}, layouts_of(fields), overridden)["value"]


def decode_record(
    record: Any, layouts: Mapping[str, Part], features: Mapping[str, Feature]
) -> dict[str, Any]:
    """Decodes one record. `layouts` and `features` describe the same fields in the same order."""
    if hasattr(record, "numpy"):
        record = record.numpy()
    if isinstance(record, Mapping):
        columns = {name: _from_parsed(record, name, layout) for name, layout in layouts.items()}
    elif isinstance(record, bytes | bytearray | memoryview):
        columns = read_columns("example", Blobs.of([bytes(record)]), layouts, _raise_error)
    else:
        raise OptionError(f"A record is bytes or a dict, not a {type(record).__name__}.")
    return {
        name: _decoded(name, feature, column)
        for (name, feature), column in zip(features.items(), columns.values(), strict=True)
    }


def _raise_error(index: int, reason: str, field: str | None) -> None:
    raise DataError(
        f"{'The record' if field is None else f'Field {field!r}'}: {reason.rstrip('.')}."
    )


def _decoded(name: str, feature: Feature, column: Column) -> Any:
    context = Context(
        reject=lambda index, reason: _raise_error(index, reason, name),
        keys=lambda: np.frombuffer(os.urandom(8), np.uint64),
    )
    return base.to_rows(feature, base.decode(feature, column, context))[0]


def _from_parsed(record: Mapping[str, Any], name: str, layout: Part) -> Column:
    """Converts a parsed value to the parser's flat form, so that both get the same checks."""
    parsed: dict[Key, KeyValues] = {}
    try:
        _flatten(layout, _entry(record, name), parsed)
        return layout.column(parsed, 1)
    except RecordMismatch as mismatch:
        _raise_error(0, mismatch.reasons[0], name)
    except (TypeError, ValueError) as error:
        _raise_error(0, f"it does not match how its feature is stored ({error})", name)


def _entry(value: Any, name: str) -> Any:
    """Looks up `name` in a dict, or in each dict of a list. Keys may be flat, as in "a/b"."""
    if value is _ABSENT or value is None:
        return _ABSENT
    if not isinstance(value, Mapping):
        if isinstance(value, str | bytes):
            raise TypeError(f"a dict with {name!r} is needed")
        return [_entry(item, name) for item in value]
    if name in value:
        return value[name]
    nested_keys = [key for key in value if key.startswith(f"{name}/")]
    return {key[len(name) + 1 :]: value[key] for key in nested_keys} or _ABSENT


def _flatten(layout: Part, value: Any, parsed: dict[Key, KeyValues]) -> None:
    """Adds the values of each of the layout's keys to `parsed`."""
    if isinstance(layout, ListLayout):
        _flatten(layout.inner, value, parsed)
    elif isinstance(layout, StructLayout):
        for name, part in layout.parts.items():
            _flatten(part, _entry(value, name), parsed)
    elif isinstance(layout, Slot):
        parsed |= {key: KeyValues(_concatenate(key, []), -1) for key in layout.keys}
        if isinstance(value, Mapping) and layout.ragged_keys:
            for key in layout.ragged_keys:
                parsed[key] = _key_values(key, [value[key.name.decode().rpartition("/")[2]]])
        elif value is not _ABSENT and value is not None:
            parsed |= _from_lists(layout, value.to_list() if hasattr(value, "to_list") else value)


def _from_lists(slot: Slot, value: Any) -> dict[Key, KeyValues]:
    """Converts a value in nested lists to the keys under which an Example stores it."""
    items, levels = [value], []
    for _ in slot.lengths:
        if any(isinstance(item, str | bytes | Mapping) for item in items):
            raise TypeError("a list is needed")
        levels.append([len(item) for item in items])
        items = [inner for item in items for inner in item]
    if not levels:
        return {slot.key: _key_values(slot.key, items)}
    if len(levels) == 1:
        widths = np.array([np.size(np.asarray(item, object)) for item in items], np.int64)
        return {
            slot.key: _key_values(slot.key, items)._replace(sizes=KeyValues(widths, len(items)))
        }
    parts = [items, *([np.array(lengths, np.int64)] for lengths in levels[1:])]
    return {key: _key_values(key, part) for key, part in zip(slot.ragged_keys, parts, strict=True)}


def _key_values(key: Key, items: list[Any]) -> KeyValues:
    values = _concatenate(key, items)
    return KeyValues(values, len(values))


def _concatenate(key: Key, items: list[Any]) -> Any:
    if key.kind == "bytes":
        return Blobs.of(value for item in items for value in np.asarray(item, object).flat)
    arrays = [array for array in map(np.ravel, items) if array.size]
    if any(array.dtype.kind not in "biuf" for array in arrays):
        raise TypeError("numbers are needed")
    return np.concatenate(arrays) if arrays else np.empty(0, key.kind)
