"""An ordered list of files, held without a Python object for each."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Protocol

import numpy as np

from stoker.columns import Blobs, Bytes, Ints, offsets_of, take
from stoker.runtime import INLINE, Runtime

if TYPE_CHECKING:
    from stoker.storage.index_store import IndexStore


class Extents(NamedTuple):
    """Byte ranges: for each i, `lengths[i]` bytes from offset `starts[i]` of file `numbers[i]`."""

    numbers: Ints
    starts: Ints
    lengths: Ints


class Store(Protocol):
    """Where files live. Stores are picklable, and check files against their listing."""

    @property
    def remote(self) -> bool: ...

    def read(
        self, files: Files, numbers: Ints, starts: Ints, lengths: Ints, runtime: Runtime
    ) -> Bytes:
        """The ranges, back to back."""

    def peek(self, files: Files, numbers: Ints, starts: Ints, lengths: Ints) -> Bytes:
        """The same for a few scattered bytes, whose surroundings will not be needed."""

    def open(self, files: Files, number: int) -> BinaryIO:
        """One file, buffered and seekable."""

    def local_path(self, files: Files, number: int) -> str:
        """A path on this machine with the file's content, for libraries that need one."""


@dataclass(frozen=True, eq=False)
class Files:
    store: Store
    # A file's absolute path or URL is `prefix` + its name. The prefix is empty or ends in "/".
    prefix: bytes
    names: Blobs
    sizes: Ints
    # Changes when the file does: its modification time in nanoseconds, or a hash of its ETag.
    stamps: Ints
    # Whether these are the contents of one folder, `prefix`, that the user named.
    is_folder: bool = False
    # Where indexes of these files are kept for other machines too.
    index_store: IndexStore | None = None
    # Whether a folder or a wildcard found these files, rather than the user naming each.
    searched: bool = False

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def root(self) -> str:
        return os.fsdecode(self.prefix)

    def name(self, number: int) -> str:
        return os.fsdecode(self.names[number])

    def each_name(self) -> Iterator[str]:
        return map(os.fsdecode, self.names)

    def path(self, number: int) -> str:
        """Where the bytes are."""
        return self.root + self.name(number)

    def label(self, number: int) -> str:
        """What messages call the file: the path that the user knows."""
        return self.path(number)

    def find(self, name: str) -> int | None:
        """The number of the file with this name, relative to the root."""
        wanted = os.fsencode(name)
        alike = np.flatnonzero(self.names.lengths == len(wanted)).tolist()
        return next((number for number in alike if self.names[number] == wanted), None)

    def take(self, numbers: Iterable[int]) -> Files:
        chosen = np.fromiter(numbers, np.int64)
        return replace(
            self,
            names=take(self.names, chosen),
            sizes=self.sizes[chosen],
            stamps=self.stamps[chosen],
        )

    def under(self, folder: str) -> Files:
        """The files inside a sub-folder, which becomes the root."""
        start = os.fsencode(folder) + b"/"
        inside = self.take(i for i, name in enumerate(self.names) if name.startswith(start))
        names = inside.names
        shorter = Blobs(names.data, names.starts + len(start), names.lengths - len(start))
        return replace(inside, prefix=self.prefix + start, names=shorter)

    def read(self, numbers: Ints, starts: Ints, lengths: Ints, runtime: Runtime = INLINE) -> Blobs:
        """For each i, `lengths[i]` bytes from offset `starts[i]` of file `numbers[i]`.

        The values lie back to back in a fresh buffer. Ranges that touch are read in one go.
        """
        numbers, starts, lengths = (
            np.ascontiguousarray(array, np.int64) for array in (numbers, starts, lengths)
        )
        data = self.store.read(self, numbers, starts, lengths, runtime)
        return Blobs(data, offsets_of(lengths)[:-1], lengths)

    def read_whole(self, numbers: Ints, runtime: Runtime = INLINE) -> Blobs:
        return self.read(numbers, np.zeros_like(numbers), self.sizes[numbers], runtime)

    def read_bytes(self, number: int) -> bytes:
        return self.read_whole(np.array([number]))[0]

    def open(self, number: int) -> BinaryIO:
        return self.store.open(self, number)

    def local_path(self, number: int) -> str:
        return self.store.local_path(self, number)

    def path_digest(self) -> str:
        """Names these paths, whatever they hold."""
        return digest(self.prefix, b"\0".join(self.names))

    def version_digest(self) -> str:
        """Changes when any of the files does."""
        return digest(self.sizes.tobytes(), self.stamps.tobytes())

    def content_digest(self) -> str:
        """Sizes and sampled bytes, which stay the same when files move. Saved states hold this."""
        count, piece, spots = min(len(self), 32), 256, 4
        numbers = np.repeat(np.arange(count) * (len(self) - 1) // max(count - 1, 1), spots)
        lengths = np.minimum(self.sizes[numbers], piece)
        starts = (self.sizes[numbers] - lengths) * np.tile(np.arange(spots), count) // (spots - 1)
        sampled = self.store.peek(self, numbers, starts, lengths)
        return digest(self.sizes.astype("<i8").tobytes(), sampled.tobytes())


def is_hidden(name: str) -> bool:
    """Whether a file, or a folder in this part of its path, has a name that starts with a dot."""
    return name.startswith(".") or "/." in name


def digest(*parts: bytes) -> str:
    hasher = hashlib.blake2b(digest_size=16)
    for part in parts:
        hasher.update(len(part).to_bytes(8, "little"))
        hasher.update(part)
    return hasher.hexdigest()
