"""Folders of media with a metadata.csv, .jsonl or .parquet, as Hugging Face Datasets reads them.

The table's rows are the dataset's rows. A column called `file_name` or `*_file_name`, or a list
called `file_names` or `*_file_names`, names files relative to its table, and becomes their content.
"""

from __future__ import annotations

import logging
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.columns import Blobs, Column, Ints, Nullable, Ragged, split, with_nulls
from stoker.errors import DataError, OptionError
from stoker.features import nested
from stoker.features.base import Feature
from stoker.features.extensions import AUDIO, IMAGE, VIDEO, Decoders
from stoker.features.text import Name, Text
from stoker.formats import registry
from stoker.formats.base import Reading, Source, locate_rows
from stoker.formats.layout.plan import Layout
from stoker.formats.layout.sampling import sample_evenly
from stoker.formats.wrapping import SourceWrapper
from stoker.runtime import INLINE
from stoker.storage.files import Extents, Files, digest
from stoker.storage.names import distinct, look_up, split_at_last
from stoker.storage.references import PathResolver

log = logging.getLogger("stoker")

_FILE_COLUMN = re.compile(r"(?:(.+)[_ ])?file[_ ]name(s?)", re.DOTALL | re.IGNORECASE)
_SAMPLED_ROWS, _ROWS_PER_READ = 64, 1 << 14
# Rows that cannot be read are reported when the dataset reads them.
_IGNORING = Reading(lambda *_, **__: None, INLINE)


def open_metadata(
    layout: Layout, resolver: PathResolver, field: str, feature: Feature, include_paths: bool
) -> Source | None:
    """Opens the tables of the layout's split, or returns None if it has none that names files."""
    assert layout.attached is not None
    tables, is_shared = _tables_of_split(layout, layout.attached.files.take(layout.attached.tables))
    if not len(tables):
        return None
    try:
        table = _open_tables(tables, resolver)
    except DataError as error:
        error.add_note(
            f"To pass options, open the table itself with files={{{field!r}: '{{file_name}}'}}. "
            "To ignore it, pass metadata=False."
        )
        raise
    source = MetadataSource(table, tables, field, feature, include_paths)
    if not source.path_fields:
        return None
    if not (resolver.first or resolver.moved or _names_a_file(source, layout.attached.files)):
        log.warning(
            "Ignoring %s, whose file names lead to no file. They start from the table's folder.",
            tables.label(0),
        )
        return None
    # A name is not tried in the opened folder, where it could be that of another file.
    source.resolver = replace(resolver, last=(), allowed=(*resolver.allowed, *resolver.last))
    result: Source = _rows_of_split(source, layout) if is_shared else source
    if len(result) < len(layout.files) and source.has_one_file_per_row:
        log.warning(
            "Leaving out %d file(s) that %s does not list. Pass metadata=False to read them all.",
            *(len(layout.files) - len(result), tables.label(0)),
        )
    return result


def _names_a_file(source: MetadataSource, files: Files) -> bool:
    """Whether one of some rows, which are spread over the table, names one of the files."""
    paths = [*filter(None, source.paths(sample_evenly(np.arange(len(source)), _SAMPLED_ROWS)))]
    # A path that leaves the folder gets an error that says how to allow it.
    if not paths or any(path.startswith((b"/", b"../")) or b":/" in path for path in paths):
        return True
    return bool((look_up(Blobs.of(paths), files.names) >= 0).any())


def _tables_of_split(layout: Layout, tables: Files) -> tuple[Files, bool]:
    """Returns the tables above the split's files, and whether one is above other files too."""
    is_chosen = np.zeros(len(layout.data), bool)
    is_chosen[layout.chosen] = True
    above = [
        _with_ancestors(layout.data.take(np.flatnonzero(mask))) for mask in (is_chosen, ~is_chosen)
    ]
    folders = [posixpath.dirname(name) for name in tables.each_name()]
    kept = [n for n, folder in enumerate(folders) if folder in above[0] or is_chosen.all()]
    return tables.take(kept), any(folders[number] in above[1] for number in kept)


def _with_ancestors(files: Files) -> set[str]:
    parts = [path.split("/") for path in distinct(split_at_last(files.names, "/")[0])[0]]
    return {"/".join(names[:depth]) for names in parts for depth in range(len(names) + 1)}


