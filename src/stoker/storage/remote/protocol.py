"""The types, constants and message format that a process and its fetcher share."""

import hashlib
import pickle
import struct
from typing import Any, NamedTuple

import numpy as np

from stoker import _native
from stoker.columns import Ints
from stoker.errors import StorageError

# Objects are cached in pieces of this size, and neighbouring pieces are fetched in one request.
CHUNK = 1 << 20
CHUNKS_PER_REQUEST = 16
# The name holds the version of the chunks' format, which rust/core/src/chunks.rs describes.
CHUNK_FOLDER = "chunks-v2"
OLD_CHUNK_FOLDERS = ("chunks-v1",)
# The note on an unlisted object is stored as a chunk. It holds the object's size, its stamp and the
# time of the request. Its name ends in minus this format's version, in place of a chunk number.
NOTE, NOTE_CHUNK = struct.Struct("<qqq"), -1
# Each message starts with its length.
HEADER = struct.Struct("<Q")


class RemoteObject(NamedTuple):
    """One version of an object."""

    url: str  # The URL to show, which holds no credentials.
    size: int
    stamp: int
    address: str  # The URL to request, which may hold credentials or a pinned commit.


class Unlisted(NamedTuple):
    """An object whose size and version are not known yet."""

    url: str
    address: str
    note: bytes  # The name of its note in the cache, before that is written in hexadecimal.


class AccessDenied(StorageError):
    """A service has answered 401 or 403."""

    # Whether the credentials are valid but lack a permission. A service then gives the same answer
    # for an object that does not exist.
    lacks_permission = False

    @classmethod
    def of(cls, message: str, status: int, code: str) -> "AccessDenied":
        error = cls(message)
        codes = ("", "AccessDenied", "AuthorizationPermissionMismatch")
        error.lacks_permission = status == 403 and code in codes
        return error


class CacheConfig(NamedTuple):
    """The folder of cached chunks, and the bytes that it and the cached copies may hold."""

    folder: str
    limit: int
    min_free: int = 0  # The cache also stops growing when the disk has only this many bytes free.


def stamp_of(*parts: str) -> int:
    """Returns a signed 64-bit hash of the strings."""
    text = "\0".join(parts).encode(errors="surrogateescape")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "big", signed=True)


def chunk_name(target: RemoteObject, chunk: int) -> str:
    return struct.pack(">qqq", target.stamp, target.size, chunk).hex()


def read_notes(folder: str, names: Ints) -> Ints:
    """Returns the sizes, stamps and times in some notes. All three are 0 for a missing note."""
    count = len(names)
    notes, sizes = np.zeros((count, 3), "<i8"), np.full(count, NOTE.size)
    stored, out = (folder, names.tobytes().hex(), sizes), notes.reshape(-1).view(np.uint8)
    _native.read_chunks(stored, np.arange(count), np.zeros(count, np.int64), sizes, out)
    return notes.T.copy()


def frame(message: Any) -> bytes:
    """Serialises a message.

    Pickle is safe here, because messages pass only between a process and its own child, over an
    unnamed socket.
    """
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data
