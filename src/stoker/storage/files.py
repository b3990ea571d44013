"""An ordered list of files, stored in arrays so that millions of files need few objects."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Blobs, Bytes, Ints, offsets_of, take
from stoker.runtime import INLINE, Runtime

_Path = TypeVar("_Path", str, list[str])


class Extents(NamedTuple):
    """Byte ranges in a list of files, as three int64 arrays of equal length.

    Range `i` is the `lengths[i]` bytes at offset `starts[i]` of file `numbers[i]`. `Source.extents`
    returns this, so that a loader can download remote data before it is needed.

    Args:
        numbers: The number of each range's file in its `Files`.
        starts: The offset of each range, in bytes.
        lengths: The length of each range, in bytes.

    Example:
        >>> from stoker.extend import Extents
        >>> rows = np.array([0, 5])  # Two records of 48 bytes each, both in the first file.
        >>> extents = Extents(np.zeros_like(rows), rows * 48, np.full_like(rows, 48))
        >>> extents.starts.tolist()
        [0, 240]
    """

    numbers: Ints
    starts: Ints
    lengths: Ints


class Store(Protocol):
    """Reads local or remote files. It is picklable, and raises if a file has changed."""

    @property
    def remote(self) -> bool: ...

    def read(
        self, files: Files, numbers: Ints, starts: Ints, lengths: Ints, runtime: Runtime
    ) -> Bytes:
        """Returns the bytes of the ranges, concatenated."""

    def peek(self, files: Files, numbers: Ints, starts: Ints, lengths: Ints) -> Bytes:
        """Like `read`, but downloads only these bytes and does not cache them."""

    def open(self, files: Files, number: int) -> BinaryIO:
        """Opens one file as a buffered, seekable stream."""

    def local_path(self, files: Files, number: int) -> str:
        """Returns a local path with the file's content, for libraries that need one."""


class SharedIndexes(Protocol):
    """A place where machines share indexes. `index_store.IndexStore` implements it."""

    def find(self, name: str) -> Path | Files | None:
        """Returns the local path or the remote object of an index, if it exists."""

    def publish(self, name: str, path: Path, overwrite: bool) -> None:
        """Stores the file at `path` as the index `name`."""