def _open_tables(tables: Files, resolver: PathResolver) -> Source:
    by_suffix = {registry.suffix_of(name): name for name in tables.each_name()}
    if len(by_suffix) > 1:
        raise OptionError(
            f"{tables.root} has metadata in several formats, such as "
            f"{' and '.join(by_suffix.values())}. Keep one format, or pass metadata=False."
        )
    format = registry.FORMATS[by_suffix.popitem()[0]]
    parameters = format.parameters()
    context = {"explicit": frozenset[str](), "resolver": resolver, "media_root": resolver}
    source: Source = format.load()(tables, **{k: v for k, v in context.items() if k in parameters})
    return source


class MetadataSource(SourceWrapper):
    """The rows of metadata tables, in which each column of file names stands for those files."""

    def __init__(
        self, table: Source, tables: Files, field: str, feature: Feature, include_paths: bool
    ) -> None:
        super().__init__(table)
        self._names, self._field, self._feature = tables.names, field, feature
        self._label, self._root = tables.label(0), tables.prefix
        sample = table.read(np.arange(min(len(table), _SAMPLED_ROWS)), [*table.features], _IGNORING)
        self.features = self._with_media(table.features, sample)
        self._columns = dict(zip(self.features, table.features, strict=True))
        self.path_fields = [
            name
            for name, column in self._columns.items()
            if self.features[name] != table.features[column]
        ]
        single = [name for name in self.path_fields if _FILE_COLUMN.fullmatch(self._columns[name])]
        single = [name for name in single if not isinstance(self.features[name], nested.Sequence)]
        self.has_one_file_per_row = len(self.path_fields) == len(single) == 1
        self._adds_path = include_paths
        if include_paths and self.path_fields:
            if "path" in self.features:
                raise OptionError(f"include_paths would hide the column 'path' of {self._label}.")
            self.features = {**self.features, "path": Name()}

    def _with_media(self, features: Mapping[str, Feature], sample: Column) -> dict[str, Feature]:
        """Renames the columns of file names at any depth, and gives them their media's feature."""
        result: dict[str, Feature] = {}
        for column, feature in features.items():
            name, values = column, _innermost(sample[column])
            if (match := _FILE_COLUMN.fullmatch(column)) and _item(feature) == Text():
                name = match[1] or self._field + match[2].lower()
                feature = _with_item(feature, self._feature_of(values))
            elif isinstance(item := _item(feature), nested.Struct) and isinstance(values, dict):
                fields = self._with_media(item.fields, values)
                feature = _with_item(feature, replace(item, fields=fields))
            if name != column and (name in features or name in result):
                raise DataError(
                    f"In {self._label}, the column {column!r} becomes {name!r}, which is the name "
                    "of another column. Rename one of them."
                )
            result[name] = feature
        return result

    def _feature_of(self, paths: Blobs) -> Feature:
        """Returns the folder's own feature, unless the paths name another kind of media."""
        suffix = registry.suffix_of(os.fsdecode(next(filter(None, paths), b"")).strip())
        kinds = {"image": IMAGE, "audio": AUDIO, "video": VIDEO}
        is_other = any(suffix in kinds[kind] for kind in kinds if kind != self._field)
        return Decoders().feature(suffix) if is_other else self._feature

    def is_added(self, field: str) -> bool:
        return field in self.path_fields or (field == "path" and self._adds_path)

    def inner_fields(self, fields: Sequence[str]) -> list[str]:
        first = next(iter(self.path_fields))
        named = (first if name == "path" and self._adds_path else name for name in fields)
        return list(dict.fromkeys(self._columns.get(name, name) for name in named))

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        stored = self.inner.read(
            rows, self.inner_fields(fields), Reading(reading.reject, reading.runtime)
        )
        result = {}
        for name in fields:
            (column,) = self.inner_fields([name])
            if name == "path" and self._adds_path:
                paths = self._first_paths(rows, stored[column])
                valid = np.array([path is not None for path in paths], bool)
                result[name] = with_nulls(Blobs.of(filter(None, paths)), valid)
            elif name in self.path_fields:
                result[name] = _renamed(
                    stored[column], self.inner.features[column], self.features[name]
                )
            else:
                result[name] = stored[column]
        return result

    def paths(self, rows: Ints) -> list[bytes | None]:
        """Returns the path of each row's first file, relative to the opened folder."""
        (column,) = self.inner_fields([next(iter(self.path_fields))])
        return self._first_paths(rows, self.inner.read(rows, [column], _IGNORING)[column])

    def _first_paths(self, rows: Ints, column: Column) -> list[bytes | None]:
        starts = self.shard_starts()
        tables = rows * 0 if starts is None else locate_rows(starts, rows)[0]
        folders = (posixpath.dirname(self._names[table]) for table in tables.tolist())
        names = (next(_file_names(value), None) for value in split(column))
        paths = (
            name and posixpath.normpath(posixpath.join(folder, name.strip().replace(b"\\", b"/")))
            for folder, name in zip(folders, names, strict=True)
        )
        return [path.removeprefix(self._root) if path else None for path in paths]

    def corrections(self) -> Sequence[str]:
        return ["its rows are those of its metadata table"]


