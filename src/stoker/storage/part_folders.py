"""The places where the parts of indexes are kept: a folder on a file system, or one in a bucket.

Every write replaces a whole entry at once. Methods raise `OSError`, which includes `StorageError`.
"""

from __future__ import annotations

import os
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stoker.columns import Blobs
from stoker.errors import SourceNotFoundError
from stoker.storage.cache import in_folder
from stoker.storage.files import Files
from stoker.storage.remote.listing import Lister


class Entry(NamedTuple):
    name: str
    size: int
    stamp: int  # This changes whenever the entry is written.


class LocalFolder:
    remote = False

    def __init__(self, path: Path) -> None:
        self._path = path

    def entries(self) -> list[Entry]:
        with suppress(FileNotFoundError):
            return [*filter(None, map(self.find, os.listdir(self._path)))]
        return []

    def find(self, name: str) -> Entry | None:
        # Opening a file makes a network file system refresh what it knows about it.
        with suppress(FileNotFoundError), open(self._path / name, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            return Entry(name, status.st_size, hash((status.st_mtime_ns, status.st_ino)))
        return None

    def read(self, entry: Entry, length: int) -> bytes:
        """Returns the first `length` bytes of an entry."""
        with open(self._path / entry.name, "rb") as file:
            return file.read(length)

    def write(self, name: str, data: bytes, replace: bool = True) -> bool:
        """Returns false if the entry exists and `replace` is false."""
        temporary = self._path / f"{uuid.uuid4().hex}.partial"
        try:
            in_folder(self._path, lambda: temporary.write_bytes(data))
            if not replace:
                with suppress(OSError):  # Some file systems have no links.
                    try:
                        os.link(temporary, self._path / name)
                    except FileExistsError:
                        return False
                    return True
            temporary.replace(self._path / name)
            return True
        finally:
            temporary.unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)


class BucketFolder:
    """It needs no right to delete: an entry is removed by making it empty."""

    remote = True

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        self._url, self._lister = f"{url}/", Lister(storage_options)

    def entries(self) -> list[Entry]:
        with suppress(SourceNotFoundError):
            listed = self._lister.objects([self._url], include_hidden=False)
            return [Entry(url.rpartition("/")[2], *rest) for url, *rest in listed if rest[0]]
        return []

    def find(self, name: str) -> Entry | None:
        found = self._lister.store.find(self._url + name)
        return Entry(name, *found[1:]) if found and found[1] else None

    def read(self, entry: Entry, length: int) -> bytes:
        store, first = self._lister.store, np.zeros(1, np.int64)
        names = Blobs.of([entry.name])
        file = Files(store, self._url.encode(), names, first + entry.size, first + entry.stamp)
        return store.peek(file, first, first, first + min(length, entry.size)).tobytes()

    def write(self, name: str, data: bytes, replace: bool = True) -> bool:
        """Always replaces the entry, because not every service can write conditionally."""
        with tempfile.NamedTemporaryFile(prefix="stoker-") as file:
            file.write(data)
            file.flush()
            self._lister.put(self._url + name, Path(file.name))
        return True

    def remove(self, name: str) -> None:
        self.write(name, b"")


PartFolder: TypeAlias = LocalFolder | BucketFolder


def shared_folder(files: Files, name: str) -> PartFolder | None:
    """Returns a folder in the files' `index_dir`, unless there is none that can be listed."""
    store: Any = files.index_store
    if store is None or store.location.startswith(("http://", "https://", "hf://")):
        return None
    if store.location.startswith("/"):
        return LocalFolder(Path(store.location, name))
    return BucketFolder(f"{store.location}/{name}", store.storage_options)
