"""Indexes: named arrays with JSON metadata, stored in the cache and in the `index_dir` if set.

Each kind of index has a version, which is part of the file's name. An index that is missing, stale
or of another version is built again from the data. So is one that turns out to be damaged while it
is in use.

The layout is the version of the file format that all kinds of index share. A data file's signature
is a hash of its size, times and inode number, so it changes whenever the file is written.
"""

from __future__ import annotations

import json
import logging
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints
from stoker.errors import StokerError, StorageError
from stoker.storage.cache import atomic_write, cache_root, lock_entry
from stoker.storage.claims import Claims, State
from stoker.storage.expanded import MEASUREMENTS, ExpandedFiles
from stoker.storage.files import Files, SharedIndexes, digest
from stoker.storage.freshness import CONTENT_HASHES, LocalFiles
from stoker.storage.index_file import (
    LAYOUT,
    DamagedIndexError,
    HelpEnded,
    HelperWriter,
    IndexFile,
    RemoteIndex,
)
from stoker.storage.index_file import IndexWriter as IndexWriter
from stoker.storage.mapped import map_file, map_open
from stoker.storage.part_folders import shared_folder
from stoker.storage.part_store import FOLDER
from stoker.storage.scans import is_worth_sharing
from stoker.storage.signatures import signature_of

log = logging.getLogger("stoker")

# A remote index above this size is read in place, if its reader allows that.
_MAX_DOWNLOAD_BYTES = 1 << 30
# An index that took longer than this to build is flushed to the disk. If a crash of the machine
# damages another one, its checksums show that.
_SYNC_SECONDS = 10


class DerivedData(Protocol):
    """Data that is computed from files, such as a view of a dataset, and can be indexed."""

    @property
    def index_store(self) -> SharedIndexes | None: ...
    def __len__(self) -> int: ...
    def label(self, number: int) -> str: ...
    def file_lists(self) -> list[Files]: ...
    def path_digest(self) -> str: ...
    def version_digest(self) -> str: ...


# `build(files, writer, **options)` appends arrays and returns the index's JSON `meta`. It must
# give the same arrays for the same data. It must also be picklable, because a pickled index holds
# the instructions to find or rebuild it, and not its arrays.
Build: TypeAlias = Callable[..., dict[str, Any]]


@dataclass(frozen=True)
class _IndexSpec:
    """Everything that is needed to find an index or to build it."""

    kind: str
    version: int
    files: Files | DerivedData
    build: Build
    options: dict[str, Any]
    partial_reads: bool = False
    by_shard: bool = False


class Index:
    """A stored index. `index[name]` is a read-only array, and `meta` is the builder's result.

    `index[name]` verifies the checksums of the whole array on first use. For a long array, use
    `take` and `length` instead.
    """

    def __init__(self, file: IndexFile, spec: _IndexSpec) -> None:
        self._file, self._spec = file, spec
        self.path: Path = file.path
        self.meta: dict[str, Any] = file.footer["meta"]
        # Identifies this index and its files, for use in the keys of in-memory caches.
        self.token = f"{file.path.name}-{file.checksum}-{digest(file.signatures().tobytes())}"

    def __getitem__(self, name: str) -> NDArray[Any]:
        array = self._file.verified.get(name)
        return self._read(lambda file: file.whole(name)) if array is None else array

    def take(self, name: str, positions: Ints) -> NDArray[Any]:
        """Returns `index[name][positions]`, and verifies only the blocks that hold those items."""
        if (array := self._file.verified.get(name)) is not None:
            return array[positions]
        return self._read(lambda file: file.take(name, positions))

    def length(self, name: str) -> int:
        return int(self._file.footer["arrays"][name][1])

    def _read(self, read: Callable[[IndexFile], NDArray[Any]]) -> NDArray[Any]:
        """Calls `read` on the file. If the file is damaged, rebuilds it and tries once more."""
        # A remote index raises StorageError after another machine has repaired and replaced it.
        with suppress(DamagedIndexError, StorageError):
            return read(self._file)
        self._file = _reload(self._spec, self._file.checksum, read)
        return read(self._file)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._spec, self._file.checksum)


class MemoryIndex:
    """An index that is built in memory and never stored."""

    def __init__(self, data: DerivedData, build: Build, options: dict[str, Any]) -> None:
        self._pieces: dict[str, list[NDArray[Any]]] = defaultdict(list)
        self.meta = build(data, self, **options)
        self._arrays = {name: np.concatenate(self._pieces.pop(name)) for name in [*self._pieces]}

    def append(self, name: str, values: NDArray[Any]) -> None:
        self._pieces[name].append(values)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[name]

    def take(self, name: str, positions: Ints) -> NDArray[Any]:
        return self._arrays[name][positions]

    def length(self, name: str) -> int:
        return len(self._arrays[name])