def _item(feature: Feature) -> Feature:
    return _item(feature.feature) if isinstance(feature, nested.Sequence) else feature


def _with_item(feature: Feature, item: Feature) -> Feature:
    if isinstance(feature, nested.Sequence):
        return replace(feature, feature=_with_item(feature.feature, item))
    return item


def _innermost(column: Column) -> Column:
    return _innermost(column.values) if isinstance(column, Nullable | Ragged) else column


def _renamed(column: Column, old: Feature, new: Feature) -> Column:
    """Gives the entries of dicts in a column of the `old` feature their names in the `new` one."""
    if isinstance(column, Nullable | Ragged):
        return replace(column, values=_renamed(column.values, old, new))
    old, new = _item(old), _item(new)
    if not (isinstance(old, nested.Struct) and isinstance(new, nested.Struct)):
        return column
    pairs = zip(old.fields, new.fields, strict=True)
    return {name: _renamed(column[key], old[key], new[name]) for key, name in pairs}


def _file_names(value: Any, is_file: bool = True) -> Iterator[bytes]:
    if isinstance(value, dict):
        for key, entry in value.items():
            yield from _file_names(entry, bool(_FILE_COLUMN.fullmatch(key)))
    elif isinstance(value, list):
        for item in value:
            yield from _file_names(item, is_file)
    elif is_file and isinstance(value, bytes):
        yield value


def _rows_of_split(source: MetadataSource, layout: Layout) -> _SomeRows:
    """Selects the rows of a table that lists several splits, by where their files are."""
    chosen = {name.lower() for name in layout.data.take(layout.chosen).names}
    others = {name.lower() for name in layout.data.names} - chosen
    other_folders = {*map(posixpath.dirname, others)}
    folders = {*map(posixpath.dirname, chosen)} - other_folders
    kept, lost = [], []
    for start in range(0, len(source), _ROWS_PER_READ):
        paths = source.paths(np.arange(start, min(start + _ROWS_PER_READ, len(source))))
        for row, path in enumerate(((path or b"").lower() for path in paths), start):
            # A missing file belongs to the split of its folder, where it is a bad sample.
            if path in chosen or (path and posixpath.dirname(path) in folders):
                kept.append(row)
            elif path not in others and posixpath.dirname(path) not in other_folders:
                lost.append(row)
    if lost:
        log.warning(
            "Leaving out %d row(s) whose files are in no split, such as %s.",
            *(len(lost), source.describe(lost[0])),
        )
    return _SomeRows(source, np.array(kept, np.int64))


class _SomeRows(Source):
    """Some rows of another source, in their order."""

    def __init__(self, inner: MetadataSource, rows: Ints) -> None:
        self._inner, self._rows = inner, rows
        self.files, self.features = inner.files, inner.features
        self.path_fields, self.resolver = inner.path_fields, inner.resolver

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        return self._inner.read(self._rows[rows], fields, reading)

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents | None:
        return self._inner.extents(self._rows[rows], fields)

    def shard_starts(self) -> Ints | None:
        starts = self._inner.shard_starts()
        return None if starts is None else np.searchsorted(self._rows, starts)

    def describe(self, row: int) -> str:
        return self._inner.describe(int(self._rows[row]))

    def identity(self) -> Any:
        return [self._inner.identity(), digest(self._rows.astype("<i8").tobytes())]

    def corrections(self) -> Sequence[str]:
        return self._inner.corrections()
