"""One record at a time, given as an Example's bytes or as the nested dict that they parse to."""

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
from stoker.features.records.example import Lists, Part, Parts, as_stored, layouts_of
from stoker.features.records.messages import Key, Misfit, Stored, read_columns
from stoker.features.records.slots import Slot

_ABSENT = object()


def decode_value(feature: Feature, value: Any, decoders: Any) -> Any:
    """`Feature.decode_example`."""
    stored = as_stored(feature)
    if isinstance(stored, Struct):
        if not isinstance(decoders, Mapping | None):
            decoders = dict.fromkeys(stored.fields, decoders)
        fields = override_fields(stored.fields, decoders or {})
        return decode_record(value, layouts_of(stored.fields), fields)
    fields = {"value": stored}
    chosen = override_fields(fields, {"value": decoders})
    return decode_record({"value": value}, layouts_of(fields), chosen)["value"]


def decode_record(
    record: Any, layouts: Mapping[str, Part], features: Mapping[str, Feature]
) -> dict[str, Any]:
    """The values of the `features`, each found in the record by the layout in its place."""
    if hasattr(record, "numpy"):
        record = record.numpy()
    if isinstance(record, Mapping):
        columns = {name: _from_parsed(record, name, layout) for name, layout in layouts.items()}
    elif isinstance(record, bytes | bytearray | memoryview):
        columns = read_columns("example", Blobs.of([bytes(record)]), layouts, _refuse)
    else:
        raise OptionError(f"A record is bytes or a dict, not a {type(record).__name__}.")
    return {
        name: _decoded(name, feature, column)
        for (name, feature), column in zip(features.items(), columns.values(), strict=True)
    }


def _refuse(index: int, reason: str, field: str | None) -> None:
    raise DataError(
        f"{'The record' if field is None else f'Field {field!r}'}: {reason.rstrip('.')}."
    )


def _decoded(name: str, feature: Feature, column: Column) -> Any:
    context = Context(
        reject=lambda index, reason: _refuse(index, reason, name),
        keys=lambda: np.frombuffer(os.urandom(8), np.uint64),
    )
    return base.to_rows(feature, base.decode(feature, column, context))[0]


def _from_parsed(record: Mapping[str, Any], name: str, layout: Part) -> Column:
    """Goes by way of the flat lists that bytes parse to, so that both are checked alike."""
    found: dict[Key, Stored] = {}
    try:
        _flatten(layout, _entry(record, name), found)
        return layout.column(found, 1)
    except Misfit as misfit:
        _refuse(0, misfit.reasons[0], name)
    except (TypeError, ValueError) as error:
        _refuse(0, f"it is not as its feature is stored ({error})", name)


def _entry(value: Any, name: str) -> Any:
    """An entry of a dict, which may have flat keys such as "name/part", or of a list of dicts."""
    if value is _ABSENT or value is None:
        return _ABSENT
    if not isinstance(value, Mapping):
        if isinstance(value, str | bytes):
            raise TypeError(f"a dict with {name!r} is needed")
        return [_entry(item, name) for item in value]
    if name in value:
        return value[name]
    inside = [key for key in value if key.startswith(f"{name}/")]
    return {key[len(name) + 1 :]: value[key] for key in inside} or _ABSENT


def _flatten(layout: Part, value: Any, found: dict[Key, Stored]) -> None:
    if isinstance(layout, Lists):
        _flatten(layout.inner, value, found)
    elif isinstance(layout, Parts):
        for name, part in layout.parts.items():
            _flatten(part, _entry(value, name), found)
    elif isinstance(layout, Slot):
        found |= {key: Stored(_joined(key, []), -1) for key in layout.keys}
        if isinstance(value, Mapping) and layout.ragged_keys:
            for key in layout.ragged_keys:
                found[key] = _stored(key, [value[key.name.decode().rpartition("/")[2]]])
        elif value is not _ABSENT and value is not None:
            found |= _from_lists(layout, value.to_list() if hasattr(value, "to_list") else value)


def _from_lists(slot: Slot, value: Any) -> dict[Key, Stored]:
    items, levels = [value], []
    for _ in slot.lengths:
        if any(isinstance(item, str | bytes | Mapping) for item in items):
            raise TypeError("a list is needed")
        levels.append([len(item) for item in items])
        items = [inner for item in items for inner in item]
    if not levels:
        return {slot.key: _stored(slot.key, items)}
    if len(levels) == 1:
        widths = np.array([np.size(np.asarray(item, object)) for item in items], np.int64)
        return {slot.key: _stored(slot.key, items)._replace(sizes=Stored(widths, len(items)))}
    parts = [items, *([np.array(lengths, np.int64)] for lengths in levels[1:])]
    return {key: _stored(key, part) for key, part in zip(slot.ragged_keys, parts, strict=True)}


def _stored(key: Key, items: list[Any]) -> Stored:
    values = _joined(key, items)
    return Stored(values, len(values))


def _joined(key: Key, items: list[Any]) -> Any:
    if key.kind == "bytes":
        return Blobs.of(value for item in items for value in np.asarray(item, object).flat)
    arrays = [array for array in map(np.ravel, items) if array.size]
    if any(array.dtype.kind not in "biuf" for array in arrays):
        raise TypeError("numbers are needed")
    return np.concatenate(arrays) if arrays else np.empty(0, key.kind)