@dataclass(frozen=True, eq=False)
class Files:
    """The files that the user named, with the same access to local and remote ones.

    Stoker creates this object and passes it to a format's opener. A file is identified by its
    number, from 0 to `len(files) - 1`. The public members are `sizes`, `remote`, `name`, `label`,
    `read`, `read_whole` and `open`; the others are internal. The object can be pickled, and used
    from several threads at once.

    Attributes:
        sizes: An int64 array with the size of each file in bytes.

    Example:
        >>> from pathlib import Path
        >>> from stoker.extend import Source, register_format
        >>> class WholeFiles(Source):
        ...     features = {"data": stoker.Raw()}
        ...
        ...     def __init__(self, files):
        ...         self.files = files
        ...
        ...     def __len__(self):
        ...         return len(self.files)
        ...
        ...     def read(self, rows, fields, reading):
        ...         return {"data": self.files.read_whole(rows, reading.runtime)}
        >>> register_format("whole-files", WholeFiles, suffixes=[".whole"])
        >>> _ = Path("a.whole").write_bytes(b"hello")
        >>> stoker.open("a.whole")[0]
        {'data': b'hello'}
    """

    store: Store
    # A file's absolute path or URL is `prefix` + its name. The prefix is empty or ends in "/".
    prefix: bytes
    names: Blobs
    sizes: Ints
    # A version for each file: its modification time in nanoseconds, or a hash of its ETag.
    stamps: Ints
    # Whether these are the contents of one folder, `prefix`, that the user named.
    is_folder: bool = False
    # The user's `index_dir`, where indexes of these files are shared with other machines.
    index_store: SharedIndexes | None = None
    # Whether a folder or a wildcard found these files, rather than the user naming each.
    searched: bool = False

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def remote(self) -> bool:
        """Whether any of the files is in object storage or on a web server."""
        return self.store.remote

    @property
    def originals(self) -> Files:
        """The files as they are stored, which differ from these if they are compressed."""
        return self

    @property
    def expanded(self) -> NDArray[np.bool_] | None:
        """A mask of the files that are expanded into the cache to be read, or None if none is."""
        return None

    def size(self, number: int) -> int:
        """Returns a file's size. While compressed files are being indexed, `sizes` may lack it."""
        return int(self.sizes[number])

    def read_head(self, number: int, size: int = 1 << 16) -> bytes:
        """Returns up to `size` bytes from the start of a file."""
        length = min(size, int(self.sizes[number]))
        return self.read(np.array([number]), np.zeros(1, np.int64), np.array([length]))[0]

    @property
    def root(self) -> str:
        return os.fsdecode(self.prefix)

    def name(self, number: int) -> str:
        """Returns a file's path relative to the opened folder.

        For a list or a pattern, the path is relative to the deepest folder that holds all the
        files.

        Args:
            number: The file's number.

        Returns:
            A name such as `"train/000.bin"`.

        Example:
            >>> def opener(files):
            ...     names = [files.name(number) for number in range(len(files))]
        """
        return os.fsdecode(self.names[number])

    def each_name(self) -> Iterator[str]:
        return map(os.fsdecode, self.names)

    def path(self, number: int) -> str:
        """Returns the absolute path or the URL that the file is read from."""
        return os.fsdecode(self.prefix + self.names[number])

    def label(self, number: int) -> str:
        """Returns the path or URL to show in messages about a file.

        This is the path that the user knows, even if the bytes are read from a copy in the cache. A
        URL holds no credentials.

        Args:
            number: The file's number.

        Returns:
            An absolute path or a URL.

        Example:
            >>> def describe(self, row):
            ...     return f"{self.files.label(0)}, record {row}"
        """
        return self.path(number)

    def find(self, name: str) -> int | None:
        """Returns the number of the file with this name, if there is one."""
        encoded_name = os.fsencode(name)
        candidates = np.flatnonzero(self.names.lengths == len(encoded_name)).tolist()
        return next((number for number in candidates if self.names[number] == encoded_name), None)

    def take(self, numbers: Iterable[int]) -> Files:
        """Returns the files with these numbers, in this order."""
        chosen = np.fromiter(numbers, np.int64)
        return replace(
            self,
            names=take(self.names, chosen),
            sizes=self.sizes[chosen],
            stamps=self.stamps[chosen],
        )

    def under(self, folder: str) -> Files:
        """Returns the files inside a sub-folder, with names relative to that sub-folder."""
        folder_prefix = os.fsencode(folder) + b"/"
        inside = self.take(i for i, name in enumerate(self.names) if name.startswith(folder_prefix))
        names = inside.names
        relative_names = Blobs(
            names.data, names.starts + len(folder_prefix), names.lengths - len(folder_prefix)
        )
        return replace(inside, prefix=self.prefix + folder_prefix, names=relative_names)

    def read(self, numbers: Ints, starts: Ints, lengths: Ints, runtime: Runtime = INLINE) -> Blobs:
        """Reads byte ranges. Ranges that are adjacent in a file are merged into one read.

        Args:
            numbers: The number of each range's file.
            starts: The offset of each range, in bytes.
            lengths: The length of each range, in bytes.
            runtime: Pass `reading.runtime` to read on the loader's threads. By default, the
                calling thread reads everything.

        Returns:
            `Blobs` with one value for each range, stored consecutively in a new buffer.

        Raises:
            StorageError: A file cannot be read, or has changed since it was opened.

        Example:
            >>> def read(self, rows, fields, reading):  # One file of 48-byte records.
            ...     ranges = np.zeros_like(rows), rows * 48, np.full_like(rows, 48)
            ...     return {"record": self.files.read(*ranges, reading.runtime)}
        """
        numbers, starts, lengths = (
            np.ascontiguousarray(array, np.int64) for array in (numbers, starts, lengths)
        )
        data = self.store.read(self, numbers, starts, lengths, runtime)
        return Blobs(data, offsets_of(lengths)[:-1], lengths)

    def read_whole(self, numbers: Ints, runtime: Runtime = INLINE) -> Blobs:
        """Reads whole files.

        Args:
            numbers: An array with the numbers of the files.
            runtime: Pass `reading.runtime` to read on the loader's threads. By default, the
                calling thread reads everything.

        Returns:
            `Blobs` with the content of each file.

        Raises:
            StorageError: A file cannot be read, or has changed since it was opened.

        Example:
            >>> def read(self, rows, fields, reading):  # Each file is one row.
            ...     return {"data": self.files.read_whole(rows, reading.runtime)}
        """
        return self.read(numbers, np.zeros_like(numbers), self.sizes[numbers], runtime)

    def read_bytes(self, number: int) -> bytes:
        return self.read_whole(np.array([number]))[0]

    def open(self, number: int) -> BinaryIO:
        """Opens a file for reading, for example to parse its header or to index it.

        Args:
            number: The file's number.

        Returns:
            A buffered, seekable binary file, which the caller closes. A remote file is
            downloaded as it is read.

        Raises:
            StorageError: The file cannot be read, or has changed since it was listed.

        Example:
            >>> def read_header(files):
            ...     with files.open(0) as file:
            ...         return file.read(16)
        """
        return self.store.open(self, number)

    def local_path(self, number: int) -> str:
        return self.store.local_path(self, number)

    def path_digest(self) -> str:
        """Returns a hash of the paths, which does not depend on the files' content."""
        return digest(self.prefix, b"\0".join(self.names))

    def version_digest(self) -> str:
        """Returns a hash of the sizes and stamps, which changes when a file does."""
        return digest(self.sizes.tobytes(), self.stamps.tobytes())

    def content_digest(self) -> str:
        """Returns a hash of the sizes and of sampled bytes. It does not depend on the paths.

        Saved loader states hold this hash, so it must never be computed differently.
        """
        numbers = digested_files(len(self))
        sampled = self.store.peek(self, *digested_extents(numbers, self.sizes[numbers]))
        return digest(self.sizes.astype("<i8").tobytes(), sampled.tobytes())


