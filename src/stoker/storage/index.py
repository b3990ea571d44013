"""Indexes: named arrays and a little JSON in one cached, memory-mapped file.

The file holds the arrays, each at a multiple of 64 bytes; then a JSON footer that says where they
are; then the footer's length (u64), its CRC-32 (u32) and `_MAGIC`, whose last byte is the version
of this container. Each kind of index has a version of its own, which is part of the file's name.
An index that is missing, stale, cut or of another version is built again from the data.
"""

from __future__ import annotations

import json
import logging
import shutil
import struct
import tempfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, BinaryIO, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Bytes, Ints
from stoker.errors import StorageError
from stoker.storage.cache import cache_root, locked, replacing
from stoker.storage.files import Files, digest
from stoker.storage.mapped import map_file
from stoker.storage.shelf import Shelf

log = logging.getLogger("stoker")

_LARGEST_COPY = 1 << 30
_MAGIC = b"STOKERI\x01"
_TRAILER = struct.Struct("<QI8s")


class Subject(Protocol):
    """What an index is made from: `Files`, or something that is read from files."""

    @property
    def shelf(self) -> Shelf | None: ...
    def __len__(self) -> int: ...
    def label(self, number: int) -> str: ...
    def place_digest(self) -> str: ...
    def version_digest(self) -> str: ...


class IndexWriter:
    """Collects arrays piece by piece on disk, so building takes no more memory than one piece."""

    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self._folder, self._cleanup = folder, cleanup
        self._spills: dict[str, tuple[IO[bytes], np.dtype[Any]]] = {}

    def append(self, name: str, values: NDArray[Any]) -> None:
        """Adds to the flat array `name`, whose dtype is that of its first piece."""
        if name not in self._spills:
            file = self._cleanup.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
            self._spills[name] = file, values.dtype
        spill, dtype = self._spills[name]
        spill.write(np.ascontiguousarray(values.astype(dtype, casting="safe", copy=False)).data)

    def finish(self, file: BinaryIO, footer: dict[str, Any]) -> None:
        arrays = {}
        for name, (spill, dtype) in self._spills.items():
            file.write(bytes(-file.tell() % 64))
            arrays[name] = dtype.str, spill.tell() // dtype.itemsize, file.tell()
            spill.seek(0)
            shutil.copyfileobj(spill, file, 1 << 20)
            spill.close()
        text = json.dumps({**footer, "arrays": arrays}).encode()
        file.write(text + _TRAILER.pack(len(text), zlib.crc32(text), _MAGIC))


# `build(files, writer, **options)` appends arrays and returns the index's JSON `meta`. It must
# be picklable, because an index is pickled as the way to get it.
Build: TypeAlias = Callable[..., dict[str, Any]]


class Index:
    """`index[name]` is a read-only array, and `index.meta` what the builder returned."""

    def __init__(self, path: Path, recipe: tuple[Any, ...]) -> None:
        self.path, self._recipe = path, recipe
        data = map_file(path)
        self._read_footer(lambda count: bytes(data[-count:]))
        self._arrays = {
            name: np.frombuffer(data, dtype, count, offset)
            for name, (dtype, count, offset) in self.footer["arrays"].items()
        }

    def _read_footer(self, tail: Callable[[int], bytes]) -> None:
        size, checksum, magic = _TRAILER.unpack(tail(_TRAILER.size))
        text = tail(_TRAILER.size + size)[: -_TRAILER.size] if magic == _MAGIC else b""
        if zlib.crc32(text) != checksum:
            raise ValueError("damaged footer")
        self.footer: dict[str, Any] = json.loads(text)
        self.meta: dict[str, Any] = self.footer["meta"]

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[name]

    def take(self, name: str, places: Ints) -> NDArray[Any]:
        """`index[name][places]`, which a `FarIndex` finds without fetching the whole array."""
        return self._arrays[name][places]

    def __reduce__(self) -> tuple[Any, ...]:
        return open_index, self._recipe


