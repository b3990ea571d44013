"""The stores that hold a dataset's bytes: files, memory and SageMaker pipes."""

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

PathLike: TypeAlias = str | os.PathLike[str]
Predicate: TypeAlias = Callable[[str], bool]


class Compression(Enum):
    """How a store is compressed.

    `INFER` uses the suffix. `GZIP` also reads zlib data and concatenated gzip members. Opening a
    store with `BZIP2` or `ZIP` raises `NotSupportedError`.
    """

    NONE = 0
    INFER = 1
    GZIP = 2
    BZIP2 = 3
    ZIP = 4


class DataStore:
    """A source of bytes. A subclass implements `open_read`, and usually `id`."""

    def open_read(self) -> InputStream:
        """Returns a new stream that reads the store from its start."""
        raise NotImplementedError

    @property
    def id(self) -> str:
        """The store's name in messages. Stores with the same `id` are equal."""
        return f"{type(self).__name__}@{id(self):#x}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DataStore) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"


class CompressibleStore(DataStore):
    """A store that decompresses its stream. `Compression.INFER` uses the suffix of `name`."""

    def __init__(self, id: str, compression: Compression, name: str | None = None) -> None:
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
    """A local file.

    Args:
        path: The file's path.
        memory_map: Whether to map the file into memory instead of reading it.
        compression: How the file is compressed. The default infers it from the suffix.

    Example:
        >>> from stoker.compat import mlio
        >>> with mlio.File("imagenet/train-000.tar").open_read() as stream:
        ...     len(stream.read(512))
        512
    """

    def __init__(
        self, path: PathLike, memory_map: bool = True, compression: Compression = Compression.INFER
    ) -> None:
        super().__init__(os.fspath(path), compression, os.fspath(path))
        self._path, self._memory_map = Path(path), memory_map

    def _open(self) -> InputStream:
        if self._memory_map and self._path.stat().st_size:  # An empty file cannot be mapped.
            return MemoryStream(map_file(self._path))
        return FileStream(self._path.open("rb", buffering=0))


class InMemoryStore(CompressibleStore):
    """Bytes in memory.

    Args:
        buf: Any contiguous buffer. It is not copied.
        compression: How the bytes are compressed.

    Raises:
        NotSupportedError: If `compression` is `INFER`, since there is no suffix.

    Example:
        >>> from stoker.compat import mlio
        >>> bytes(mlio.InMemoryStore(b"abc").open_read().read(2))
        b'ab'
    """

    def __init__(self, buf: Any, compression: Compression = Compression.NONE) -> None:
        self._data = memoryview(buf).cast("B")
        super().__init__(f"memory@{id(buf):#x}", compression)

    def _open(self) -> InputStream:
        return MemoryStream(self._data)


class SageMakerPipe(CompressibleStore):
    """A SageMaker channel in Pipe mode, which is read as its data arrives.

    Each `open_read` opens the channel's next FIFO: `path_0`, `path_1` and so on.

    Args:
        path: The channel's path, without the number.
        timeout: How long to wait for the FIFO or for data before raising `TimeoutError`, as a
            `timedelta` or in seconds.
        fifo_id: The number of the first FIFO. None means 0.
        compression: How the data is compressed.

    Raises:
        NotSupportedError: If `compression` is `INFER`, since there is no suffix.

    Example:
        >>> from stoker.compat import mlio
        >>> mlio.SageMakerPipe("/opt/ml/input/data/train", timeout=300)
        <SageMakerPipe /opt/ml/input/data/train>
    """

    def __init__(
        self,
        path: PathLike,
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
    paths: PathLike | Sequence[PathLike] | None = None,
    pattern: str | None = "",
    predicate: Predicate | None = None,
    memory_map: bool = True,
    compression: Compression = Compression.INFER,
    *,
    path: PathLike | None = None,
) -> list[File]:
    """Lists local files recursively.

    Args:
        paths: A file or a folder, or a list of them.
        pattern: A glob that the whole path must match.
        predicate: A function of the path that returns whether to keep the file.
        memory_map: Whether the files are mapped into memory when they are read.
        compression: The compression of every file.
        path: Another name for `paths`.

    Returns:
        The files under each path in turn, in natural order, so that `2.csv` precedes `10.csv`.

    Raises:
        FileNotFoundError: If a path does not exist.
        ValueError: Unless exactly one of `paths` and `path` is given.

    Example:
        >>> from stoker.compat import mlio
        >>> mlio.list_files("imagenet", "*-000.tar")
        [<File imagenet/train-000.tar>]
    """
    roots = as_list("paths", paths, path)
    file_paths = (
        name for root in roots for name in filter_and_sort(_files_under(root), pattern, predicate)
    )
    return [File(name, memory_map, compression) for name in file_paths]


def as_list(option: str, plural: Any, singular: Any) -> list[str]:
    """Returns as a list an argument that has two names in MLIO, such as `paths` and `path`."""
    if (plural is None) == (singular is None):
        raise OptionError(f"Pass either {option} or {option[:-1]}.")
    given = singular if plural is None else plural
    return [
        os.fspath(item) for item in ([given] if isinstance(given, str | os.PathLike) else given)
    ]


def filter_and_sort(
    names: Iterable[str], pattern: str | None, predicate: Predicate | None
) -> list[str]:
    matching = (name for name in names if fnmatchcase(name, pattern or "*"))
    return sorted(filter(predicate, matching), key=_natural_sort_key)


def _files_under(root: str) -> Iterator[str]:
    if os.path.isdir(root):
        yield from (name for name, _, _ in walk(root))
    else:
        os.stat(root)  # Raises if the file does not exist.
        yield root


def _natural_sort_key(path: str) -> list[list[tuple[str, int, str]]]:
    """Returns a sort key that compares folder by folder, and runs of digits as numbers."""
    return [
        [
            ("0", int(digits), digits) if digits else (other, 0, "")
            for digits, other in re.findall(r"([0-9]+)|(.)", part, re.DOTALL)
        ]
        for part in path.split("/")
    ]
