"""Resolves and reads the file paths that are stored in a table.

Paths are confined to known folders, so that an untrusted table cannot read private files.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Blobs
from stoker.errors import OptionError, StorageError
from stoker.runtime import Runtime
from stoker.storage.files import Files, Store
from stoker.storage.local import LOCAL
from stoker.storage.locate import collect
from stoker.storage.remote.store import RemoteStore

MediaRoot: TypeAlias = str | os.PathLike[str] | None

_NOT_FOUND_ERRNOS = errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP


@dataclass(frozen=True)
class PathResolver:
    """Finds the files that a table refers to.

    A relative path is tried under each of the `roots`, and every path must lie under one of them.
    Symbolic links are followed, because the Hugging Face cache consists of them.
    """

    config_name: ClassVar[str] = "Home"  # The name that `Dataset.config()` prints.

    store: Store
    # Each root ends in "/". An empty root allows any path, and resolves relative paths from the
    # working directory.
    roots: tuple[str, ...]

    @classmethod
    def of(cls, files: Files, media_root: MediaRoot) -> PathResolver:
        """Returns a resolver for `media_root`, if given, and the folder that holds `files`."""
        # If the tables' only common folder is "/", it is not used, since it would allow any path.
        table_roots = () if files.root in ("", "/") else (files.root,)
        if media_root is None:
            return cls(files.store, table_roots)
        if not isinstance(media_root, str | os.PathLike) or not os.path.isdir(
            folder := os.path.abspath(os.path.expanduser(media_root))
        ):
            raise OptionError(f"media_root={media_root!r} is not a folder on this machine.")
        return cls(LOCAL, (os.path.join(folder, ""), *(() if files.store.remote else table_roots)))

    def find(self, path: str) -> tuple[str, int, int] | None:
        """Returns the file's full path, size and version stamp, or None if it is not found."""
        for root in self.roots:
            if entry := (self._find_remote if self.store.remote else self._find_local)(root, path):
                return entry
        return None

    def read_files(self, paths: Sequence[str], runtime: Runtime) -> tuple[Blobs, NDArray[np.bool_]]:
        """Returns the content of the files that are found, and a mask of which were found."""
        entries = [self.find(path) if path else None for path in paths]
        files = collect(self.store, filter(None, entries), "")
        is_found = np.array([entry is not None for entry in entries], bool)
        return files.read_whole(np.arange(len(files)), runtime), is_found

    def explain(self, path: str) -> str:
        """Returns the reason and remedy for a path that was not found."""
        if "" in self.roots:
            return f"no file is at its path {path!r}. Restore the file"
        return (
            f"its path {path!r} names no file under {' or '.join(self.roots) or 'one folder'}. "
            "Restore the file, or pass media_root= with the folder that holds such files"
        )

    def _find_local(self, root: str, path: str) -> tuple[str, int, int] | None:
        full_path = os.path.abspath(os.path.join(root, path.removeprefix("file://")))
        if not full_path.startswith(self.roots) or "\0" in full_path:
            return None
        try:
            status = os.stat(full_path)
        except OSError as error:
            if error.errno in _NOT_FOUND_ERRNOS:
                return None
            raise StorageError(f"{full_path} cannot be read: {error.strerror}.") from error
        return (
            (full_path, status.st_size, status.st_mtime_ns)
            if stat.S_ISREG(status.st_mode)
            else None
        )

    def _find_remote(self, root: str, path: str) -> tuple[str, int, int] | None:
        path = path.removeprefix(root)
        if "://" in path or path.startswith("/") or ".." in path.split("/"):
            return None
        return self.store.find(root + path) if isinstance(self.store, RemoteStore) else None


# The resolver for tables in memory, which are trusted because the caller built them.
UNRESTRICTED = PathResolver(LOCAL, ("",))
