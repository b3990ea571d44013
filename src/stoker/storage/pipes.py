"""Copies a pipe into the cache, because a pipe can be read only once."""

import fcntl
import filecmp
import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from stoker.storage.cache import cache_root, convert_write_errors, lock_entry, progress

_READ_BYTES = 1 << 20
# The copies on which this process holds a shared lock, with the descriptors that hold it.
_locked_copies: dict[Path, int] = {}


def spool(pipe: str) -> str:
    """Reads a pipe to its end, into a cache file that is named after its content and the pipe."""
    folder = cache_root() / "pipes"
    hasher = hashlib.blake2b(digest_size=16)
    with (
        open(pipe, "rb") as stream,
        convert_write_errors(folder / "pipe"),
        tempfile.NamedTemporaryFile(dir=folder, suffix=".partial") as copy,
        progress(f"Reading {pipe}", None) as bar,
    ):
        _lock_shared(copy.fileno())
        while chunk := stream.read(_READ_BYTES):
            hasher.update(chunk)
            bar.update(copy.write(chunk))
        copy.flush()
        path = folder / f"{hasher.hexdigest()}-{os.path.basename(pipe)}"
        with lock_entry(path):
            if path.exists() and not filecmp.cmp(copy.name, path, shallow=False):
                path.unlink()
            if not path.exists():
                os.link(copy.name, path)
            descriptor = os.open(path, os.O_RDONLY)
            _lock_shared(descriptor)
            if path in _locked_copies:
                os.close(_locked_copies[path])
            _locked_copies[path] = descriptor
    return str(path)


def _lock_shared(descriptor: int) -> None:
    """Marks a copy as in use, so that `remove_unused` keeps it."""
    with suppress(OSError):  # Not every file system has locks.
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def remove_unused(folder: Path) -> None:
    """Removes the copies of pipes, except those that a running process uses."""
    for path in folder.glob("*"):
        with suppress(FileNotFoundError), path.open("r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            except OSError:  # Not every file system has locks.
                pass
            path.unlink()
    with suppress(OSError):
        folder.rmdir()