def open_index(
    kind: str,
    version: int,
    files: Files | DerivedData,
    build: Build,
    options: dict[str, Any] | None = None,
    partial_reads: bool = False,
    accept: Callable[[IndexFile], bool] = bool,
    by_shard: bool = False,
) -> Index:
    """Finds the index of these files and JSON options, or builds it.

    If several processes need the same index, one builds it while the others wait. `by_shard` says
    that `build` reads the files through `scans.scan_shards` or `scan_pieces`. The others then take
    a share of that work, on other machines too if there is an `index_dir`.

    `partial_reads` says that the caller reads long arrays only through `Index.take`, so a huge
    remote index need not be downloaded. A stored index for which `accept` returns false is built
    again, and is replaced in the `index_dir` too.
    """
    spec = _IndexSpec(kind, version, files, build, options or {}, partial_reads, by_shard)
    entry = _CacheEntry(spec)

    def is_valid(file: IndexFile) -> bool:
        file.whole(CONTENT_HASHES)  # This raises if the hashes are damaged.
        if isinstance(files, ExpandedFiles):
            file.whole(MEASUREMENTS)
        return entry.sources.match(file) and accept(file)

    file = entry.find_or_build(is_valid)
    if isinstance(files, ExpandedFiles):
        files.load_measurements(file.whole(MEASUREMENTS))
    entry.sources.check_later_reads_against(entry.sources.signatures, file.whole(CONTENT_HASHES))
    entry.sources.remember_match(file)
    return Index(file, spec)


def find_index(
    kind: str, version: int, files: Files, options: dict[str, Any] | None = None
) -> IndexFile | None:
    """Returns a stored index if there is one, and never builds it.

    This is for indexes whose records are verified against the data when they are used. They cannot
    give a wrong result, so one with an older layout or for older data is returned too.
    """
    entry = _CacheEntry(_IndexSpec(kind, version, files, dict, options or {}))
    cached = entry.load(entry.path)
    if files.index_store is None or (cached and cached.footer["stamp"] == entry.data_digest):
        return cached
    with lock_entry(entry.path):
        if (cached := entry.load(entry.path)) and cached.footer["stamp"] == entry.data_digest:
            return cached
        find = files.index_store.find
        location = find(entry.shared_name(LAYOUT)) or find(entry.shared_name(1))
        return entry.load(location) or cached


def _unpickle(spec: _IndexSpec, checksum: str) -> Index:
    """Reopens an index in a worker. Each data file is checked later, when it is first read."""
    file = _reload(spec, checksum, lambda file: None)
    _CacheEntry(spec).sources.check_later_reads_against(
        file.signatures(), file.whole(CONTENT_HASHES)
    )
    return Index(file, spec)


def _reload(spec: _IndexSpec, checksum: str, read: Callable[[IndexFile], object]) -> IndexFile:
    """Finds the index with this checksum. It is rebuilt if `read` meets damage in it."""

    def is_valid(file: IndexFile) -> bool:
        if is_same := file.checksum == checksum:
            file.whole(CONTENT_HASHES)
            read(file)
        return is_same

    file = _CacheEntry(spec).find_or_build(is_valid)
    if file.checksum != checksum:
        raise StorageError(
            f"{spec.files.label(0)}, or other data of its dataset, has changed since it was "
            "indexed. Open the dataset again."
        )
    return file


