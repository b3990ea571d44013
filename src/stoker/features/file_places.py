"""Finds where a column holds the paths of files, and replaces them with the files."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np

from stoker import columns
from stoker.columns import Blobs, Column, Ints, Nullable, Ragged
from stoker.features.audio import Audio
from stoker.features.base import Context, Feature, Raw
from stoker.features.follow.base import FileBytes
from stoker.features.follow.mask import Mask
from stoker.features.follow.overrides import follower_of
from stoker.features.follow.paths import is_list
from stoker.features.image import Image, Views
from stoker.features.image.header import ImageHeader
from stoker.features.image.measure import OutputPixels, UprightSize
from stoker.features.image.specs import PillowImage, SpecImage
from stoker.features.nested import Sequence, Struct
from stoker.features.segments import Deferred
from stoker.features.text import Json, Name, Text
from stoker.features.video import Video
from stoker.features.video.measure import UprightFrameSize
from stoker.features.wrapper import Wrapper, unwrapped

_FILE_FEATURES = (
    *(Image, Views, SpecImage, PillowImage, Audio, Video, Deferred, FileBytes),
    *(ImageHeader, OutputPixels, UprightSize, UprightFrameSize),
)
_MAX_BYTES_OF_PATH = 1024


class Holds(Enum):
    """What the values at some place of a column are. Lists and nulls may lie above them."""

    PATHS = auto()  # Paths, or Hugging Face's dicts of `bytes` and `path`.
    TEXT = auto()  # Text that is a path if it can be one, and otherwise the content of a file.
    BYTES = auto()  # The content of files, or paths with a suffix, as in a TFRecord file.
    JSON = auto()  # JSON text for a path.
    JSON_LISTS = auto()  # JSON text for a list of paths, or for one path that stands for a list.
    OBJECTS = auto()  # Python objects, of which `str` and `Path` are paths.


# Where a column holds paths. A dict gives the places in the entries of a column of dicts.
Places: TypeAlias = "Holds | dict[str, Places]"
# `load(paths, rows, context, may_be_content)` returns the files. `rows` has each path's row.
Load: TypeAlias = Callable[[Blobs, Ints, Context, bool], Column]


def reads_files(feature: Feature) -> bool:
    """Whether the feature decodes the content of files. Any class can set `reads_files`."""
    inner = unwrapped(feature)
    return isinstance(inner, _FILE_FEATURES) or getattr(inner, "reads_files", False)


def places_of(stored: Feature | None, feature: Feature, is_declared: bool = False) -> Places | None:
    """Returns where a field holds paths, given its source's feature and the one that decodes it.

    `stored` is None for what a user's function has returned. `is_declared` says that the field is
    one of its source's `path_fields`.
    """
    if (follower := follower_of(feature)) is not None:
        if isinstance(follower, Mask) and not is_declared and isinstance(stored, Raw | None):
            return Holds.BYTES if stored else Holds.OBJECTS
        feature = follower.stored
    as_lists = isinstance(feature, Sequence)
    while isinstance(stored, Sequence):
        stored = stored.feature
    while isinstance(feature, Sequence):
        feature = feature.feature
    if follower_of(feature) is not None:
        return places_of(stored, feature, is_declared)
    if isinstance(stored, Struct | None) and isinstance(feature, Struct):
        places = {}
        for name, part in feature.fields.items():
            inner = stored and stored.child(name)
            is_media = inner is not None and holds_media(inner)
            if found := places_of(inner, part, is_declared and is_media):
                places[name] = found
        return places or None
    if isinstance(stored, Struct):
        is_file = stored.fields.keys() == {"bytes", "path"}
        is_read = isinstance(feature, Wrapper) or reads_files(feature)
        return Holds.PATHS if is_file and is_read else None
    if is_declared:
        return Holds.PATHS
    if not reads_files(feature):
        return None
    if isinstance(stored, Json):
        return Holds.JSON_LISTS if as_lists else Holds.JSON
    if stored is None:
        return Holds.OBJECTS
    if isinstance(stored, Raw):
        return Holds.BYTES
    return Holds.TEXT if isinstance(stored, Text | Name) else None


def _leaves(feature: Feature) -> list[Feature]:
    if isinstance(feature, Struct):
        return [leaf for part in feature.fields.values() for leaf in _leaves(part)]
    return _leaves(feature.feature) if isinstance(feature, Sequence) else [feature]


def holds_media(feature: Feature) -> bool:
    """Whether a feature decodes files, at any depth of lists and dicts."""
    return any(map(reads_files, _leaves(feature)))


def has_bytes(places: Places) -> bool:
    """Whether some of the places are columns of bytes, which mostly hold the files themselves."""
    return places is Holds.BYTES or (
        isinstance(places, dict) and any(map(has_bytes, places.values()))
    )


def has_file_structs(column: Column) -> bool:
    """Whether a column has Hugging Face's dicts of `bytes` and `path`, at any depth."""
    if isinstance(column, Nullable | Ragged):
        return has_file_structs(column.values)
    return isinstance(column, dict) and (
        column.keys() == {"bytes", "path"} or any(map(has_file_structs, column.values()))
    )


