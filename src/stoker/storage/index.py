"""Indexes: named arrays and a little JSON, kept in the cache and perhaps in an `index_dir`.

Each kind of index has a version, which is part of the file's name. An index that is missing, stale
or of another version is built again from the data. So is one that proves damaged while in use.
"""

from __future__ import annotations

import json
import logging
import shutil
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints
from stoker.errors import StorageError
from stoker.storage.cache import atomic_write, cache_root, lock_entry
from stoker.storage.files import Files, digest
from stoker.storage.freshness import SAMPLES, LocalFiles
from stoker.storage.index_file import LAYOUT, DamagedIndexError, IndexFile, RemoteIndexFile
from stoker.storage.index_file import IndexWriter as IndexWriter
from stoker.storage.index_store import IndexStore
from stoker.storage.mapped import map_file, map_open

log = logging.getLogger("stoker")

_LARGEST_COPY = 1 << 30


class Subject(Protocol):
    """What an index is made from, if that is not `Files` but something that is read from files."""

    @property
    def index_store(self) -> IndexStore | None: ...
    def __len__(self) -> int: ...
    def label(self, number: int) -> str: ...
    def file_lists(self) -> list[Files]: ...
    def path_digest(self) -> str: ...
    def version_digest(self) -> str: ...


# `build(files, writer, **options)` appends arrays and returns the index's JSON `meta`. It must
# give the same arrays for the same data. It must also be picklable, because an index is pickled
# as the way to get it.
Build: TypeAlias = Callable[..., dict[str, Any]]


@dataclass(frozen=True)
class _Recipe:
    kind: str
    version: int
    files: Files | Subject
    build: Build
    options: dict[str, Any]
    piecemeal: bool = False


class Index:
    """`index[name]` is a read-only array, and `index.meta` what the builder returned.

    `index[name]` checks all of the array on first use. For a long one, use `take` and `length`.
    """

    def __init__(self, file: IndexFile, recipe: _Recipe) -> None:
        self._file, self._recipe = file, recipe
        self.path: Path = file.path
        self.meta: dict[str, Any] = file.footer["meta"]
        # Names this index of these files, for keys to what is kept in memory.
        self.token = f"{file.path.name}-{file.checksum}-{digest(file.signatures().tobytes())}"

    def __getitem__(self, name: str) -> NDArray[Any]:
        array = self._file.sound.get(name)
        return self._read(lambda file: file.whole(name)) if array is None else array

    def take(self, name: str, places: Ints) -> NDArray[Any]:
        """`index[name][places]`, for which only the blocks that hold them are read and checked."""
        array = self._file.sound.get(name)
        return self._read(lambda file: file.take(name, places)) if array is None else array[places]

    def length(self, name: str) -> int:
        return int(self._file.footer["arrays"][name][1])

    def _read(self, read: Callable[[IndexFile], NDArray[Any]]) -> NDArray[Any]:
        # An object in a bucket also fails to be read once another machine has repaired it.
        with suppress(DamagedIndexError, StorageError):
            return read(self._file)
        self._file = _same_again(self._recipe, self._file.checksum, read)
        return read(self._file)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._recipe, self._file.checksum)


class MemoryIndex:
    """An index that stays in memory."""

    def __init__(self, subject: Subject, build: Build, options: dict[str, Any]) -> None:
        self._pieces: dict[str, list[NDArray[Any]]] = defaultdict(list)
        self.meta = build(subject, self, **options)
        self._arrays = {name: np.concatenate(self._pieces.pop(name)) for name in [*self._pieces]}

    def append(self, name: str, values: NDArray[Any]) -> None:
        self._pieces[name].append(values)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[name]

    def take(self, name: str, places: Ints) -> NDArray[Any]:
        return self._arrays[name][places]

    def length(self, name: str) -> int:
        return len(self._arrays[name])


def open_index(
    kind: str,
    version: int,
    files: Files | Subject,
    build: Build,
    options: dict[str, Any] | None = None,
    piecemeal: bool = False,
    fit: Callable[[IndexFile], bool] = bool,
) -> Index:
    """The index of these files with these JSON options: found, or built by one process of many.

    With `piecemeal`, the caller uses `Index.take` on the long arrays. A stored index that is not
    `fit` is built again, and replaced on the shelf too.
    """
    entry = _Entry(recipe := _Recipe(kind, version, files, build, options or {}, piecemeal))

    def serves(file: IndexFile) -> bool:
        file.whole(SAMPLES)
        return entry.local.made(file) and fit(file)

    file = entry.find_or_build(serves)
    entry.local.watch(entry.local.signatures, file.whole(SAMPLES))
    entry.local.remember(file)
    return Index(file, recipe)


