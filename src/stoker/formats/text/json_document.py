"""Finds the rows inside a JSON file that consists of a single object."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

from stoker.errors import DataError
from stoker.formats.text.json_object import JsonObject
from stoker.formats.text.json_rows import Layout, are_integers

_HOLDS_OBJECTS = re.compile(rb'\[(?:\s*null\s*,)*\s*\{|\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\{')
_COMMON_ROW_KEYS = ("data", "rows", "records", "examples", "instances")
_CHAT_KEYS = ("messages", "conversations", "conversation")
_FILE_NAME = re.compile(r".+\.(?i:jpe?g|png|gif|tiff?|bmp|webp|wav|flac|mp[34]|ogg|avi|npy|txt)")
_SPLIT_KEYS = ({"columns", "data"}, {"columns", "index", "data"})
# A single object with more keys than this is probably a mapping, not a row.
_MAX_ROW_KEYS = 256
_MAX_ROW_ITEMS = 256  # An object with a longer array may be a shard instead of one sample.
_MAX_DEPTH = 3  # The number of levels of nested objects that are searched for rows.


class DocumentInspector:
    """Finds the rows in each single-object file of a dataset, from the options or by inference."""

    def __init__(self, file_count: int, field: str | None, orient: str) -> None:
        self.several_files, self.field, self.orient = file_count > 1, field, orient
        self.has_options = field is not None or orient not in ("infer", "lines")
        self.first_other_members: Any = None  # The members of the first file other than its rows.
        self.label = ""

    def layout(self, top: JsonObject, label: str) -> Layout:
        """Returns the layout of the file `label`, which consists of the object `top`."""
        self.label = label
        if self.has_options:
            return self._from_options(top)
        return self._infer(top) or Layout("values")

    def _from_options(self, top: JsonObject) -> Layout:
        remaining_path = self.field
        while remaining_path is not None:
            key, remaining_path = (
                (remaining_path, None)
                if remaining_path in top.members
                else (*remaining_path.split(".", 1), None)[:2]
            )
            if key not in top.members or top.bracket(key) not in (
                "[{" if remaining_path is None else "{"
            ):
                raise DataError(
                    f"{self.label} has no array or object under field={self.field!r}. The keys "
                    f"are {_format_keys(top.members)}."
                )
            if top.bracket(key) == "[":
                return Layout("array", *top.members[key])
            top = top.child(key)
        form: Any = self.orient if self.orient != "infer" else self._table_orient(top) or "index"
        return Layout(form, top.start, top.stop)

    def _infer(self, top: JsonObject) -> Layout | None:
        """Returns the inferred layout, or None if the object itself is a row."""
        several_files = self.several_files
        if form := self._table_orient(top):
            return Layout(form, top.start, top.stop)
        candidates = [*_row_collections(top, "", _MAX_DEPTH)]
        if has_no_objects := not candidates:
            arrays = [key for key in top.members if top.bracket(key) == "["]
            candidates = [
                (key, top, key) for key in arrays if key in _COMMON_ROW_KEYS or not several_files
            ]
        if not candidates:
            if len(top.members) > _MAX_ROW_KEYS and not several_files:
                self._refuse('Pass orient="index" if each of its keys names a row')
            return None
        path, parent, key = candidates[0]
        arrays = [other for other in parent.members if parent.bracket(other) == "["]
        longest_other = max((parent.count(other) for other in arrays if other != key), default=-1)
        unambiguous = len(candidates) == 1 and (
            longest_other < 0 or parent.count(key) > longest_other
        )
        unambiguous &= not has_no_objects or key in _COMMON_ROW_KEYS or len(top.members) == 1
        if unambiguous and several_files:
            # Each file could also be one sample. In that case, the files differ in their other
            # members too.
            other_members = {name: top.text(name).tobytes() for name in top.members if name != key}
            if self.first_other_members is None:
                self.first_other_members = other_members
            unambiguous = path in _COMMON_ROW_KEYS and other_members == self.first_other_members
        if not unambiguous or parent.bracket(key) != "[":
            keys = dict.fromkeys(
                [*(candidate[0] for candidate in candidates), *(arrays if parent is top else [])]
            )
            self._refuse(f"Pass field= with the key that holds the rows: {_format_keys(keys)}")
        return Layout("array", *parent.members[key])

    def _table_orient(self, top: JsonObject) -> Any:
        """Returns the pandas `orient` of an object that is a table, or None if it is not one."""
        keys = top.members.keys()
        brackets = set(map(top.bracket, keys))
        # With several files, each may be one sample, so only a structure that is specific to pandas
        # counts as a table.
        is_only_file = not self.several_files or self.has_options
        if brackets == {"["} and keys in _SPLIT_KEYS:
            return "split"
        if brackets == {"["} and len(keys) > 1:
            object_arrays = sum(bool(_HOLDS_OBJECTS.match(top.text(key))) for key in keys)
            if object_arrays > 1 or len(set(map(top.count, keys))) > 1:
                return None
            if not self.has_options and _look_like_ids(keys, top.count(next(iter(keys)))):
                self._refuse(
                    f'Pass orient="index" if each of its keys ({_format_keys(keys)}) names a row, '
                    'or orient="columns" if they are columns'
                )
            if not is_only_file:
                self._refuse('Pass orient="columns" if it is a table')
            return "columns"
        keys_are_integers = bool(keys) and are_integers(keys)
        if brackets != {"{"}:
            return "index" if keys_are_integers else None
        labels = top.child(next(iter(keys))).members.keys()
        labels_are_integers = bool(labels) and are_integers(labels)
        if keys_are_integers != labels_are_integers:
            return "index" if keys_are_integers else "columns"
        if not keys_are_integers and (len(keys) == 1 or not is_only_file):
            return None
        inner_objects = [json.loads(top.text(key).tobytes()) for key in keys]
        if any(inner.keys() != labels for inner in inner_objects):
            return "index" if set(labels).intersection(*inner_objects) else None
        # The values in a column usually have one type, while those in a row usually differ.
        fits_columns = all(_same_type(inner.values()) for inner in inner_objects)
        if fits_columns != all(
            _same_type(inner[label] for inner in inner_objects) for label in labels
        ):
            return "columns" if fits_columns else "index"
        if len(keys) > _MAX_ROW_KEYS and all(isinstance(v, str) for v in inner_objects[0].values()):
            return "index"  # Tables do not have hundreds of text columns.
        self._refuse(
            'If it is a table, as pandas writes one, pass orient="columns" if its keys '
            f'({_format_keys(keys)}) are columns, or orient="index" if they are rows'
        )

    def _refuse(self, remedy: str) -> NoReturn:
        raise DataError(
            f"{self.label} is one JSON object, and it is unclear where its rows are. {remedy}. "
            'Pass orient="lines" if the whole object is one row.'
        )


def are_samples(first: JsonObject, second: JsonObject) -> bool:
    """Returns whether two files are one sample each, even if they have arrays in them.

    Their arrays must be short and must not be under a key such as "data". The files must also be
    conversations, or differ in a plain value such as an id.
    """
    for top in (first, second):
        for key in top.members:
            is_collection = top.bracket(key) in "[{"
            if is_collection and (key in _COMMON_ROW_KEYS or top.count(key) > _MAX_ROW_ITEMS):
                return False
    shared_keys = [key for key in first.members if key in second.members]
    return any(
        first.text(key) != second.text(key)
        for key in shared_keys
        if first.bracket(key) not in "[{" or key in _CHAT_KEYS
    )


def _row_collections(
    parent: JsonObject, path: str, levels: int
) -> Iterator[tuple[str, JsonObject, str]]:
    """Yields the path, parent and key of each member that is a collection of objects.

    Once a level has an array of objects, deeper members count only if they are at least as long
    and that array is not under a key such as "data".
    """
    collection_keys = [key for key in parent.members if _HOLDS_OBJECTS.match(parent.text(key))]
    arrays = [key for key in collection_keys if parent.bracket(key) == "["]
    objects = [key for key in parent.members if parent.bracket(key) == "{"]
    longest_array = max(map(parent.count, arrays), default=0) if objects else 0
    for key in arrays:
        yield path + key, parent, key
    for key in objects:
        child = parent.child(key)
        if arrays and key in collection_keys:
            maps_ids_to_objects = len(child.members) > 1 and {
                *map(child.bracket, child.members)
            } == {"{"}
            if maps_ids_to_objects or len(child.members) > longest_array:
                yield path + key, parent, key
                continue
        if levels > 1 and not set(arrays).intersection(_COMMON_ROW_KEYS):
            for nested in _row_collections(child, f"{path}{key}.", levels - 1):
                if not arrays or nested[1].count(nested[2]) >= longest_array:
                    yield nested


def _look_like_ids(keys: Collection[str], array_length: int) -> bool:
    """Returns whether the keys of equally long arrays may name rows instead of columns."""
    if len(keys) > _MAX_ROW_KEYS or are_integers(keys) or all(map(_FILE_NAME.fullmatch, keys)):
        return True
    return len(keys) > array_length and all(any(map(str.isdigit, key)) for key in keys)


def _same_type(values: Any) -> bool:
    """Returns whether all the values that are not null have one type. Integers count as floats."""
    types = {float if type(value) is int else type(value) for value in values}
    return len(types - {type(None)}) < 2


def _format_keys(keys: Any) -> str:
    names = list(keys)
    return ", ".join([*(f"{name!r:.60}" for name in names[:12]), *["..."] * (len(names) > 12)])