def with_files(places: Places, column: Column, rows: Ints, context: Context, load: Load) -> Column:
    """Returns the column with a file in place of each path. `rows` has each value's row."""
    if isinstance(column, Nullable):
        present = np.flatnonzero(column.valid)
        inner = with_files(places, column.values, rows[present], context.subset(present), load)
        return columns.nullable(inner, column.valid)
    if isinstance(column, Ragged):
        rows, context = np.repeat(rows, column.lengths), context.items(column.offsets)
        return Ragged(with_files(places, column.values, rows, context, load), column.offsets)
    if isinstance(column, list | np.ndarray):
        if not _has_path(column, places):
            return column
        if (nested := _as_nested(column)) is not None:
            return with_files(places, nested, rows, context, load)
    if isinstance(places, dict):
        if not isinstance(column, dict):
            return column
        return column | {
            name: with_files(inner, column[name], rows, context.field(name), load)
            for name, inner in places.items()
            if name in column
        }
    if isinstance(column, dict):
        return _of_structs(column, rows, context, load) if "path" in column else column
    if places is Holds.OBJECTS:
        return _of_objects(columns.split(column), rows, context, load)
    if not isinstance(column, Blobs):
        return column
    if places is Holds.BYTES:
        return _of_bytes(column, rows, context, load)
    if places in (Holds.JSON, Holds.JSON_LISTS):
        column = _from_json(column, places is Holds.JSON_LISTS, context)
        return with_files(Holds.TEXT, column, rows, context, load)
    return load(column, rows, context, places is Holds.TEXT)


def _of_bytes(column: Blobs, rows: Ints, context: Context, load: Load) -> Column:
    """Replaces the values that are short and end in a suffix such as .jpg, if they are paths."""
    short = np.flatnonzero((column.lengths > 4) & (column.lengths <= _MAX_BYTES_OF_PATH))
    ends = column.starts[short] + column.lengths[short]
    linked = short[(column.data[ends - 4] == ord(".")) | (column.data[ends - 5] == ord("."))]
    if not len(linked):
        return column
    files = load(columns.take(column, linked), rows[linked], context.subset(linked), True)
    positions = np.arange(len(column))
    positions[linked] = len(column) + np.arange(len(linked))
    return columns.take(columns.concat([column, files]), positions)


