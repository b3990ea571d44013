"""Where a dataset's bytes are: files, memory and SageMaker's pipes."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from enum import Enum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeAlias

from stoker.compat.mlio.errors import NotSupportedError
from stoker.compat.mlio.streams import (
    FileStream,
    InflatedStream,
    InputStream,
    MemoryStream,
    PipeStream,
)
from stoker.errors import OptionError, check_choice, check_count
from stoker.storage.compression import SUFFIXES
from stoker.storage.local import walk
from stoker.storage.mapped import map_file

Place: TypeAlias = str | os.PathLike[str]
Predicate: TypeAlias = Callable[[str], bool]


class Compression(Enum):
    NONE = 0
    INFER = 1
    GZIP = 2
    BZIP2 = 3
    ZIP = 4


class DataStore:
    """A subclass gives `open_read` and `id`. Stores with the same id are equal."""

    def open_read(self) -> InputStream:
        raise NotImplementedError

    @property
    def id(self) -> str:
        return f"{type(self).__name__}@{id(self):#x}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DataStore) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"


class CompressibleStore(DataStore):
    def __init__(self, id: str, compression: Compression, name: str | None = None) -> None:
        """`name` has the suffix from which the compression can be inferred."""
        check_choice("compression", compression, Compression)
        if compression is Compression.INFER and name is None:
            raise NotSupportedError(f"{id} has no suffix to infer a compression from. Name one.")
        self._id, self._codec = id, compression.name.lower()
        if compression is Compression.INFER:
            suffix = os.path.splitext(name or "")[1].lower()
            self._codec = {**SUFFIXES, ".zip": "zip"}.get(suffix, "none")

    def _open(self) -> InputStream:
        raise NotImplementedError

    def open_read(self) -> InputStream:
        if self._codec not in ("none", "gzip", "zlib"):
            raise NotSupportedError(f"{self.id} is {self._codec} data. Unpack it, or use gzip.")
        return self._open() if self._codec == "none" else InflatedStream(self._open(), self.id)

    @property
    def id(self) -> str:
        return self._id


class File(CompressibleStore):
    def __init__(
        self, path: Place, memory_map: bool = True, compression: Compression = Compression.INFER
    ) -> None:
        super().__init__(os.fspath(path), compression, os.fspath(path))
        self._path, self._memory_map = Path(path), memory_map

    def _open(self) -> InputStream:
        if self._memory_map and self._path.stat().st_size:  # An empty file cannot be mapped.
            return MemoryStream(map_file(self._path))
        return FileStream(self._path.open("rb", buffering=0))


class InMemoryStore(CompressibleStore):
    def __init__(self, buf: Any, compression: Compression = Compression.NONE) -> None:
        self._data = memoryview(buf).cast("B")
        super().__init__(f"memory@{id(buf):#x}", compression)

    def _open(self) -> InputStream:
        return MemoryStream(self._data)


class SageMakerPipe(CompressibleStore):
    """Each opening reads the next FIFO of the channel: `path_0`, `path_1` and so on."""

    def __init__(
        self,
        path: Place,
        timeout: timedelta | float = timedelta(seconds=60),
        fifo_id: int | None = None,
        compression: Compression = Compression.NONE,
    ) -> None:
        super().__init__(os.fspath(path), compression)
        self._timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        self._fifo_id = check_count("fifo_id", fifo_id or 0, 0)

    def _open(self) -> InputStream:
        stream = PipeStream(f"{self.id}_{self._fifo_id}", self._timeout)
        self._fifo_id += 1
        return stream


def list_files(
    paths: Place | Sequence[Place] | None = None,
    pattern: str | None = "",
    predicate: Predicate | None = None,
    memory_map: bool = True,
    compression: Compression = Compression.INFER,
    *,
    path: Place | None = None,
) -> list[File]:
    """The files under each path in natural order, where the whole path matches `pattern`."""
    roots = one_or_many("paths", paths, path)
    found = (name for root in roots for name in chosen(_files_under(root), pattern, predicate))
    return [File(name, memory_map, compression) for name in found]


def one_or_many(option: str, many: Any, one: Any) -> list[str]:
    """MLIO's listings have two signatures, which name their first argument differently."""
    if (many is None) == (one is None):
        raise OptionError(f"Pass either {option} or {option[:-1]}.")
    given = one if many is None else many
    return [os.fspath(one) for one in ([given] if isinstance(given, str | os.PathLike) else given)]


def chosen(names: Iterable[str], pattern: str | None, predicate: Predicate | None) -> list[str]:
    matching = (name for name in names if fnmatchcase(name, pattern or "*"))
    return sorted(filter(predicate, matching), key=_natural)


def _files_under(root: str) -> Iterator[str]:
    if os.path.isdir(root):
        yield from (name for name, _, _ in walk(root))
    else:
        os.stat(root)
        yield root


def _natural(path: str) -> list[list[tuple[str, int, str]]]:
    """Folder by folder, with runs of digits compared as numbers."""
    return [
        [
            ("0", int(digits), digits) if digits else (other, 0, "")
            for digits, other in re.findall(r"([0-9]+)|(.)", part, re.DOTALL)
        ]
        for part in path.split("/")
    ]