def digested_files(count: int) -> Ints:
    """Returns the evenly spaced files that `content_digest` samples, out of `count`."""
    sampled = min(count, 32)
    return np.arange(sampled) * (count - 1) // max(sampled - 1, 1)


def digested_extents(numbers: Ints, sizes: Ints) -> Extents:
    """Returns the evenly spaced pieces that `content_digest` takes from files of these sizes."""
    piece_bytes, pieces_per_file = 256, 4
    pieces = np.tile(np.arange(pieces_per_file), len(numbers))
    numbers, sizes = np.repeat(numbers, pieces_per_file), np.repeat(sizes, pieces_per_file)
    lengths = np.minimum(sizes, piece_bytes)
    return Extents(numbers, (sizes - lengths) * pieces // (pieces_per_file - 1), lengths)


def common_prefix(paths: Sequence[_Path]) -> _Path:
    """Returns the leading characters, or the leading components, that all the paths share."""
    first, last = min(paths), max(paths)  # Any difference shows between these two.
    pairs = enumerate(zip(first, last, strict=False))
    return first[: next((i for i, (a, b) in pairs if a != b), len(first))]


def is_hidden(name: str) -> bool:
    """Whether any part of a relative path starts with a dot."""
    return name.startswith(".") or "/." in name


def digest(*parts: bytes) -> str:
    """Returns a 128-bit hash of a sequence of byte strings, in hexadecimal."""
    hasher = hashlib.blake2b(digest_size=16)
    for part in parts:
        hasher.update(len(part).to_bytes(8, "little"))
        hasher.update(part)
    return hasher.hexdigest()