def _of_structs(column: dict[str, Column], rows: Ints, context: Context, load: Load) -> Column:
    """Returns each row's embedded bytes or, if it has none, the file at its path."""
    embedded, is_embedded = _present(column.get("bytes", Nullable([], np.zeros(len(rows), bool))))
    if is_embedded.all():
        return embedded
    linked = np.flatnonzero(~is_embedded)
    paths, has_path = _present(columns.take(column["path"], linked))
    for index in linked[~has_path].tolist():
        context.reject(index, "it has neither bytes nor a path. Leave it out")
    linked = linked[has_path]
    files = load(paths, rows[linked], context.subset(linked), False)
    if len(linked) == len(rows):
        return files
    # Bad rows point to an empty value at the end.
    positions = np.full(len(rows), len(embedded) + len(linked))
    positions[is_embedded] = np.arange(len(embedded))
    positions[linked] = len(embedded) + np.arange(len(linked))
    return columns.take(columns.concat([embedded, files, Blobs.of([b""])]), positions)


def _present(column: Column) -> tuple[Blobs, Any]:
    """Returns the values that are not null, and a mask of their rows."""
    if isinstance(column, Nullable):
        return Blobs.of(column.values), column.valid
    return Blobs.of(column), np.ones(len(column), bool)


def _from_json(column: Blobs, as_lists: bool, context: Context) -> Column:
    """Parses a field whose values have several types, such as a path or a list of paths."""
    lists: list[list[bytes | None]] = []
    for index, text in enumerate(column):
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            lists.append([text])  # This may be the content of a file.
            continue
        paths = value if as_lists and isinstance(value, list) else [value]
        if not all(isinstance(path, str) or (as_lists and path is None) for path in paths):
            hint = "For lists, decode it with stoker.Sequence(...)" * isinstance(value, list)
            remedy = hint if hint and not as_lists else "Correct it"
            context.reject(index, f"{text[:60].decode(errors='replace')} is not a path. {remedy}")
            paths = [""]
        lists.append([None if path is None else _encoded(path) for path in paths])
    items = [path for paths in lists for path in paths]
    valid = np.array([path is not None for path in items], bool)
    paths = columns.with_nulls(Blobs.of(path for path in items if path is not None), valid)
    return Ragged(paths, columns.offsets_of([*map(len, lists)])) if as_lists else paths


def _encoded(path: str | os.PathLike[str]) -> bytes:
    try:
        return os.fsencode(path)
    except UnicodeError:
        return os.fspath(path).encode(errors="backslashreplace")


def _as_nested(values: Any) -> Column | None:
    """Converts Python lists, dicts or nulls to a column. For other values, it returns None."""
    if not (valid := np.array([value is not None for value in values], bool)).all():
        return Nullable([value for value in values if value is not None], valid)
    if all(map(is_list, values)):
        items = [item for value in values for item in value]
        return Ragged(items, columns.offsets_of([*map(len, values)]))
    if all(isinstance(value, Mapping) for value in values):
        names = dict.fromkeys(name for value in values for name in value)
        parts = {name: [value.get(name) for value in values] for name in names}
        return {name: _with_nulls(part) for name, part in parts.items()}
    return None


def _with_nulls(values: list[Any]) -> Column:
    valid = np.array([value is not None for value in values], bool)
    return columns.with_nulls([value for value in values if value is not None], valid)


def _has_path(value: Any, places: Places) -> bool:
    if isinstance(value, list | tuple):
        return any(_has_path(item, places) for item in value)
    if isinstance(value, Mapping):
        entries = places if isinstance(places, dict) else {"path": places}
        return any(_has_path(value.get(name), inner) for name, inner in entries.items())
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "U"
    return isinstance(value, str | os.PathLike)


def _of_objects(values: list[Any], rows: Ints, context: Context, load: Load) -> list[Any]:
    """Replaces the paths among the values."""
    linked = np.flatnonzero([isinstance(value, str | os.PathLike) for value in values])
    if not len(linked):
        return values
    paths = Blobs.of(_encoded(values[index]) for index in linked.tolist())
    files, values = load(paths, rows[linked], context.subset(linked), True), list(values)
    for index, file in zip(linked.tolist(), files, strict=True):
        values[index] = file
    return values