class _CacheEntry:
    """Finds one index in the cache or the `index_dir`, or builds it and stores it in both."""

    def __init__(self, spec: _IndexSpec) -> None:
        self._spec, files = spec, spec.files
        options = json.dumps(spec.options, sort_keys=True)
        name = digest(files.path_digest().encode(), options.encode())
        self._kind = f"{spec.kind}-v{spec.version}"
        self.path = cache_root() / "indexes" / f"{self._kind}-{name}"
        # This changes when a data file does. The footer stores it as "stamp".
        self.data_digest = files.version_digest()
        lists = [files] if isinstance(files, Files) else files.file_lists()
        self.sources = LocalFiles(lists, self.path, self.data_digest)

    def shared_name(self, layout: int) -> str:
        """Returns the name in the `index_dir`, where indexes of several layouts can coexist."""
        return f"{self.path.name}-{self.data_digest}" + (f"-{layout}" if layout > 1 else "")

    def find_or_build(self, is_valid: Callable[[IndexFile], bool]) -> IndexFile:
        if_usable = partial(self._if_usable, is_valid)
        if not (file := if_usable(self.load(self.path))):
            # The file that was just found unusable does not count as another process's result.
            help_once = cache(partial(self._help, signature_of(self.path)))
            with lock_entry(self.path, if_busy=help_once):
                if not (file := if_usable(self.load(self.path))):
                    return self._take_shared_or_build(if_usable, help_once)
        self._publish(overwrite=False)
        return file

    def _take_shared_or_build(
        self, if_usable: Callable[[IndexFile | None], IndexFile | None], help: Callable[[], None]
    ) -> IndexFile:
        """Of the machines that need a large index at once, one builds it and the others help."""
        index_store, name = self._spec.files.index_store, self.shared_name(LAYOUT)
        with ExitStack() as stack:
            claims = None
            while True:
                location = None if index_store is None else index_store.find(name)
                if file := if_usable(shared := self.load(location)):
                    if isinstance(location, Path) or isinstance(file, RemoteIndex):
                        # Remove the unusable local entry, or every open would try it first.
                        self.path.unlink(missing_ok=True)
                    return file
                if not claims and (files := self._shareable_files):
                    folder = shared_folder(files, FOLDER)
                    claims = folder and stack.enter_context(Claims(folder))
                if not claims or claims.claim(f"{name}.claim") is not State.BUSY:
                    break
                help()
                claims.wait(f"{name}.claim")
            file = self._build()
            # Other machines may be reading the shared entry, so it is kept if it is equal.
            self._publish(overwrite=location is not None and not _have_same_content(shared, file))
            return file

    def _publish(self, overwrite: bool) -> None:
        index_store = self._spec.files.index_store
        if index_store is not None and self.path.exists():  # The cache may have been cleared.
            try:
                index_store.publish(self.shared_name(LAYOUT), self.path, overwrite)
            except StorageError as error:
                log.warning("The index is kept on this machine only. %s", error)

    @cached_property
    def _shareable_files(self) -> Files | None:
        """The files, if processes should divide the scan of them."""
        files = self._spec.files
        if self._spec.by_shard and isinstance(files, Files) and is_worth_sharing(files):
            return files
        return None

    def _help(self, old_signature: int) -> None:
        """Scans a share of the files, for the process that builds the index."""
        if (files := self._shareable_files) is None:
            return

        def is_finished() -> bool:
            store, name = files.index_store, self.shared_name(LAYOUT)
            return signature_of(self.path) not in (0, old_signature) or bool(
                store and store.find(name) is not None
            )

        # An error is left to the process that builds, which meets the errors in order.
        with suppress(HelpEnded, StokerError), ExitStack() as cleanup:
            if not is_finished():
                writer = HelperWriter(self._kind, cleanup, is_finished)
                self._spec.build(files, writer, **self._spec.options)

    def _if_usable(
        self, is_valid: Callable[[IndexFile], bool], file: IndexFile | None
    ) -> IndexFile | None:
        """Returns the file if it is current, undamaged and valid, and otherwise None."""
        with suppress(DamagedIndexError):
            if file and (file.layout, file.footer["stamp"]) == (LAYOUT, self.data_digest):
                return file if is_valid(file) else None
        return None

    def load(self, location: Path | Files | None) -> IndexFile | None:
        """Opens an index, or returns None if it is missing or damaged.

        A local file is memory-mapped in place. A remote one is downloaded into the cache, unless it
        is huge.
        """
        with suppress(DamagedIndexError):
            if isinstance(location, Path):
                with suppress(OSError):
                    return IndexFile(location, map_file(location))
            elif location is not None and location.sizes[0]:
                if self._spec.partial_reads and location.sizes[0] > _MAX_DOWNLOAD_BYTES:
                    return RemoteIndex(self.path, location)
                with location.open(0) as source, atomic_write(self.path) as copy:
                    shutil.copyfileobj(source, copy, 4 << 20)
                    copy.flush()
                    return IndexFile(self.path, map_open(copy))
        return None

    def _build(self) -> IndexFile:
        spec, files = self._spec, self._spec.files
        # Signatures and hashes are taken first, so that a change during the build is detected.
        signatures, hashes = self.sources.signatures, self.sources.hashes
        self.sources.check_later_reads_against(signatures, hashes)
        start = time.monotonic()
        with atomic_write(self.path, sync=False) as file, ExitStack() as cleanup:
            writer = IndexWriter(self._kind, file, self.path.parent, cleanup)
            meta = spec.build(files, writer, **spec.options)
            writer.append(CONTENT_HASHES, hashes)
            if isinstance(files, ExpandedFiles):
                writer.append(MEASUREMENTS, files.measurements())
            description = {"kind": spec.kind, "source": files.label(0), "files": len(files)}
            writer.finish({**description, "stamp": self.data_digest, "meta": meta}, signatures)
            if time.monotonic() > start + _SYNC_SECONDS:
                os.fsync(file.fileno())
            return IndexFile(self.path, map_open(file), just_written=True)


def _have_same_content(old: IndexFile | None, new: IndexFile) -> bool:
    if old is None or old.damaged:
        return False
    return (old.checksum, old.footer["meta"]) == (new.checksum, new.footer["meta"])
