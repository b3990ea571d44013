"""Decides which symbolic links may be followed.

A link can arrive with the data, in a tar archive or a Git repository, and point at a private file.
It is followed only if it ends in an allowed folder, or where that folder's cache keeps contents.
"""

import os
import re
from collections.abc import Iterable

from stoker import _native
from stoker.columns import Blobs

# A snapshot in the Hugging Face cache links to blobs/ of its repository, or of the whole cache.
_SNAPSHOT = re.compile(rb"((.*/)(?:datasets|models|spaces)--[^/]+/)snapshots/", re.DOTALL)
# git-annex and DataLad link to this folder of the repository.
_ANNEX = b".git/annex/objects/"


def real_paths(paths: Blobs) -> Blobs:
    """Returns each local path with its links resolved, or an empty one if that fails."""
    return Blobs.packed(*_native.real_paths(paths))


def real_folder(folder: str | bytes) -> bytes:
    return os.path.join(os.path.realpath(os.fsencode(folder)), b"")


def link_targets(folders: Iterable[str | bytes]) -> tuple[bytes, ...]:
    """Returns the real folders in which a link under one of these may end. URLs are left out."""
    targets = []
    for real in (real_folder(folder) for folder in folders if os.path.isabs(folder)):
        targets.append(real)
        if snapshot := _SNAPSHOT.match(real):
            targets += [snapshot[1] + b"blobs/", snapshot[2] + b"blobs/"]
        above = (real[: slash.end()] for slash in re.finditer(b"/", real))
        targets += [folder + _ANNEX for folder in above]
    return tuple(targets)


def describe_link(real: bytes) -> str:
    return f"leads through a symbolic link to {os.fsdecode(real)!r}, outside the dataset's folder"
