"""Where the paths in a table may lead, so that a stranger's table cannot name private files."""

from __future__ import annotations

import errno
import os
import stat
from dataclasses import dataclass
from typing import TypeAlias

from stoker.errors import OptionError, StorageError
from stoker.storage.files import Files, Store
from stoker.storage.local import LOCAL
from stoker.storage.remote.store import RemoteStore

MediaRoot: TypeAlias = str | os.PathLike[str] | None

_ABSENT = errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP


@dataclass(frozen=True)
class Home:
    """A path is looked for from each of the `roots`, and must lie under one of them.

    Links are followed, because the Hub's cache is made of them.
    """

    store: Store
    roots: tuple[str, ...]  # Each ends in "/". An empty one is the working folder, with no limit.

    @classmethod
    def of(cls, files: Files, media_root: MediaRoot) -> Home:
        # Tables that have no folder in common but the top one get none.
        own = () if files.root in ("", "/") else (files.root,)
        if media_root is None:
            return cls(files.store, own)
        if not isinstance(media_root, str | os.PathLike) or not os.path.isdir(
            folder := os.path.abspath(os.path.expanduser(media_root))
        ):
            raise OptionError(f"media_root={media_root!r} is not a folder on this machine.")
        return cls(LOCAL, (os.path.join(folder, ""), *(() if files.store.remote else own)))

    def find(self, path: str) -> tuple[str, int, int] | None:
        """The whole path, size and stamp of a file."""
        for root in self.roots:
            if found := (self._remote if self.store.remote else self._local)(root, path):
                return found
        return None

    def explain(self, path: str) -> str:
        if "" in self.roots:
            return f"no file is at its path {path!r}. Restore the file"
        return (
            f"its path {path!r} names no file under {' or '.join(self.roots) or 'one folder'}. "
            "Restore the file, or pass media_root= with the folder that holds such files"
        )

    def _local(self, root: str, path: str) -> tuple[str, int, int] | None:
        whole = os.path.abspath(os.path.join(root, path.removeprefix("file://")))
        if not whole.startswith(self.roots) or "\0" in whole:
            return None
        try:
            status = os.stat(whole)
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise StorageError(f"{whole} cannot be read: {error.strerror}.") from error
        return (whole, status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None

    def _remote(self, root: str, path: str) -> tuple[str, int, int] | None:
        path = path.removeprefix(root)
        if "://" in path or path.startswith("/") or ".." in path.split("/"):
            return None
        return self.store.find(root + path) if isinstance(self.store, RemoteStore) else None


# For a table in memory, which the caller has made.
ANYWHERE = Home(LOCAL, ("",))