def find_index(
    kind: str, version: int, files: Files, options: dict[str, Any] | None = None
) -> IndexFile | None:
    """A stored index whose records check themselves against the data, if there is one.

    Such an index cannot mislead, so one of an earlier layout or of earlier data is given too.
    """
    entry = _Entry(_Recipe(kind, version, files, dict, options or {}))
    kept = entry.load(entry.path)
    if files.index_store is None or (kept and kept.footer["stamp"] == entry.version):
        return kept
    with lock_entry(entry.path):
        if (kept := entry.load(entry.path)) and kept.footer["stamp"] == entry.version:
            return kept
        found = files.index_store.find(entry.shelf_name(LAYOUT)) or files.index_store.find(
            entry.shelf_name(1)
        )
        return entry.load(found) or kept


def _unpickled(recipe: _Recipe, checksum: str) -> Index:
    """A worker does not look at the files here. Each is compared when it is first read."""
    file = _same_again(recipe, checksum, lambda file: None)
    _Entry(recipe).local.watch(file.signatures(), file.whole(SAMPLES))
    return Index(file, recipe)


def _same_again(recipe: _Recipe, checksum: str, use: Callable[[IndexFile], object]) -> IndexFile:
    """A file with this checksum, on which `use` meets no damage."""

    def serves(file: IndexFile) -> bool:
        if same := file.checksum == checksum:
            file.whole(SAMPLES)
            use(file)
        return same

    file = _Entry(recipe).find_or_build(serves)
    if file.checksum != checksum:
        raise StorageError(
            f"{recipe.files.label(0)}, or other data of its dataset, has changed since it was "
            "indexed. Open the dataset again."
        )
    return file


class _Entry:
    """The places where one index is kept, and the making of it."""

    def __init__(self, recipe: _Recipe) -> None:
        self._recipe, files = recipe, recipe.files
        options = json.dumps(recipe.options, sort_keys=True)
        name = digest(files.path_digest().encode(), options.encode())
        self.path = cache_root() / "indexes" / f"{recipe.kind}-v{recipe.version}-{name}"
        self.version = files.version_digest()
        lists = [files] if isinstance(files, Files) else files.file_lists()
        self.local = LocalFiles(lists, self.path, self.version)

    def shelf_name(self, layout: int) -> str:
        """Releases that share a shelf do not replace each other's entries."""
        return f"{self.path.name}-{self.version}" + (f"-{layout}" if layout > 1 else "")

    def find_or_build(self, serves: Callable[[IndexFile], bool]) -> IndexFile:
        index_store, name = self._recipe.files.index_store, self.shelf_name(LAYOUT)
        usable, overwrite = partial(self._usable, serves), False
        if not (file := usable(self.load(self.path))):
            with lock_entry(self.path):
                if not (file := usable(self.load(self.path))):
                    found = None if index_store is None else index_store.find(name)
                    if file := usable(shelved := self.load(found)):
                        if isinstance(found, Path) or isinstance(file, RemoteIndexFile):
                            self.path.unlink(missing_ok=True)  # It would be tried first each time.
                        return file
                    file = self._build()
                    # Others may be reading the shelf's entry, so an equal one is left alone.
                    overwrite = found is not None and not _are_equal(shelved, file)
        if index_store is not None and self.path.exists():  # The cache may have been cleared.
            try:
                index_store.publish(name, self.path, overwrite)
            except StorageError as error:
                log.warning("The index is kept on this machine only. %s", error)
        return file

    def _usable(
        self, serves: Callable[[IndexFile], bool], file: IndexFile | None
    ) -> IndexFile | None:
        with suppress(DamagedIndexError):
            if file and (file.layout, file.footer["stamp"]) == (LAYOUT, self.version):
                return file if serves(file) else None
        return None

    def load(self, place: Path | Files | None) -> IndexFile | None:
        """A file is mapped where it is. An object is copied into the cache, if it is not huge."""
        with suppress(DamagedIndexError):
            if isinstance(place, Path):
                with suppress(OSError):
                    return IndexFile(place, map_file(place))
            elif place is not None and place.sizes[0]:
                if self._recipe.piecemeal and place.sizes[0] > _LARGEST_COPY:
                    return RemoteIndexFile(self.path, place)
                with place.open(0) as source, atomic_write(self.path) as copy:
                    shutil.copyfileobj(source, copy, 4 << 20)
                    copy.flush()
                    return IndexFile(self.path, map_open(copy))
        return None

    def _build(self) -> IndexFile:
        recipe, files = self._recipe, self._recipe.files
        # The files are looked at first, so that a change during the build is noticed.
        signatures, samples = self.local.signatures, self.local.samples
        self.local.watch(signatures, samples)
        with ExitStack() as cleanup:
            writer = IndexWriter(self.path.parent, cleanup)
            meta = recipe.build(files, writer, **recipe.options)
            writer.append(SAMPLES, samples)
            about = {"kind": recipe.kind, "source": files.label(0), "files": len(files)}
            with atomic_write(self.path) as file:
                writer.finish(file, {**about, "stamp": self.version, "meta": meta}, signatures)
                return IndexFile(self.path, map_open(file), just_written=True)


def _are_equal(old: IndexFile | None, new: IndexFile) -> bool:
    if old is None or old.damaged:
        return False
    return (old.checksum, old.footer["meta"]) == (new.checksum, new.footer["meta"])
