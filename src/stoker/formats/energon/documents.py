"""Loads Energon's YAML and JSON files as plain data, without importing anything they name."""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any, TypeVar

import yaml

from stoker.errors import DataError, unknown_message
from stoker.storage.files import Files

T = TypeVar("T")

_MAX_BYTES = 64 << 20
# A YAML alias counts each time that it is used, since a few lines can expand to billions of values.
_MAX_VALUES = 1 << 23
_MAX_DEPTH = 64
_UNQUOTED = "!unquoted"
_KEYWORDS = {
    "": None,
    "~": None,
    "null": None,
    "true": True,
    "yes": True,
    "false": False,
    "no": False,
}


class _Loader(yaml.SafeLoader):
    """Reads scalars as Energon 7 does: `off` is text, `010` is ten, and `1e-3` is a number."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0] and value != "<<":
            return _UNQUOTED
        return super().resolve(kind, value, implicit)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        self.flatten_mapping(node)
        for key, _ in node.value:
            if key.tag == _UNQUOTED:
                key.tag = self.DEFAULT_SCALAR_TAG  # Keys are always text.
        return super().construct_mapping(node, deep)


def _unquoted_value(loader: Any, node: Any) -> Any:
    text, lower = node.value, node.value.lower()
    if lower in _KEYWORDS:
        return _KEYWORDS[lower]
    try:
        return float(text) if "." in text or "e" in lower else int(text)
    except ValueError:
        return text


_Loader.add_constructor(_UNQUOTED, _unquoted_value)


def load(files: Files, number: int) -> dict[str, Any]:
    """Parses a YAML or JSON file that must hold a mapping, within limits of size and depth."""
    label = files.label(number)
    if files.sizes[number] > _MAX_BYTES:
        raise DataError(f"{label} exceeds the limit of 64 MiB for Energon's settings.")
    text = files.read_bytes(number)
    try:
        is_json = files.name(number).lower().endswith(".json")
        document = json.loads(text) if is_json else yaml.load(text, _Loader)
    except (ValueError, yaml.YAMLError) as error:
        raise DataError(f"{label} cannot be parsed: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise _too_large_error(label) from None
    if _count(document, {}, 0) > _MAX_VALUES:
        raise _too_large_error(label)
    return expect(document, dict, label, "the file")


def _count(value: Any, cached_counts: dict[int, int], depth: int) -> int:
    """Counts the values in a document. `cached_counts` has the count of each container, by id."""
    if not isinstance(value, dict | list):
        return 1
    if id(value) not in cached_counts:
        cached_counts[id(value)] = _MAX_VALUES  # A container that contains itself sees this count.
        if depth < _MAX_DEPTH:
            items = value.values() if isinstance(value, dict) else value
            cached_counts[id(value)] = 1 + sum(
                _count(item, cached_counts, depth + 1) for item in items
            )
    return cached_counts[id(value)]


def _too_large_error(label: str) -> DataError:
    return DataError(
        f"{label} exceeds the limits of {_MAX_VALUES:,} values and {_MAX_DEPTH} levels of nesting."
    )


def expect(value: Any, kind: type[T], label: str, what: str) -> T:
    """Returns `value` if it has the type `kind`, and otherwise raises an error that names it."""
    if not isinstance(value, kind):
        descriptions = {dict: "a mapping", list: "a list", str: "text", int: "a whole number"}
        actual = "nothing" if value is None else f"{value!r:.60}"
        raise DataError(f"{label}: {what} should be {descriptions[kind]}, but holds {actual}.")
    return value


def check_keys(entry: dict[str, Any], valid: Collection[str], label: str) -> None:
    for key in entry:
        if key not in valid:
            raise DataError(f"{label}: {unknown_message('key', key, valid)}")
