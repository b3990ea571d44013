"""Reads the files that a source's rows name by their paths."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from stoker.columns import Blobs, Column, Ints, concat, take
from stoker.features.base import Context, Feature, reads_on_demand
from stoker.features.file_places import (
    Places,
    has_bytes,
    has_file_structs,
    places_of,
    with_files,
)
from stoker.formats.base import Reading, Reject, Source, locate_rows
from stoker.runtime import INLINE, Runtime
from stoker.storage.found import Found
from stoker.storage.references import PathResolver, folders_of
from stoker.storage.remote.unlisted import Need

_MAX_PATH_BYTES_PER_ROW = 512
_ROWS_PER_READ = 1 << 16


@dataclass(frozen=True, eq=False)
class LinkedFiles:
    """The places where a source's fields hold paths, when they are decoded with `features`."""

    source: Source
    features: Mapping[str, Feature]
    resolver: PathResolver

    @cached_property
    def places(self) -> Mapping[str, Places]:
        stored, declared = self.source.features, self.source.path_fields
        found = {
            name: places_of(stored[name], feature, name in declared)
            for name, feature in self.features.items()
            if name in stored and (name in declared or feature is not stored[name])
        }
        return {name: places for name, places in found.items() if places}

    @cached_property
    def on_demand(self) -> frozenset[str]:
        """The fields of which only parts are read, whether they hold paths or files."""
        return frozenset(name for name, part in self.features.items() if reads_on_demand(part))

    @cached_property
    def unread_fields(self) -> frozenset[str]:
        """The fields whose files the source itself leaves unread, as tars and folders do."""
        return frozenset(
            name
            for name in self.on_demand.difference(self.places)
            if isinstance(self._empty_column(name), list)
        )

    def _empty_column(self, name: str) -> Column:
        reading = Reading(_ignore, INLINE, self.on_demand)
        return self.source.read(np.empty(0, np.int64), [name], reading)[name]

    @cached_property
    def path_fields(self) -> frozenset[str]:
        """The fields whose paths can be read cheaply, without the bytes of embedded files."""
        return frozenset(name for name in self.places if not self._is_embedded(name))

    def _is_embedded(self, name: str) -> bool:
        """Whether the field can hold the bytes of files, and is too large to hold only paths."""
        source = self.source
        if not (has_bytes(self.places[name]) or has_file_structs(self._empty_column(name))):
            return False
        if source.files is None:
            return True
        blocks = source.blocks([name])
        size = (blocks and blocks.total_bytes) or int(source.files.sizes.sum())
        return size > _MAX_PATH_BYTES_PER_ROW * len(source)

    @cached_property
    def _folders(self) -> tuple[Ints, Blobs] | None:
        """The first row and the folder of each of the source's files, if they are known."""
        files, starts = self.source.files, self.source.shard_starts()
        if files is None or starts is None or len(starts) != len(files) + 1:
            return None
        return starts, folders_of(files.originals)

    def folders(self, rows: Ints) -> Blobs | None:
        """Returns the folder of the table that holds each row."""
        if self._folders is None:
            return None
        starts, folders = self._folders
        return take(folders, locate_rows(starts, rows)[0])

    def load(
        self, paths: Blobs, rows: Ints, context: Context, may_be_content: bool, *, on_demand: bool
    ) -> Column:
        """Returns the files at paths that these rows hold, and rejects those that name none."""
        need = Need.HEADER if on_demand else Need.CONTENT
        found = self.resolver.find(paths, self.folders(rows), context.runtime, need, may_be_content)
        files = found.unread(context.runtime) if on_demand else found.read(context.runtime)
        for index, reason in found.problems.items():
            context.reject(index, reason)
        return files

    def read(self, columns: dict[str, Column], rows: Ints, reading: Reading) -> None:
        """Replaces the paths in columns that the source has read with their files."""
        for name, column in columns.items():
            if places := self.places.get(name):
                context = _context(reading.reject, name, reading.runtime)
                load = partial(self.load, on_demand=name in reading.on_demand)
                columns[name] = with_files(places, column, rows, context, load)

    def find(self, rows: Ints, fields: Sequence[str], ahead: bool) -> Iterator[tuple[str, Found]]:
        """Looks up the files of each field, and yields it with them. Bad rows are ignored.

        With `ahead`, remote files are downloaded as they are looked up.
        """
        if not (names := [name for name in fields if name in self.path_fields]) or not len(rows):
            return
        collected: dict[str, list[tuple[Blobs, Ints]]] = {name: [] for name in names}

        def collect(name: str, paths: Blobs, rows: Ints, *_: object) -> Column:
            collected[name].append((paths, rows))
            return paths

        for start in range(0, len(rows), _ROWS_PER_READ):
            piece = rows[start : start + _ROWS_PER_READ]
            for name, column in self.source.read(piece, names, Reading(_ignore, INLINE)).items():
                context = _context(_ignore, name, INLINE)
                with_files(self.places[name], column, piece, context, partial(collect, name))
        for name, pieces in collected.items():
            if pieces:
                paths, path_rows = map(concat, zip(*pieces, strict=True))
                later = Need.HEADER_LATER if name in self.on_demand else Need.CONTENT_LATER
                need = later if ahead else Need.NOTHING
                yield name, self.resolver.find(paths, self.folders(path_rows), INLINE, need, True)


class LinkedRead(NamedTuple):
    """The rows and fields that a request will read from one source, with its files."""

    linked: LinkedFiles
    rows: Ints
    fields: Sequence[str]

    def version_digest(self) -> str:
        """Returns a hash that changes when one of the files does. It looks up every file."""
        fields = self.linked.find(self.rows, self.fields, ahead=False)
        return "".join(found.version_digest() for _, found in fields)


def _ignore(index: int, reason: str, field: str | None = None) -> None:
    pass


def _context(reject: Reject, name: str, runtime: Runtime) -> Context:
    """Returns a context for finding files, which takes no random keys."""
    return Context(partial(reject, field=name), lambda: np.empty(0, np.uint64), runtime=runtime)