class FarIndex(Index):
    """An index that stays in its bucket, and is read in pieces as data is."""

    def __init__(self, file: Files, path: Path, recipe: tuple[Any, ...]) -> None:
        self.path, self._recipe, self._file, self._arrays = path, recipe, file, {}
        size = int(file.sizes[0])
        self._read_footer(lambda n: self._read([max(size - n, 0)], min(n, size)).tobytes())

    def _read(self, starts: Any, length: int) -> Bytes:
        numbers = np.zeros(len(starts), np.int64)
        return self._file.read(numbers, starts, numbers + length).data

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._arrays:
            dtype, count, offset = self.footer["arrays"][name]
            self._arrays[name] = self._read([offset], count * np.dtype(dtype).itemsize).view(dtype)
        return self._arrays[name]

    def take(self, name: str, places: Ints) -> NDArray[Any]:
        dtype, _, offset = self.footer["arrays"][name]
        width = np.dtype(dtype).itemsize
        return self._read(offset + places * width, width).view(dtype)


def find_index(
    kind: str, version: int, files: Subject, build: Build, options: dict[str, Any] | None = None
) -> Index | None:
    """A fresh index from the cache or from the cluster's shelf, if there is one."""
    recipe, path = (kind, version, files, build, options), _path(kind, version, files, options)
    if (index := _load(path, recipe)) or files.shelf is None:
        return index
    with locked(path):
        return _load(path, recipe) or _from_shelf(_shelved(path, files), path, recipe)


def open_index(
    kind: str,
    version: int,
    files: Subject,
    build: Build,
    options: dict[str, Any] | None = None,
    piecemeal: bool = False,
    fit: Callable[[Index], bool] = bool,
) -> Index:
    """The index of these files with these JSON options: found, or built by one process of many.

    With `piecemeal`, the caller uses `Index.take` on the long arrays. A stored index that is not
    `fit` is built again, and replaced on the shelf too.
    """
    recipe = kind, version, files, build, options, piecemeal
    path = _path(kind, version, files, options)
    shelved = None
    if not ((index := _load(path, recipe)) and fit(index)):
        with locked(path):
            if not ((index := _load(path, recipe)) and fit(index)):
                shelved = _shelved(path, files)
                if (index := _from_shelf(shelved, path, recipe, piecemeal)) and fit(index):
                    if index.path != path:
                        path.unlink(missing_ok=True)  # An unfit one here would be found first.
                    return index
                _write(path, kind, files, build, options)
                index = Index(path, recipe)
    if files.shelf is not None:
        try:
            files.shelf.publish(_shelf_name(path, files), path, overwrite=shelved is not None)
        except StorageError as error:
            log.warning("The index is kept on this machine only. %s", error)
    return index


def _load(path: Path, recipe: tuple[Any, ...], far: Files | None = None) -> Index | None:
    try:
        index = Index(path, recipe) if far is None else FarIndex(far, path, recipe)
    except StorageError:
        raise
    except (OSError, ValueError, struct.error):
        return None
    return index if index.footer["stamp"] == recipe[2].version_digest() else None


def _shelved(path: Path, files: Subject) -> Path | Files | None:
    return None if files.shelf is None else files.shelf.find(_shelf_name(path, files))


def _from_shelf(
    found: Path | Files | None, path: Path, recipe: tuple[Any, ...], piecemeal: bool = False
) -> Index | None:
    """A shared folder's file is mapped where it is. An object is copied to `path`, if not huge."""
    if found is None:
        return None
    if isinstance(found, Path):
        return _load(found, recipe)
    if piecemeal and found.sizes[0] > _LARGEST_COPY:
        return _load(path, recipe, found)
    with found.open(0) as source, replacing(path) as copy:
        shutil.copyfileobj(source, copy, 4 << 20)
    return _load(path, recipe)


def _write(
    path: Path, kind: str, files: Subject, build: Build, options: dict[str, Any] | None
) -> None:
    with ExitStack() as cleanup:
        writer = IndexWriter(path.parent, cleanup)
        meta = build(files, writer, **(options or {}))
        about = {"kind": kind, "source": files.label(0), "files": len(files)}
        with replacing(path) as file:
            writer.finish(file, {**about, "stamp": files.version_digest(), "meta": meta})


def _shelf_name(path: Path, files: Subject) -> str:
    return f"{path.name}-{files.version_digest()}"


def _path(kind: str, version: int, files: Subject, options: dict[str, Any] | None) -> Path:
    name = digest(files.place_digest().encode(), json.dumps(options or {}, sort_keys=True).encode())
    return cache_root() / "indexes" / f"{kind}-v{version}-{name}"
